// Checks that every op shares.
#pragma once

#include <functional>
#include <string>

#include "tests/support/backend.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/tensor.hpp"
#include "tests/support/workspace.hpp"

namespace ht::test {

// Each of these compares everything that `expected` names. For is_close, `roundings` counts
// roundings to each result's own dtype.
void expect_close(const Results& actual, const Results& expected, double roundings = 1);
void expect_same_bits(const Results& actual, const Results& expected);

// Runs the op again and again, on 1, 2, 3 and 5 threads and in every layout.
void expect_bits_ignore_threads_and_layout(
    const Backend& backend, const std::function<Results(const Stream&, Layouts)>& run);

// Compares each sample of the batch's `per_sample` results with that sample's own run.
void expect_samples_equal_alone(const Results& batch, const std::vector<std::string>& per_sample,
                                const std::function<Results(int64_t sample)>& run_alone);

// Calls `test` for each float dtype, and names the dtype in any failure.
void for_each_float(const std::function<void(ht_dtype)>& test);

// Calls `test` with `count` generators, and names the seed in any failure.
void for_each_seed(int count, const std::function<void(Random&)>& test);

// A layout for each operand, drawn from `random`.
inline Layouts mixed_layouts(Random& random) { return Layouts(Random(random.between(0, 1 << 30))); }

struct Band {
  int64_t first, count;
};

// Cuts `total` rows into bands of 1 to `largest` rows.
std::vector<Band> uneven_bands(int64_t total, int largest, Random& random);

}  // namespace ht::test
