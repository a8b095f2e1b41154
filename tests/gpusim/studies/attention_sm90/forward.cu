// Checks the forward kernels against fp64.
#include "forward.cuh"
#include "forward_wide.cuh"
#include "harness.cuh"

constexpr Case kCases[] = {
    {"one_query_one_key", 1, 1, 1, 1, 64},
    {"one_block_many_tiles", 1, 17, 20, 77, 64},
    // Only in a block of exactly four tiles does no wait for queries imply the last stage's wait.
    {"one_block_four_tiles", 1, 8, 20, 77, 64},
    {"ragged_64", 1, 5, 70, 150, 64},
    {"one_block_128", 1, 7, 20, 77, 128},
    {"reference_raised_40", 1, 1, 270, 450, 40, 30},
    {"reference_raised_72", 1, 5, 20, 250, 72, 30},
    {"reference_raised_160", 1, 1, 130, 420, 160, 30},
    {"ragged_512", 1, 1, 33, 150, 512},
};

struct OutputWeight {
  View q, k;
  double scale;
  const float* lse;
  unsigned long long* worst_lse;  // the bits of a double: they order as it does, with NaN on top

  __device__ double operator()(int head, int query, int key) const {
    return exp(scale * dot(q.row(head, query), k.row(head, key), q.dim));
  }
  __device__ double finish(double sum, double total, int64_t row) const {
    atomicMax(worst_lse, __double_as_longlong(fabs(lse[row] - log(total))));
    return sum / total;
  }
};

void forward(View q, View k, View v, View o, float* lse, float scale) {
  if (q.dim > 128)
    wide::launch_forward(q, k, v, o, lse, scale);
  else
    launch_forward(q, k, v, o, lse, scale);
}

bool run(const Case& c) {
  const Tensor q(c, c.queries, 1, c.spread), k(c, c.keys, 2), v(c, c.keys, 3), o(c, c.queries);
  const Buffer<float> lse(size_t(c.batch) * c.heads * c.queries);
  const auto launch = [&] { forward(q, k, v, o, lse.data, c.scale()); };
  launch();
  const Buffer<double> worst(1, 0);
  const double error = relative_error(
      o, v,
      OutputWeight{q, k, c.scale(), lse.data, reinterpret_cast<unsigned long long*>(worst.data)});
  const double lse_error = worst.read()[0];
  c.print();
  const auto whole = hash(o);
  launch();
  const bool repeats = hash(o) == whole;

  // A band of one head, computed alone, must have the bits that it had in the whole.
  const int first_row = c.queries / 3;
  const Tensor band(c, c.queries);
  forward(last_head(q, first_row), last_head(k), last_head(v), last_head(band, first_row), lse.data,
          c.scale());
  const bool band_equal = hash(last_head(band, first_row)) == hash(last_head(o, first_row));

  const bool ok =
      error < 4e-3 && lse_error < 2e-5 * c.spread && repeats && band_equal && o.guard_intact();
  std::printf(" error %.1e lse %.0e repeats %d band %d %s\n", error, lse_error, repeats, band_equal,
              ok ? "ok" : "FAILED");
  std::fflush(stdout);
  return ok;
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  for (const Case& c : kCases) cases.add([&] { return run(c); });
  return cases.exit_status();
}
