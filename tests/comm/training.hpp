// A toy model trained by the whole protocol of shards.h, and the same training in fp64.
//
// The forward pass saves each gathered value. A sample's gradient, made in the backward pass, is
// weight * saved value + noise * gathered value; so a gather that is stale or torn, in either pass,
// changes the result.
#pragma once

#include "tests/comm/shards.hpp"

namespace ht::test {

struct Problem {
  Problem(Parameters list, int samples_a_step, int step_count);

  Parameters parameters;
  int batch, steps;
  std::vector<Tensor> initial;             // by parameter
  std::vector<std::vector<Tensor>> noise;  // by parameter, then sample
  Tensor weights;                          // by step, then sample
};

struct Trained {
  // By parameter. A frozen one's moments are absent.
  std::vector<Array> values, first_moments, second_moments;
  Array norms;  // by step, before clipping to 1
};

// Also checks that all ranks report the same norms.
Trained train(const Problem& problem, const Job& job, int microbatch = 1,
              ht_shard_strategy strategy = HT_STRATEGY_ALL);

Trained train_in_fp64(const Problem& problem);

}  // namespace ht::test
