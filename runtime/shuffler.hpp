// The policy of the test mode that interleaves streams in a seeded legal order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

namespace ht {

// Always picks the ready member with the highest priority, and now and then redraws one. A stream
// is therefore starved for long stretches, which is what exposes a missing wait; a fair draw at
// every step would keep the streams nearly in step and hide it.
template <class Member>
class Shuffler {
 public:
  void add(Member* member, uint64_t seed) {
    random_.seed(members_.empty() ? seed : random_() ^ seed);
    members_.push_back({member, random_()});
  }

  void remove(Member* member) {
    std::erase_if(members_, [member](const Entry& entry) { return entry.member == member; });
  }

  // Null when no member is ready.
  Member* pick() {
    const Entry* best = nullptr;
    for (const Entry& entry : members_)
      if (entry.member->ready() && (best == nullptr || entry.priority > best->priority))
        best = &entry;
    if (best == nullptr) return nullptr;
    if (random_() % kPicksPerRedraw == 0) {
      Entry& redrawn = members_[random_() % members_.size()];
      redrawn.priority = random_();
    }
    return best->member;
  }

 private:
  static constexpr uint64_t kPicksPerRedraw = 8;
  struct Entry {
    Member* member;
    uint64_t priority;
  };
  std::vector<Entry> members_;
  std::mt19937_64 random_;
};

}  // namespace ht
