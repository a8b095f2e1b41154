// Which picture each example of a run is. It follows from the seed and the example's number alone.
#pragma once

#include "train/data/buckets.hpp"
#include "train/data/dataset.hpp"

namespace train {

// Each epoch has every picture, in a new order. With one bucket, a batch may span two epochs, so
// none is short. With more, a batch is of one bucket, whose last batch is filled from its start.
class Order {
 public:
  Order(const Dataset& dataset, const Buckets& buckets, uint64_t seed, int64_t batch);

  int64_t picture_for(int64_t number);
  int64_t epoch_length() const { return epoch_length_; }

 private:
  void shuffle(std::vector<int64_t>& items, uint64_t key) const;
  void arrange(int64_t epoch);

  uint64_t seed_;
  int64_t batch_, pictures_, epoch_length_ = 0, epoch_ = -1;
  std::vector<std::vector<int64_t>> by_bucket_;  // empty if there is only one
  std::vector<int64_t> order_;
};

}  // namespace train
