// What the attention kernels share: views of heads, masking, and the online softmax.
// Scores are in units of log2.
#pragma once

#include "kernels/attention/attention_cuda.hpp"
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/products.cuh"

namespace ht::cuda {

// [batch, heads, length, dim], staged.
struct Heads {
  Strided<3> view;
  int length = 0, chunks = 0;

  Heads() = default;
  Heads(const View& staged) : view(staged), length(staged.shape[2]), chunks(chunks_of(staged)) {}

  HT_DEVICE Rows from(int batch, int head, int row, int chunk = 0) const {
    return {view.at(batch, head, row) + chunk * kVectorBytes, view.steps[2], length - row,
            chunks - chunk};
  }
};

// Turns dot products into scores. Rows are queries and columns keys, until it is transposed.
struct Scoring {
  Strided<4> mask;
  int rows, columns;
  int direction = 1, reach;  // a row sees a column if direction * (column - row) <= reach
  float scale;
  // Otherwise the caller applies the scale, in the FMA that subtracts the reference.
  bool scales_first;

  explicit Scoring(const Attention& op)
      : mask(op.mask),
        rows(op.queries()),
        columns(op.keys()),
        reach(op.desc.causal != 0 ? op.desc.causal_offset : op.keys()),
        scale(op.desc.scale * kLog2E),
        scales_first(op.mask || scale < 0) {}

  Scoring transposed() const {
    Scoring other = *this;
    std::swap(other.mask.steps[2], other.mask.steps[3]);
    std::swap(other.rows, other.columns);
    other.direction = -direction;
    return other;
  }

  HT_DEVICE float scale_left() const { return scales_first ? 1 : scale; }

  // The queries up to `row` see no key from here on.
  HT_DEVICE int end_of_keys(int row) const {
    return min(int64_t{row} + reach + 1, int64_t{columns});
  }

  // The most negative finite mask, which PyTorch's users take for "hidden", must stay finite.
  static constexpr float kLowest = -2e38F;

  HT_DEVICE float bias(const std::byte* at) const {
    if (mask.dtype == DType::boolean) return *at != std::byte{0} ? 0 : -INFINITY;
    const float value = load_float(at, mask.dtype);
    return value < kLowest / kLog2E && value != -INFINITY ? kLowest : value * kLog2E;
  }

  // For a warp's dot products from (first_row, first_column) on. Hidden ones become -inf.
  template <int M, int N>
  HT_DEVICE void apply(float (&scores)[M][N][4], int batch, int head, int first_row,
                       int first_column) const {
    const int lane_column = first_column + lane_id() % 4 * 2;
    if (scales_first) for_each_value(scores, [&](float& x, int, int, int) { x *= scale; });
    if (mask) {
      const std::byte* corner = mask.at(batch, head, first_row + lane_id() / 4, lane_column);
      for_each_value(scores, [&](float& x, int m, int h, int column) {
        if (first_row + row_in_warp(m, h) >= rows || lane_column + column >= columns) return;
        const float added =
            bias(corner + (16 * m + 8 * h) * mask.steps[2] + column * mask.steps[3]);
        x = added == -INFINITY ? added : x + added;
      });
    }
    const int diagonal = lane_column - first_row - lane_id() / 4;
    for_each_value(scores, [&](float& x, int m, int h, int column) {
      if (lane_column + column >= columns ||
          direction * (diagonal + column - 16 * m - 8 * h) > reach)
        x = -INFINITY;
    });
  }
};

// A warp's 16M rows of softmax over the keys so far, with weights 2^(scale * score - reference).
// The reference trails the row's maximum by up to kSlack, so that it seldom has to move.
template <int M>
struct OnlineSoftmax {
  static constexpr float kSlack = 8;  // weights stay at or below 256, which fp16 holds
  float sum[M][2] = {};               // this lane's share
  float reference[M][2];

  // Finite, so that a row that has seen no key makes no NaN.
  HT_DEVICE OnlineSoftmax() {
    for_each_row<M>([&](int m, int h) { reference[m][h] = 1.5F * Scoring::kLowest; });
  }

  // Four neighbouring lanes share a row.
  static HT_DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
    return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
  }

  // Turns scores into weights. If a reference moves, calls rescale(factor[M][2]) first.
  template <int N, class Rescale>
  HT_DEVICE void weigh(float (&scores)[M][N][4], float scale, Rescale rescale) {
    float top[M][2] = {};
    for_each_value(scores, [&](float x, int m, int h, int column) {
      top[m][h] = column == 0 ? x : fmaxf(top[m][h], x);
    });
    const auto outgrown = [&](int m, int h) {
      return fmaf(top[m][h], scale, -reference[m][h]) > kSlack;
    };
    bool any = false;
    for_each_row<M>([&](int m, int h) { any |= outgrown(m, h); });
    if (__builtin_expect(__any_sync(kWholeWarp, any), 0)) {
      // The warp comes here together, but each row decides alone: the others multiply by exactly 1.
      float factor[M][2];
      for_each_row<M>([&](int m, int h) {
        top[m][h] = row_max(top[m][h]);
        const float raised = outgrown(m, h) ? top[m][h] * scale : reference[m][h];
        factor[m][h] = exp2_flushed(reference[m][h] - raised);
        reference[m][h] = raised;
        sum[m][h] *= factor[m][h];
      });
      rescale(factor);
    }
    for_each_value(scores, [&](float& x, int m, int h, int) {
      x = exp2_flushed(fmaf(x, scale, -reference[m][h]));
      sum[m][h] += x;
    });
  }

  // Calls rescale to normalise, and writes the log-sum-exps of the first `valid` rows, if asked.
  template <class Rescale>
  HT_DEVICE void finish(std::byte* lse, int64_t step, int valid, Rescale rescale) {
    float inverse[M][2];
    for_each_row<M>([&](int m, int h) {
      const float total = team_sum(sum[m][h], 4);
      const int row = row_in_warp(m, h);
      if (lane_id() % 4 == 0 && row < valid)
        *reinterpret_cast<float*>(lse + row * step) = (reference[m][h] + __log2f(total)) * kLn2;
      inverse[m][h] = total == 0 ? 0 : __fdividef(1, total);
    });
    rescale(inverse);
  }
};

template <int M, int N>
HT_DEVICE void scale_rows(float (&c)[M][N][4], const float (&factor)[M][2]) {
  for_each_value(c, [&](float& x, int m, int h, int) { x *= factor[m][h]; });
}

}  // namespace ht::cuda
