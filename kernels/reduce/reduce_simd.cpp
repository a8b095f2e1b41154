#include "kernels/reduce/reduce_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

void add_column_sums(Matrix x, int64_t rows, int64_t cols, float* sums) {
  // Short runs keep both the rounding error and the cache footprint small.
  constexpr int64_t kRun = 32;
  for (int64_t first = 0; first < rows; first += kRun) {
    const int64_t end = first + kRun < rows ? first + kRun : rows;
    for_each_vector(x.is_plain(), cols, [=](int64_t col, auto access) {
      Vec sum{};
      for (int64_t row = first; row < end; ++row) sum += access.get(x, row, col);
      store(sums + col, load(sums + col) + sum);
    });
  }
}

double squared_distance(Matrix a, Matrix b, int64_t cols, Matrix scaled, float scale) {
  Vec sum{};
  for_each_vector(all_plain(a, b, scaled), cols, [&](int64_t col, auto access) {
    Vec difference = access.get(a, 0, col);
    if (b) difference -= access.get(b, 0, col);
    sum = fma(difference, difference, sum);
    if (scaled) access.put(scaled, 0, col, difference * scale);
  });
  return sum_lanes(sum);
}

}  // namespace

template <>
const ReduceKernels& simd_table_for<ReduceKernels, kIsa>() {
  static constexpr ReduceKernels kTable{add_column_sums, squared_distance};
  return kTable;
}

}  // namespace ht
