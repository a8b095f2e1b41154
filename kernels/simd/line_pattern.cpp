#include "kernels/simd/line_pattern.hpp"

#include <algorithm>

namespace ht {

LinePattern::LinePattern(const View& tensor, std::initializer_list<int64_t> shape) {
  constexpr int64_t kFewestElements = 1 << 18, kMostLines = 1 << 15;
  if (!tensor || tensor.elements() < kFewestElements) return;
  start_ = reinterpret_cast<uintptr_t>(tensor.data);
  std::vector<std::pair<int64_t, int64_t>> steps;  // bytes, and how many
  for (int dim = 0; const int64_t wanted : shape) {
    const int64_t count = std::min(wanted, tensor.shape[dim]);
    const int64_t stride = strides_[dim] = tensor.strides[dim] * size_of(tensor.dtype);
    if (stride < 0) start_ += (count - 1) * stride;
    if (count > 1 && stride != 0) steps.emplace_back(std::abs(stride), count);
    ++dim;
  }
  std::ranges::sort(steps);

  int64_t run = size_of(tensor.dtype);
  auto step = steps.begin();
  for (; step != steps.end() && step->first <= std::max(run, kLineBytes); ++step)
    run += (step->second - 1) * step->first;
  const int64_t run_lines = divide_up(run + static_cast<int64_t>(start_ % kLineBytes), kLineBytes);
  int64_t runs = 1, reach = run;
  for (auto outer = step; outer != steps.end(); ++outer)
    runs *= outer->second, reach += (outer->second - 1) * outer->first;
  if (runs * run_lines > kMostLines || reach / kLineBytes >= INT32_MAX) return;

  offsets_.reserve(runs * run_lines);
  for (int64_t index = 0; index < runs; ++index) {
    Digits digits(index);
    int64_t bytes = 0;
    for (auto outer = step; outer != steps.end(); ++outer)
      bytes += digits.take(outer->second) * outer->first;
    for (int64_t line = 0; line < run_lines; ++line)
      offsets_.push_back(static_cast<int32_t>(bytes / kLineBytes + line));
  }
}

}  // namespace ht
