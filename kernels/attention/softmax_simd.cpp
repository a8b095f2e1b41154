#include "kernels/attention/softmax_simd.hpp"

#include "kernels/simd/math.hpp"

namespace ht {
namespace {

// A query that has seen no key has -inf for its reference, and -inf - -inf is NaN. With 0 in its
// place, every weight is exp(-inf) = 0.
Vec usable_reference(Vec reference) { return reference == -kInfinity ? Vec{} : reference; }

void scale(ScoreTile tile, float factor) {
  for (int64_t row = 0; row < tile.keys * kTilePitch; row += kTilePitch)
    for (int64_t at = row; at < row + tile.queries; at += kLanes)
      store(tile.scores + at, load(tile.scores + at) * factor);
}

void hide(ScoreTile tile, const ScoreRule& given) {
  const ScoreRule rule = given;
  const Vec hidden = splat(-kInfinity);
  const bool crosses_diagonal = rule.causal && tile.keys - 1 > rule.diagonal;
  if (rule.mask == nullptr && !crosses_diagonal) return;
  for (int64_t key = 0; key < tile.keys; ++key) {
    for (int64_t query = 0; query < tile.queries; query += kLanes) {
      const int64_t at = key * kTilePitch + query;
      Vec value = load(tile.scores + at);
      if (rule.mask != nullptr) {
        const Vec mask = rule.masks_by_query ? load(rule.mask + at) : splat(rule.mask[key]);
        if (rule.mask_is_bool)
          value = mask == 0.F ? hidden : value;
        else
          value = mask == hidden ? hidden : value + mask;
      }
      if (crosses_diagonal)
        value = lane_indices() < static_cast<float>(key - rule.diagonal - query) ? hidden : value;
      store(tile.scores + at, value);
    }
  }
}

// In four chains, since one would wait for each comparison.
Vec column_maximum(const float* column, int64_t rows, Vec start) {
  Vec chains[] = {start, start, start, start};
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) {
#pragma GCC unroll 4
    for (int each = 0; each < 4; ++each)
      chains[each] = max(load(column + (row + each) * kTilePitch), chains[each]);
  }
  for (; row < rows; ++row) chains[0] = max(load(column + row * kTilePitch), chains[0]);
  return max(max(chains[0], chains[1]), max(chains[2], chains[3]));
}

bool are_same(Vec a, Vec b) {
  const Bits differences = bits_as<Bits>(a) ^ bits_as<Bits>(b);
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= differences[lane];
  return any == 0;
}

void absorb(ScoreTile tile, RunningSoftmax running) {
  for (int64_t query = 0; query < tile.queries; query += kLanes) {
    float* scores = tile.scores + query;
    const Vec before = load(running.largest + query);
    const Vec largest = column_maximum(scores, tile.keys, before);
    const Vec reference = usable_reference(largest);
    Vec total{};
    for (int64_t key = 0; key < tile.keys; ++key) {
      const Vec weight = exp(load(scores + key * kTilePitch) - reference);
      store(scores + key * kTilePitch, weight);
      total += weight;
    }
    const Vec shrink = exp(before - reference);
    store(running.largest + query, largest);
    store(running.total + query, fma(load(running.total + query), shrink, total));
    if (are_same(largest, before)) continue;  // as they soon nearly always are
    for (int64_t dim = 0; dim < running.dims; ++dim) {
      float* out = running.out + dim * kTilePitch + query;
      store(out, load(out) * shrink);
    }
  }
}

void normalise(RunningSoftmax running, int64_t queries) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    const Vec total = load(running.total + query);
    const Vec inverse = total == 0.F ? Vec{} : 1.F / total;
    for (int64_t dim = 0; dim < running.dims; ++dim) {
      float* out = running.out + dim * kTilePitch + query;
      store(out, load(out) * inverse);
    }
  }
  for (int64_t query = 0; query < queries; ++query)
    if (running.total[query] != 0) running.largest[query] += __builtin_logf(running.total[query]);
}

// In the micro-kernel's order, so that a query with one key gets gradients of exactly zero.
void column_dots(const float* a, const float* b, int64_t dims, int64_t queries, float* dots) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    Vec sum{};
    for (int64_t at = query; at < dims * kTilePitch; at += kTilePitch)
      sum = fma(load(a + at), load(b + at), sum);
    store(dots + query, sum);
  }
}

void differentiate(ScoreTile tile, float* gradients, const float* lse, const float* dots,
                   float scale) {
  for (int64_t query = 0; query < tile.queries; query += kLanes) {
    const Vec reference = usable_reference(load(lse + query));
    const Vec dot = load(dots + query);
    for (int64_t at = query; at < tile.keys * kTilePitch; at += kTilePitch) {
      const Vec probability = exp(load(tile.scores + at) - reference);
      store(tile.scores + at, probability);
      store(gradients + at, probability * (load(gradients + at) - dot) * scale);
    }
  }
}

}  // namespace

template <>
const SoftmaxKernels& simd_table_for<SoftmaxKernels, kIsa>() {
  static constexpr SoftmaxKernels kTable{scale,     hide,        absorb,
                                         normalise, column_dots, differentiate};
  return kTable;
}

}  // namespace ht
