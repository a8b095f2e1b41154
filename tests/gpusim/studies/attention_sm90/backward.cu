// Checks the backward kernels against fp64.
// O and the log-sum-exp come from the forward kernel, and the reference reads the same
// values.
#include "backward.cuh"
#include "forward.cuh"
#include "harness.cuh"

constexpr Case kCases[] = {
    {"one_query_two_keys", 1, 1, 1, 2, 64}, {"one_step_many_tiles", 1, 5, 20, 77, 64},
    {"ragged_64", 1, 1, 400, 300, 64},      {"ragged_128", 1, 1, 200, 300, 128},
    {"peaked_72", 1, 2, 70, 140, 72, 8},    {"very_negative_lse", 1, 3, 20, 3, 64, 60},
};

enum Gradient { kDq, kDk, kDv };

struct GradientWeight {
  BackwardViews t;
  const float* lse;
  double scale;
  Gradient gradient;

  __device__ double operator()(int head, int row, int term) const {
    const int query = gradient == kDq ? row : term, key = gradient == kDq ? term : row,
              dim = t.q.dim;
    const double score = scale * dot(t.q.row(head, query), t.k.row(head, key), dim);
    const double weight = exp(score - lse[int64_t(head) * t.q.length + query]);
    if (gradient == kDv) return weight;
    const bf16* dout = t.dout.row(head, query);
    return scale * weight *
           (dot(dout, t.v.row(head, key), dim) - dot(dout, t.o.row(head, query), dim));
  }
  __device__ double finish(double sum, double, int64_t) const { return sum; }
};

template <BackwardConfig C>
bool run(const Case& c) {
  const Tensor q(c, c.queries, 1, c.spread), k(c, c.keys, 2), v(c, c.keys, 3),
      dout(c, c.queries, 4);
  const Tensor o(c, c.queries), dq(c, c.queries), dk(c, c.keys), dv(c, c.keys);
  const Buffer<float> lse(size_t(c.batch) * c.heads * c.queries);
  const Buffer<char> workspace(backward_workspace_bytes<C>(q));
  const BackwardViews all{q, k, v, o, dout, dq, dk, dv};
  const auto launch = [&] { launch_backward<C>(all, lse.data, c.scale(), workspace.data); };
  launch_forward(q, k, v, o, lse.data, c.scale());
  launch();
  const auto error = [&](View result, View terms, Gradient gradient) {
    return relative_error(result, terms, GradientWeight{all, lse.data, c.scale(), gradient});
  };
  const double errors[] = {error(dq, k, kDq), error(dk, q, kDk), error(dv, dout, kDv)};
  c.print();
  const auto bits = [](const BackwardViews& t) {
    return hash(t.dq) + 3 * hash(t.dk) + 5 * hash(t.dv);
  };
  const auto first = bits(all);
  launch();
  const bool repeats = bits(all) == first;

  // One head, computed alone, must have the bits that it had in the batch.
  const BackwardViews one{last_head(q),    last_head(k),  last_head(v),  last_head(o),
                          last_head(dout), last_head(dq), last_head(dk), last_head(dv)};
  const auto in_batch = bits(one);
  for (const Tensor* t : {&dq, &dk, &dv})
    CHECK(cudaMemset(t->data, 0xff, 2 * (t->memory.count - t->kGuard)));
  launch_backward<C>(one, lse.data + lse.count - c.queries, c.scale(), workspace.data);
  const bool alone_equal = bits(one) == in_batch;

  bool ok = repeats && alone_equal && dq.guard_intact() && dk.guard_intact() && dv.guard_intact();
  for (double each : errors) ok &= each < 5e-3;
  std::printf(" errors %.1e %.1e %.1e repeats %d alone %d %s\n", errors[0], errors[1], errors[2],
              repeats, alone_equal, ok ? "ok" : "FAILED");
  std::fflush(stdout);
  return ok;
}

bool run(const Case& c) {
  return c.dim <= 64 ? run<BackwardConfig{64}>(c) : run<BackwardConfig{128}>(c);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  for (const Case& c : kCases) cases.add([&] { return run(c); });
  return cases.exit_status();
}
