#include "vae/schedule/placement.hpp"

#include <limits>
#include <map>
#include <queue>
#include <set>
#include <utility>

namespace ht::vae {
namespace {

constexpr int32_t kNever = std::numeric_limits<int32_t>::max();

// Best fit, in an address space that grows at its end.
class Heap {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    auto hole = by_size_.lower_bound({bytes, 0});
    if (hole == by_size_.end()) {
      const bool ends_in_hole =
          !holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == size_;
      const int64_t offset = ends_in_hole ? remove(std::prev(holes_.end())).first : size_;
      size_ = offset + bytes;
      return offset;
    }
    const Range free = remove(holes_.find(hole->second));
    if (free.count > bytes) insert({free.first + bytes, free.count - bytes});
    return free.first;
  }

  void give_back(Range freed) {
    if (const auto next = holes_.find(freed.end()); next != holes_.end())
      freed.count += remove(next).count;
    if (const auto next = holes_.lower_bound(freed.first); next != holes_.begin())
      if (const auto before = std::prev(next); before->first + before->second == freed.first) {
        const Range joined = remove(before);
        freed = {joined.first, joined.count + freed.count};
      }
    insert(freed);
  }

 private:
  void insert(Range hole) {
    holes_.emplace(hole.first, hole.count);
    by_size_.emplace(hole.count, hole.first);
  }
  Range remove(std::map<int64_t, int64_t>::iterator entry) {
    const Range hole{entry->first, entry->second};
    by_size_.erase({hole.count, hole.first});
    holes_.erase(entry);
    return hole;
  }

  std::map<int64_t, int64_t> holes_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t size_ = 0;
};

// Sorts the stays, sets their offsets, and returns the bytes that they span.
int64_t pack(std::vector<Stay>& stays, const Steps& steps) {
  std::ranges::stable_sort(stays, {}, &Stay::first);
  using Ending = std::pair<int32_t, const Stay*>;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> present;
  Heap heap;
  for (Stay& stay : stays) {
    for (; !present.empty() && present.top().first < stay.first; present.pop())
      heap.give_back({present.top().second->offset, steps.tiles[present.top().second->tile].bytes});
    stay.offset = heap.take(steps.tiles[stay.tile].bytes);
    present.emplace(stay.last, &stay);
  }
  return heap.size();
}

// For each use, the next step that uses its tile.
std::vector<int32_t> next_uses(const Steps& steps) {
  std::vector<int32_t> next(steps.uses.size()), soonest(steps.tiles.size(), kNever);
  for (auto index = static_cast<int32_t>(steps.all.size()); index-- > 0;) {
    const Range uses = steps.all[index].uses;
    for (int64_t use = uses.first; use < uses.end(); ++use)
      next[use] = soonest[steps.uses[use].tile];
    for (const Use& use : steps.uses_of(steps.all[index])) soonest[use.tile] = index;
  }
  return next;
}

// Belady's rule: what is needed last leaves first.
std::vector<Stay> stays_within(const Steps& steps, int64_t budget) {
  const std::vector<int32_t> next = next_uses(steps);
  std::vector<Stay> stays;
  std::vector<int32_t> stay_of(steps.tiles.size(), -1);
  std::set<std::pair<int32_t, int32_t>> idle;  // by next use
  int64_t held = 0;
  const auto let_go = [&](int32_t tile) {
    if (std::exchange(stay_of[tile], -1) >= 0) held -= steps.tiles[tile].bytes;
  };
  for (int32_t index = 0; index < std::ssize(steps.all); ++index) {
    for (const Use& use : steps.uses_of(steps.all[index])) {
      idle.erase({index, use.tile});
      if (stay_of[use.tile] < 0) {
        stay_of[use.tile] = static_cast<int32_t>(stays.size());
        stays.push_back({use.tile, index, index, !use.writes});
        held += steps.tiles[use.tile].bytes;
      }
      stays[stay_of[use.tile]].last = index;
    }
    while (held > budget && !idle.empty())
      let_go(idle.extract(std::prev(idle.end())).value().second);
    const Range uses = steps.all[index].uses;
    for (int64_t use = uses.first; use < uses.end(); ++use) {
      if (next[use] == kNever)
        let_go(steps.uses[use].tile);
      else
        idle.emplace(next[use], steps.uses[use].tile);
    }
  }
  return stays;
}

// A tile that is spilled stays until its copy should be out, and comes back as long before its use.
void leave_time_for_copies(std::vector<Stay>& stays, const Steps& steps, double bytes_a_second) {
  constexpr int kMostSteps = 8;
  constexpr double kMargin = 2;
  std::vector<Stay*> latest(steps.tiles.size());
  for (Stay& stay : stays) {
    Stay* before = std::exchange(latest[stay.tile], &stay);
    if (before == nullptr) continue;
    const double needed =
        kMargin * static_cast<double>(steps.tiles[stay.tile].bytes) / bytes_a_second;
    double covered = 0;
    for (int count = 0; count < kMostSteps && covered < needed && stay.first > before->last + 1;
         ++count)
      covered += steps.all[--stay.first].seconds;
    if (before->is_loaded) continue;
    covered = 0;
    for (int32_t step = before->first + 1;
         step <= before->first + kMostSteps && covered < needed && step < stay.first; ++step) {
      covered += steps.all[step].seconds;
      before->last = std::max(before->last, step);
    }
  }
}

Placement placed(std::vector<Stay> stays, const Steps& steps) {
  Placement placement{.spill_offsets = std::vector<int64_t>(steps.tiles.size(), -1)};
  std::vector<Stay> away(steps.tiles.size());
  for (const Stay& stay : stays) {
    if (!stay.is_loaded) away[stay.tile] = {stay.tile, stay.first};
    away[stay.tile].last = stay.first;
    away[stay.tile].is_loaded = stay.is_loaded;
    if (stay.is_loaded)
      placement.spill_traffic += static_cast<double>(steps.tiles[stay.tile].bytes);
  }
  std::erase_if(away, [](const Stay& stay) { return !stay.is_loaded; });
  placement.spill_bytes = pack(away, steps);
  for (const Stay& stay : away) {
    placement.spill_offsets[stay.tile] = stay.offset;
    placement.spill_traffic += static_cast<double>(steps.tiles[stay.tile].bytes);
  }
  placement.bytes = pack(stays, steps);
  placement.stays = std::move(stays);
  return placement;
}

}  // namespace

Placement place_all(const Steps& steps) { return placed(stays_within(steps, INT64_MAX), steps); }

Placement place_fewest(const Steps& steps) { return placed(stays_within(steps, 0), steps); }

Placement place_within(const Steps& steps, int64_t room, double bytes_a_second) {
  constexpr int kTries = 8;
  // Gaps and early copies take room too, so the budget shrinks until they fit.
  int64_t budget = room;
  for (int tries = 0; tries < kTries && budget > 0; ++tries) {
    std::vector<Stay> stays = stays_within(steps, budget);
    leave_time_for_copies(stays, steps, bytes_a_second);
    Placement placement = placed(std::move(stays), steps);
    if (placement.bytes <= room) return placement;
    budget -= std::max(placement.bytes - room, room >> (kTries - tries));
  }
  return place_fewest(steps);
}

}  // namespace ht::vae
