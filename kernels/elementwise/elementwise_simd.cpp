#include "kernels/elementwise/elementwise_simd.hpp"

#include "kernels/simd/access.hpp"
#include "kernels/simd/math.hpp"

namespace ht {
namespace {

// `formula` takes a function that gives the vector of input i.
template <class Function>
void map(const ElementwiseTile& tile, const Function& formula) {
  const Matrix output = tile.output;
  const Matrix* inputs = tile.inputs;
  bool plain = output.is_plain();
  for (int i = 0; i < tile.input_count; ++i) plain = plain && inputs[i].is_plain();
  for_each_vector(plain, tile.rows, tile.cols, [&](int64_t row, int64_t col, auto access) {
    access.put(output, row, col, formula([&](int i) { return access.get(inputs[i], row, col); }));
  });
}

template <class Combine>
void fold(const ElementwiseTile& tile, const Combine& combine) {
  map(tile, [count = tile.input_count, &combine](const auto& input) {
    Vec result = input(0);
    for (int i = 1; i < count; ++i) result = combine(result, input(i));
    return result;
  });
}

// `activation` gives its value and its derivative.
template <class Activation>
void glu_backward(const ElementwiseTile& tile, const Activation& activation) {
  const Matrix x = tile.inputs[0], gate = tile.inputs[1], dy = tile.inputs[2],
               dgate = tile.inputs[3], dx = tile.output;
  for_each_vector(all_plain(x, gate, dy, dgate, dx), tile.rows, tile.cols,
                  [&](int64_t row, int64_t col, auto access) {
                    const auto [value, slope] = activation(access.get(gate, row, col));
                    const Vec upstream = access.get(dy, row, col);
                    access.put(dgate, row, col, upstream * access.get(x, row, col) * slope);
                    access.put(dx, row, col, upstream * value);
                  });
}

// A lane at a time, since it sees one value a query.
Vec log_sum(Vec a, Vec b) {
  Vec rest = exp(min(a, b) - max(a, b));
  for (int lane = 0; lane < kLanes; ++lane) rest[lane] = __builtin_log1pf(rest[lane]);
  return max(a, b) + rest;
}

struct ValueAndSlope {
  Vec value, slope;
};

void apply(const ElementwiseTile& tile) {
  const Vec low = splat(tile.low);
  const Vec high = splat(tile.high);
  switch (tile.formula) {
    case Formula::fill: return map(tile, [=](const auto&) { return low; });
    case Formula::copy:
    case Formula::sum: return fold(tile, [](Vec a, Vec b) { return a + b; });
    case Formula::mix:
      return map(tile, [](const auto& in) { return fma(in(0), in(1), in(2) * in(3)); });
    case Formula::scaled: return map(tile, [=](const auto& in) { return low * in(0); });
    case Formula::log_sum: return map(tile, [](const auto& in) { return log_sum(in(0), in(1)); });
    case Formula::share: return map(tile, [](const auto& in) { return sigmoid(in(0) - in(1)); });
    case Formula::clamp_backward:
      return map(tile,
                 [=](const auto& in) { return (in(0) > low) & (in(0) < high) ? in(1) : Vec{}; });
    case Formula::clamp:
      return map(tile, [=](const auto& in) { return min(high, max(low, in(0))); });
    case Formula::silu: return map(tile, [](const auto& in) { return silu(in(0)); });
    case Formula::silu_backward:
      return map(tile, [](const auto& in) { return in(1) * silu_derivative(in(0)); });
    case Formula::swiglu: return map(tile, [](const auto& in) { return in(0) * silu(in(1)); });
    case Formula::geglu:
      return map(tile, [](const auto& in) {
        const Vec gate = in(1);
        return in(0) * gate * normal(gate).cumulative;
      });
    case Formula::swiglu_backward:
      return glu_backward(tile, [](Vec x) {
        return ValueAndSlope{x * sigmoid(x), silu_derivative(x)};
      });
    case Formula::geglu_backward:
      return glu_backward(tile, [](Vec x) {
        const auto [cumulative, density] = normal(x);
        return ValueAndSlope{x * cumulative, fma(x, density, cumulative)};
      });
  }
}

}  // namespace

template <>
const ElementwiseKernels& simd_table_for<ElementwiseKernels, kIsa>() {
  static constexpr ElementwiseKernels kTable{apply};
  return kTable;
}

}  // namespace ht
