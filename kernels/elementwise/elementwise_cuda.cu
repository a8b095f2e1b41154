// Elementwise ops and copies. A thread takes one vector of the last dimension, once the operands
// have been brought to as few dimensions as their strides allow.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/staging.hpp"
#include "kernels/cuda/work.hpp"
#include "kernels/elementwise/elementwise.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256, kMostInputs = kMaxGpuElementwiseInputs, kLast = HT_MAX_RANK - 1;
constexpr int64_t kLaunchElements = int64_t{1} << 30;

// The vectors of all operands, counted with the last dimension first.
template <int kOperands>
struct Walk {
  uint32_t vectors;
  int rank;
  Divisor sizes[HT_MAX_RANK];
  std::byte* data[kOperands];
  int64_t steps[HT_MAX_RANK][kOperands];  // in bytes

  // The output comes first.
  Walk(const Elementwise& op, int width) : vectors(1), rank(0), data{}, steps{} {
    for (int dim = kLast; dim >= 0 && (dim == kLast || op.output.shape[dim] > 1); --dim, ++rank) {
      const int64_t stride = dim == kLast ? width : 1;
      sizes[rank] = static_cast<int>(divide_up(op.output.shape[dim], stride));
      vectors *= sizes[rank].value;
      for (size_t i = 0; i <= op.inputs.size(); ++i) {
        const View& view = i == 0 ? op.output : op.inputs[i - 1];
        data[i] = view.data;
        steps[rank][i] = view.strides[dim] * stride * size_of(view.dtype);
      }
    }
  }

  int64_t blocks() const { return divide_up(vectors, kThreads); }

  // This thread's addresses, and its vector's place in the row; or -1 past the end.
  HT_DEVICE int locate(std::byte* (&at)[kOperands]) const {
    uint32_t rest = blockIdx.x * kThreads + threadIdx.x;
    if (rest >= vectors) return -1;
    int column = 0;
#pragma unroll
    for (int dim = 0; dim < HT_MAX_RANK; ++dim) {
      if (dim > 0 && dim >= rank) break;
      const uint32_t index = sizes[dim].take_digit(rest);
      if (dim == 0) column = index;
#pragma unroll
      for (int i = 0; i < kOperands; ++i)
        at[i] = (dim == 0 ? data[i] : at[i]) + index * steps[dim][i];
    }
    return column;
  }
};

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_words(const Walk<2> walk) {
  std::byte* at[2];
  if (walk.locate(at) >= 0) *reinterpret_cast<Word*>(at[0]) = *reinterpret_cast<const Word*>(at[1]);
}

template <int kWidth>
struct MapArgs {
  Walk<1 + kMostInputs> walk;
  RunAccess<kWidth> output, inputs[kMostInputs];
  int input_count, row_length;
  Formula formula;
  float low, high;
};

HT_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

template <int kWidth>
__global__ void __launch_bounds__(kThreads) map_floats(const MapArgs<kWidth> a) {
  std::byte* at[1 + kMostInputs];
  const int column = a.walk.locate(at);
  if (column < 0) return;
  const int count = a.row_length - column * kWidth;
  typename RunAccess<kWidth>::Bits bits[kMostInputs] = {};
#pragma unroll
  for (int i = 0; i < kMostInputs; ++i)
    if (i < a.input_count) bits[i] = a.inputs[i].fetch(at[1 + i], count);

  float y[kWidth], x[kWidth];
  const auto each = [&](auto formula) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) y[e] = formula(y[e], x[e]);
  };
  const auto with_input = [&](int i, auto formula) {
    a.inputs[i].widen(bits[i], x), each(formula);
  };
  const auto times = [](float first, float second) { return first * second; };
  a.inputs[0].widen(bits[0], y);
  if (a.formula == Formula::fill) {
    each([&](float, float) { return a.low; });
  } else if (a.formula == Formula::clamp) {
    each([&](float v, float) { return v < a.low ? a.low : v > a.high ? a.high : v; });
  } else if (a.formula == Formula::clamp_backward) {
    with_input(1, [&](float v, float dy) { return v > a.low && v < a.high ? dy : 0; });
  } else if (a.formula == Formula::scaled) {
    each([&](float v, float) { return a.low * v; });
  } else if (a.formula == Formula::log_sum) {
    with_input(1, [](float p, float q) { return fmaxf(p, q) + __logf(1 + __expf(-fabsf(p - q))); });
  } else if (a.formula == Formula::share) {
    with_input(1, [](float p, float q) { return sigmoid(p - q); });
  } else if (a.formula == Formula::silu) {
    each([](float v, float) { return v * sigmoid(v); });
  } else if (a.formula == Formula::silu_backward) {
    with_input(1, [](float v, float dy) { return dy * sigmoid(v) * fmaf(v, 1 - sigmoid(v), 1); });
  } else if (a.formula == Formula::mix) {
    float alpha[kWidth];
    a.inputs[0].widen(bits[0], alpha);
    a.inputs[2].widen(bits[2], y);
    with_input(3, times);
    a.inputs[1].widen(bits[1], x);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) y[e] = fmaf(alpha[e], x[e], y[e]);
  } else {
#pragma unroll
    for (int i = 1; i < kMostInputs; ++i)
      if (i < a.input_count) with_input(i, [](float sum, float term) { return sum + term; });
  }
  a.output.put(at[0], count, y);
}

