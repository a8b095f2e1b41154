// Attention's inner loops. Every tile has a column a query and rows of kTilePitch floats, so a
// query is one lane, and softmax needs no sum across a vector.
#pragma once

#include "kernels/simd/dispatch.hpp"

namespace ht {

constexpr int64_t kQueryBlock = 64;
// An odd number of cache lines, so that a narrow panel of a tile spreads over all the cache's sets.
constexpr int64_t kTilePitch = kQueryBlock + kMaxLanes;

struct ScoreTile {
  float* scores;  // a row a key
  int64_t keys, queries;
};

struct ScoreRule {
  const float* mask;    // optional
  bool masks_by_query;  // it is then laid out like the scores, and otherwise has an entry a key
  bool mask_is_bool;
  bool causal;
  int64_t diagonal;  // if causal, query i sees key j when j <= i + diagonal
};

// For each query: the largest score so far, and the sums of exp(score - largest), alone and times
// the values.
struct RunningSoftmax {
  float *largest, *total;
  float* out;  // a row a dimension
  int64_t dims;
};

struct SoftmaxKernels {
  void (*scale)(ScoreTile tile, float factor);
  // Applies the masks.
  void (*hide)(ScoreTile tile, const ScoreRule& rule);
  // From scores to weights. Rescales the running sums to the new largest score, and adds to total.
  void (*absorb)(ScoreTile tile, RunningSoftmax running);
  // Divides out by total, and leaves the log-sum-exp in largest.
  void (*normalise)(RunningSoftmax running, int64_t queries);
  // dots[i] = the sum down column i of a * b.
  void (*column_dots)(const float* a, const float* b, int64_t dims, int64_t queries, float* dots);
  // From scores to probabilities, and from their gradients to those of the dot products.
  void (*differentiate)(ScoreTile tile, float* gradients, const float* lse, const float* dots,
                        float scale);
};
HT_DECLARE_SIMD_TABLE(SoftmaxKernels);

}  // namespace ht
