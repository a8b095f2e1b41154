// One collective with every rank's tensors, and what a plain loop says that they must become.
#pragma once

#include "tests/comm/ranks.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {

using Counts = std::vector<int64_t>;

// The split that null counts stand for.
Counts even_counts(int64_t total, int size);

struct CollectiveCase {
  std::string name;
  std::function<ht_status(const Rank&, ht_stream*)> call;
  std::vector<std::pair<Tensor, Array>> expected;  // inputs too, which must stay as they were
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

  // Any of the above, with up to `most` elements a part.
  void add_random(int32_t most);

  // Queues all cases on one group before any sync, spread over streams, and compares the bits.
  void run(uint64_t shuffle_seed = 0, int streams = 1) const;

 private:
  Array draw(ht_dtype dtype, int64_t elements);
  std::vector<Array> draw_for_each_rank(ht_dtype dtype, int64_t elements);
  CollectiveCase& add(const char* collective, ht_dtype dtype, const std::string& sizes);
  // These make a tensor for the latest case, and note what it must hold at the end.
  Tensor input(const Array& values);
  Tensor output(const Array& result);
  Tensor updated(const Array& values, const Array& result);

  int size_;
  Random random_;
  std::vector<CollectiveCase> cases_;
};

}  // namespace ht::test
