#include "train/data/order.hpp"

#include <map>
#include <numeric>

#include "train/base/shape.hpp"
#include "train/data/draw.hpp"

namespace train {

Order::Order(const Dataset& dataset, const Buckets& buckets, uint64_t seed, int64_t batch)
    : seed_(seed), batch_(batch), pictures_(dataset.size()) {
  std::map<Size, std::vector<int64_t>> by_size;
  for (int64_t picture = 0; picture < pictures_ && !dataset.fixed_shape(); ++picture)
    by_size[dataset.fitted_size(picture, buckets)].push_back(picture);
  if (by_size.size() <= 1) {
    epoch_length_ = pictures_;
    return;
  }
  for (auto& [size, members] : by_size) {
    epoch_length_ += round_up(std::ssize(members), batch);
    by_bucket_.push_back(std::move(members));
  }
}

void Order::shuffle(std::vector<int64_t>& items, uint64_t key) const {
  for (uint64_t i = 1; i < items.size(); ++i)
    std::swap(items[i], items[draw(seed_, Purpose::order, key, i) % (i + 1)]);
}

void Order::arrange(int64_t epoch) {
  epoch_ = epoch;
  const auto shuffled = [&](int64_t count) {
    std::vector<int64_t> items(count);
    std::iota(items.begin(), items.end(), 0);
    shuffle(items, epoch);
    return items;
  };
  if (by_bucket_.empty()) {
    order_ = shuffled(pictures_);
    return;
  }
  std::vector<int64_t> in_batches;
  for (std::vector<int64_t> members : by_bucket_) {
    shuffle(members, draw(seed_, Purpose::order, epoch, ~in_batches.size()));
    for (size_t taken = 0; taken < members.size() || taken % batch_ != 0; ++taken)
      in_batches.push_back(members[taken % members.size()]);
  }
  order_.clear();
  for (const int64_t batch : shuffled(epoch_length_ / batch_))
    order_.insert(order_.end(), in_batches.begin() + batch * batch_,
                  in_batches.begin() + (batch + 1) * batch_);
}

int64_t Order::picture_for(int64_t number) {
  if (number / epoch_length_ != epoch_) arrange(number / epoch_length_);
  return order_[number % epoch_length_];
}

}  // namespace train