template <int kWidth, bool kBackward>
__global__ void __launch_bounds__(kThreads) glu(const MapArgs<kWidth> a) {
  std::byte* at[1 + kMostInputs];
  const int column = a.walk.locate(at);
  if (column < 0) return;
  constexpr int kInputs = kBackward ? 3 : 2;
  const int count = a.row_length - column * kWidth;
  typename RunAccess<kWidth>::Bits bits[kInputs];
  float in[kInputs][kWidth], result[kWidth], dgate[kWidth];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) bits[i] = a.inputs[i].fetch(at[1 + i], count);
#pragma unroll
  for (int i = 0; i < kInputs; ++i) a.inputs[i].widen(bits[i], in[i]);
  const bool is_gelu = a.formula == (kBackward ? Formula::geglu_backward : Formula::geglu);
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    // Each activation is its argument times a share.
    const float gate = in[1][e],
                share = is_gelu ? fmaf(0.5F, erff(0.70710678F * gate), 0.5F) : sigmoid(gate);
    result[e] = in[kBackward ? 2 : 0][e] * (gate * share);
    if constexpr (kBackward) {
      const float growth =
          is_gelu ? 0.39894228F * exp2_flushed(-0.5F * kLog2E * gate * gate) : share * (1 - share);
      dgate[e] = in[2][e] * in[0][e] * fmaf(gate, growth, share);
    }
  }
  a.output.put(at[0], count, result);
  if (kBackward) a.inputs[3].put(at[4], count, dgate);
}

template <int kWidth>
void launch_map(Launcher& on, const Elementwise& op) {
  MapArgs<kWidth> args{{op, kWidth},
                       op.output,
                       {},
                       static_cast<int>(op.inputs.size()),
                       static_cast<int>(op.output.shape[kLast]),
                       op.formula,
                       op.low,
                       op.high};
  if (args.input_count > kMostInputs) fail(HT_INTERNAL, "an elementwise op has too many inputs");
  std::ranges::copy(op.inputs, args.inputs);
  const auto kernel = op.formula >= Formula::swiglu_backward ? glu<kWidth, true>
                      : op.formula >= Formula::swiglu        ? glu<kWidth, false>
                                                             : map_floats<kWidth>;
  on.launch(kernel, args.walk.blocks(), kThreads, args);
}

// Moves bits, so that integers work and a NaN keeps its payload.
void launch_copy(Launcher& on, const Elementwise& op) {
  const int64_t size = size_of(op.output.dtype);
  const bool wide = has_aligned_rows(op.output) && has_aligned_rows(op.inputs[0]) &&
                    op.output.shape[kLast] * size % kVectorBytes == 0;
  const Walk<2> walk(op, wide ? kVectorBytes / size : 1);
  const auto kernel = wide        ? copy_words<uint4>
                      : size == 8 ? copy_words<uint64_t>
                      : size == 4 ? copy_words<uint32_t>
                      : size == 2 ? copy_words<uint16_t>
                                  : copy_words<uint8_t>;
  on.launch(kernel, walk.blocks(), kThreads, walk);
}

Elementwise part_of(Elementwise op, int dim, Range range) {
  for (View& input : op.inputs) input = input.sliced(dim, range.first, range.count);
  op.output = op.output.sliced(dim, range.first, range.count);
  return op;
}

Work work_of(const Launcher& on, const Elementwise& op) {
  const auto takes_vectors = [](const View& view) {
    return view.strides[kLast] == 0 || has_aligned_rows(view);
  };
  int64_t bytes = bytes_held(op.output);
  for (const View& input : op.inputs) bytes += bytes_held(input);
  const bool is_wide = takes_vectors(op.output) && std::ranges::all_of(op.inputs, takes_vectors);
  return {on,
          !is_wide                        ? "scattered"
          : op.formula >= Formula::swiglu ? "glu"
                                          : "elementwise",
          bytes};
}

void run(Launcher& on, const Elementwise& given) {
  if (given.output.elements() == 0) return;
  Elementwise op = given;
  op.simplify();
  if (op.output.elements() > kLaunchElements) {
    const auto& shape = op.output.shape;
    const int dim = std::ranges::max_element(shape) - shape.begin();
    const int64_t half = std::bit_ceil(static_cast<uint64_t>(shape[dim])) / 2;
    run(on, part_of(op, dim, {0, half}));
    return run(on, part_of(op, dim, {half, shape[dim] - half}));
  }
  const Work work = work_of(on, op);
  const auto is_wide = [](const View& view) { return view.dtype == DType::f32; };
  if (op.formula == Formula::copy && op.inputs[0].dtype == op.output.dtype)
    launch_copy(on, op);
  else if (is_wide(op.output) || std::ranges::any_of(op.inputs, is_wide))
    launch_map<4>(on, op);
  else
    launch_map<8>(on, op);
}

HT_RUN_ON_GPU(Elementwise);

}  // namespace

void map(Launcher& on, const Elementwise& op) { run(on, op); }

}  // namespace ht::cuda
