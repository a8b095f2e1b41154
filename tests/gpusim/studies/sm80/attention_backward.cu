// Checks attention_backward.cuh.
#include "attention_backward.cuh"
#include "attention_check.cuh"
#include "attention_forward.cuh"

static BackwardArgs backward_args(const AttentionProblem& p, int set) {
  return {p.args(set), p.d_out.view(set), p.dq.view(set), p.dk.view(set), p.dv.view(set)};
}

static BackwardArgs one_sample(BackwardArgs a, int sample) {
  for (HeadsView* view : {&a.q, &a.k, &a.v, &a.out, &a.d_out, &a.dq, &a.dk, &a.dv})
    view->data = view->row(sample, 0, 0);
  a.lse += int64_t{sample} * a.heads * a.queries;
  a.batch = 1;
  return a;
}

// A run that takes the samples singly must give the first run's bits.
template <class Config>
bool repeats(AttentionProblem& p, void* workspace) {
  auto take_hash = [&] {
    uint64_t hash = 0;
    for (HeadsTensor* gradient : {&p.dq, &p.dk, &p.dv}) {
      hash = 3 * hash + digest(*gradient).hash;
      gradient->poison();
    }
    return hash;
  };
  const BackwardArgs args = backward_args(p, 0);
  const uint64_t first = take_hash();
  for (int sample = 0; sample < args.batch; ++sample)
    CHECK(Backward<Config>::run(one_sample(args, sample), workspace, nullptr));
  return take_hash() == first;
}

template <class Config>
bool run(const AttentionCase& c) {
  AttentionProblem p(c);
  CHECK(attention_forward(p.args(0), c.dim, nullptr));
  Buffer<char> workspace(Backward<Config>::workspace_bytes(backward_args(p, 0)));
  CHECK(Backward<Config>::run(backward_args(p, 0), workspace.data(), nullptr));
  const double dq = p.error(p.dq, p.want_dq), dk = p.error(p.dk, p.want_dk),
               dv = p.error(p.dv, p.want_dv);
  // Delta comes from the rounded output, and ds is rounded; extreme scores cancel the rest away.
  const double limit = c.scores == Scores::kNormal ? 3e-3 : 2e-2;
  const bool passed = std::max({dq, dk, dv}) < limit && repeats<Config>(p, workspace.data());
  c.print();
  std::printf("  error dq %.1e dk %.1e dv %.1e", dq, dk, dv);
  return print_verdict(passed);
}

static bool run(const AttentionCase& c) {
  if (c.dim == 40) return run<Backward40>(c);
  if (c.dim == 128) return run<Backward128>(c);
  return c.keys <= BackwardLayout<Backward64FewKeys>::kKeys ? run<Backward64FewKeys>(c)
                                                            : run<Backward64>(c);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  for (const AttentionCase& c : attention_cases()) cases.add([&] { return run(c); });
  return cases.exit_status();
}
