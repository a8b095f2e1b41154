// Softmax over blocks of scores, without a running maximum.
//
// A row's weights are exp2(score * scale - reference), and the reference is the maximum of its
// first block. A later block is exponentiated at once. Only if its sum shows that the reference has
// become too low is that raised, the output rescaled and the block redone. The reference is always
// one of the row's scores, so the row's sum cannot underflow. Each row decides alone: its result
// does not depend on the rows that share its warp.
#pragma once

#include "kernels/attention/tiles_sm90.cuh"

namespace ht::cuda::sm90 {

template <class T, int kKeys>
struct Softmax {
  static constexpr int kCount = kKeys / 2;
  // Of one lane's weights in one row and block. In bf16, the output stays finite while the key
  // count times the largest value is under 2^66.
  static constexpr float kLargestSum = std::is_same_v<T, Bf16> ? 0x1p60F : 0x1p15F;

  float scale;  // positive, and in units of log2
  float scores[kCount];
  uint32_t weights[kCount / 2];
  float reference[2], total[2];  // `total` is this lane's share

  HT_DEVICE explicit Softmax(float scale) : scale(scale) {}

  // Leaves only the first `valid` keys of the block.
  HT_DEVICE void hide_past(int valid) {
    if (valid >= kKeys) return;
    int limit = valid - 2 * (lane_id() % 4);
    asm volatile("" : "+r"(limit));  // keeps the comparisons from being hoisted into registers
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i / 4 * 8 + i % 2 >= limit) scores[i] = -INFINITY;
  }

  // For a softmax whose own scale is 1.
  HT_DEVICE void scale_and_add(float factor, const float* biases) {
    const float2* mine = reinterpret_cast<const float2*>(biases) + lane_id() % 4;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = __ldg(mine + i);
#pragma unroll
      for (int j = i; j < i + 4; ++j) scores[j] = fmaf(scores[j], factor, j % 2 ? pair.y : pair.x);
    }
  }

  // Takes the first block. The reference is finite even if no key in it is visible.
  HT_DEVICE void start() {
#pragma unroll
    for (int row = 0; row < 2; ++row) reference[row] = fmaxf(row_max(row), 1.5F * Scoring::kLowest);
    exponentiate(total);
  }

  // Takes a later block. No product on `output` or `weights` may be in flight.
  template <int kOutputs>
  HT_DEVICE void update(float (&output)[kOutputs]) {
    float sum[2];
    exponentiate(sum);
    if (__builtin_expect(__any_sync(kWholeWarp, fmaxf(sum[0], sum[1]) > kLargestSum), 0)) {
      pin(scores);
      float factor[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float top = row_max(row);
        const float raised = quad_max(sum[row]) > kLargestSum ? top : reference[row];
        factor[row] = exp2_flushed(reference[row] - raised);  // exactly 1 in a row that stays
        reference[row] = raised;
        total[row] *= factor[row];
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) output[i] *= factor[i / 2 % 2];
      exponentiate(sum);
    }
    total[0] += sum[0], total[1] += sum[1];
  }

  // Gives the factors that normalise the output, and writes the log-sum-exps of those of the warp's
  // rows that lie before `end`.
  HT_DEVICE void finish(float (&inverse)[2], const Strided<3>& lse, Head at, int first,
                        int end) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = team_sum(total[row], 4);
      const int query = first + row_in_warp(0, row);
      inverse[row] = sum == 0 ? 0 : __fdividef(1, sum);
      if (lse && lane_id() % 4 == 0 && query < end)
        lse.element<float>(at.batch, at.head, query) = (reference[row] + __log2f(sum)) * kLn2;
    }
  }

 private:
  static HT_DEVICE float quad_max(float x) { return OnlineSoftmax<1>::row_max(x); }

  HT_DEVICE float row_max(int row) const {
    float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4)
      even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return quad_max(fmaxf(even, odd)) * scale;
  }

  HT_DEVICE void exponentiate(float (&sum)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int row = i / 2 % 2;
      const float even = exp2_flushed(fmaf(scores[i], scale, -reference[row]));
      const float odd = exp2_flushed(fmaf(scores[i + 1], scale, -reference[row]));
      sum[row] = i < 4 ? even + odd : sum[row] + even + odd;
      weights[i / 2] = round_pair<T>(even, odd);
    }
  }
};

}  // namespace ht::cuda::sm90
