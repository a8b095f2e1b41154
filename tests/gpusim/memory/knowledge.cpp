#include "tests/gpusim/memory/knowledge.hpp"

#include <algorithm>

namespace gpusim {
namespace {

template <class T>
T& to_change(std::shared_ptr<T>& shared) {
  if (shared.use_count() != 1)
    shared = shared ? std::make_shared<T>(*shared) : std::make_shared<T>();
  return *shared;
}

bool dominates(const std::vector<uint32_t>& high, const std::vector<uint32_t>& low) {
  if (high.size() < low.size()) return false;
  uint32_t excess = 0;
  for (size_t i = 0; i < low.size(); ++i) excess |= std::max(low[i], high[i]) - high[i];
  return excess == 0;
}

}  // namespace

const Clock::Times* Clock::find(uint32_t cluster) const {
  if (!others_) return nullptr;
  const auto found = others_->find(cluster);
  return found == others_->end() ? nullptr : found->second.get();
}

void Clock::advance(uint32_t first, uint64_t agents, uint32_t time) {
  Times& times = to_change(own_);
  times.resize(std::max<size_t>(times.size(), first + std::bit_width(agents)));
  for (; agents != 0; agents &= agents - 1) {
    uint32_t& known = times[first + std::countr_zero(agents)];
    known = std::max(known, time);
  }
}

void Clock::join(uint32_t cluster, const SharedTimes& times) {
  const Times* known = cluster == home_ ? own_.get() : find(cluster);
  if (!times || known == times.get() || (known != nullptr && dominates(*known, *times))) return;
  SharedTimes& mine = cluster == home_ ? own_ : to_change(others_)[cluster];
  if (!mine || dominates(*times, *mine)) {
    mine = times;
    return;
  }
  Times& merged = to_change(mine);
  merged.resize(std::max(merged.size(), times->size()));
  std::transform(times->begin(), times->end(), merged.begin(), merged.begin(),
                 [](uint32_t a, uint32_t b) { return std::max(a, b); });
}

void Clock::join(const Clock& other) {
  join(other.home_, other.own_);
  if (!other.others_ || others_ == other.others_) return;
  if (home_ == other.home_ && !others_) others_ = other.others_;
  if (others_ == other.others_) return;
  bool same = true;
  for (const auto& [cluster, times] : *other.others_) {
    join(cluster, times);
    same = same && find(cluster) == times.get();
  }
  if (same && others_->size() == other.others_->size()) others_ = other.others_;
}

}  // namespace gpusim
