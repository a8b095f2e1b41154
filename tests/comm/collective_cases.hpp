// One collective with every rank's tensors, and what a plain loop says that they must become.
#pragma once

#include "tests/comm/ranks.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {

using Counts = std::vector<int64_t>;

// The split that null counts stand for.
Counts even_counts(int64_t total, int size);

enum class SplitCall { all_gather, reduce_scatter, all_reduce };

struct CollectiveCase {
  struct Tensors {
    std::vector<Tensor> wholes, parts;  // by rank
    Counts counts;
  };
  std::string name;
  std::function<ht_status(const Rank&, ht_stream*)> call;
  // By rank. Inputs too, which must stay as they were.
  std::vector<std::vector<std::pair<Tensor, Array>>> expected;
  // Of a call that may take many tensors.
  SplitCall split_call{};
  ht_reduction reduction = HT_REDUCE_SUM;
  std::vector<Tensors> tensors;

  testing::AssertionResult has_gone_right(int rank) const;
};

// Makes cases with seeded data. Counts that equal the default are passed as null.
class CollectiveCases {
 public:
  CollectiveCases(int size, uint64_t seed) : size_(size), random_(seed) {}

  void all_gather(ht_dtype dtype, const Counts& counts, bool in_place);
  void reduce_scatter(ht_dtype dtype, const Counts& counts, ht_reduction reduction, bool in_place);
  void all_reduce(ht_dtype dtype, int64_t elements, ht_reduction reduction);
  void broadcast(ht_dtype dtype, int64_t elements, int root);
  // counts[from][to]
  void all_to_all(ht_dtype dtype, const std::vector<Counts>& counts);
  void barrier();
  // Each rank sends to the one `distance` after it, round a ring.
  void shift(ht_dtype dtype, const Counts& counts, int distance);
  // Makes one call of the latest cases, which are all gathers, reduce-scatters or all-reduces.
  void merge_latest(size_t count);

  // Any of the above, with up to `most` elements a part.
  void add_random(int32_t most);

  const CollectiveCase& latest() const { return cases_.back(); }

  // Queues all cases on one group before any sync, spread over streams, and compares the bits.
  void run(uint64_t shuffle_seed = 0, int streams = 1) const;

 private:
  Array draw(ht_dtype dtype, int64_t elements);
  std::vector<Array> draw_for_each_rank(ht_dtype dtype, int64_t elements);
  CollectiveCase& add(const char* collective, ht_dtype dtype, const std::string& sizes);
  // These make a tensor for the latest case, and note what it must hold at the end.
  Tensor input(int rank, const Array& values);
  Tensor output(int rank, const Array& result);
  Tensor updated(int rank, const Array& values, const Array& result);
  // Gives the latest case its call, from its `tensors`.
  void call_on_splits(SplitCall call, ht_reduction reduction);

  int size_;
  Random random_;
  std::vector<CollectiveCase> cases_;
};

}  // namespace ht::test
