// Checks attention_forward.cuh.
#include "attention_check.cuh"
#include "attention_forward.cuh"

// Cutting the queries at an odd row gives every later row other neighbours and another lane.
static bool same_bits_in_two_parts(AttentionProblem& p) {
  const uint64_t whole = digest(p.out).hash;
  const int cut = std::min(13, p.c.queries - 1);
  AttentionArgs upper = p.args(0), lower = upper;
  upper.queries = cut;
  lower.queries -= cut;
  lower.q.data = lower.q.row(0, 0, cut);
  lower.out.data = lower.out.row(0, 0, cut);
  p.out.poison();
  if (cut > 0) CHECK(attention_forward(upper, p.c.dim, nullptr));
  CHECK(attention_forward(lower, p.c.dim, nullptr));
  return digest(p.out).hash == whole;
}

static bool run(const AttentionCase& c) {
  AttentionProblem p(c);
  CHECK(attention_forward(p.args(0), c.dim, nullptr));
  const double out_error = p.error(p.out, p.want_out), lse_error = p.lse_error();
  const bool passed = out_error < 3e-3 && lse_error < 1e-5 && same_bits_in_two_parts(p);
  c.print();
  std::printf("  error out %.1e lse %.1e", out_error, lse_error);
  return print_verdict(passed);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  for (const AttentionCase& c : attention_cases()) cases.add([&] { return run(c); });
  return cases.exit_status();
}
