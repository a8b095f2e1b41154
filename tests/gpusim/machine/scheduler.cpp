// Chooses, from the seed, which cluster and which warp runs next.
//
// A few clusters take turns. A copy in the background ends only when its cluster can do nothing
// else. A further cluster starts only when all are stuck or seem to be, until the device is full.
#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/machine/dry_run.hpp"
#include "tests/gpusim/machine/records.hpp"
#include "tests/gpusim/machine/report.hpp"
#include "tests/gpusim/memory/allocations.hpp"

namespace gpusim {
namespace {

constexpr size_t kInterleavedClusters = 4;
// In instructions. Long turns leave a warp far behind, and short ones interleave finely.
constexpr int kLongestTurnLog2 = 14, kClusterTurn = 20000;

// Hardware starts blocks in order as room appears, and CUB's scan relies on that. So only the
// clusters of one wave are shuffled.
class StartOrder {
 public:
  explicit StartOrder(const Launch& launch)
      : total_(launch.clusters().count()),
        wave_size_(std::max<uint64_t>(launch.resident_blocks / launch.cluster.count(), 1)) {
    const auto blocks = static_cast<int64_t>(launch.grid.count());
    if (settings().blocks.empty() || launch.grid.count() <= settings().blocks_over) return;
    for (const int64_t chosen : settings().blocks) {
      if (chosen >= blocks || chosen < -blocks) continue;
      const Dim3 at = launch.grid.position((chosen + blocks) % blocks);
      const Dim3 size = launch.cluster, clusters = launch.clusters();
      const uint64_t index =
          (uint64_t{at.z / size.z} * clusters.y + at.y / size.y) * clusters.x + at.x / size.x;
      if (std::ranges::count(wave_, index) == 0) wave_.push_back(index);
    }
    if (wave_.empty())
      stop(text("--blocks names none of the ", blocks, " blocks of a launch\n  in kernel ",
                kernel_name(*launch.kernel)));
    next_ = total_;
  }

  uint64_t capacity() const { return wave_size_; }
  uint64_t left() const { return total_ - next_ + wave_.size(); }
  uint64_t take(std::mt19937_64& random) {
    if (wave_.empty()) {
      wave_.resize(std::min(wave_size_, total_ - next_));
      std::iota(wave_.begin(), wave_.end(), std::exchange(next_, next_ + wave_.size()));
    }
    std::swap(wave_[random() % wave_.size()], wave_.back());
    const uint64_t index = wave_.back();
    wave_.pop_back();
    return index;
  }

 private:
  uint64_t total_, wave_size_, next_ = 0;
  std::vector<uint64_t> wave_;
};

class Scheduler {
 public:
  Scheduler(Grid& grid, uint64_t seed) : grid_(grid), order_(grid.launch), random_(seed) {}

  void run() {
    while (!resident_.empty() || order_.left() > 0) {
      while (resident_.size() < kInterleavedClusters && start_cluster()) continue;
      if (!give_turn() && !start_cluster()) spin();
      watch_for_endless_loop();
    }
  }

 private:
  bool start_cluster() {
    if (order_.left() == 0 || resident_.size() == order_.capacity()) return false;
    resident_.push_back(std::make_unique<Cluster>(grid_, order_.take(random_)));
    return true;
  }

  bool give_turn() {
    const size_t start = random_() % resident_.size();
    for (size_t i = 0; i < resident_.size(); ++i) {
      std::unique_ptr<Cluster>& cluster = resident_[(start + i) % resident_.size()];
      if (cluster->idle_at == cluster->changes()) continue;
      const uint64_t writes = cluster->writes();
      run_cluster(*cluster);
      if (cluster->writes() != writes) spins_ = 0;
      if (cluster->running.empty() && cluster->background.empty()) retire(cluster);
      return true;
    }
    return false;
  }

  void retire(std::unique_ptr<Cluster>& cluster) {
    std::swap(cluster, resident_.back());
    resident_.pop_back();
  }

  void run_cluster(Cluster& cluster) {
    for (const uint64_t end = grid_.counters.instructions + kClusterTurn;
         grid_.counters.instructions < end;) {
      const uint64_t changes = cluster.changes(), global_writes = grid_.global_writes;
      const bool ran = run_some_warp(cluster);
      // Another cluster may see a flag before a later release makes up for a relaxed one.
      if (grid_.global_writes != global_writes && random_() % 2 == 0) return;
      if (ran || cluster.changes() != changes) continue;
      if (cluster.background.empty()) {
        cluster.idle_at = changes;
        return;
      }
      finish_some_copy(cluster);
    }
  }

  bool run_some_warp(Cluster& cluster) {
    const uint64_t choice = random_();
    const int budget = 32 << (choice >> 32) % (kLongestTurnLog2 - 4);
    for (size_t i = 0; i < cluster.running.size(); ++i) {
      Warp* warp = grid_.current = cluster.running[(choice + i) % cluster.running.size()];
      if (!warp->run(budget)) continue;
      if (warp->alive == 0) std::erase(cluster.running, warp);
      return true;
    }
    return false;
  }

  void finish_some_copy(Cluster& cluster) {
    std::swap(cluster.background[random_() % cluster.background.size()], cluster.background.back());
    const Background work = std::move(cluster.background.back());
    cluster.background.pop_back();
    try {
      work.finish();
    } catch (Fault& fault) {
      grid_.current = work.warp;
      work.warp->statement = work.statement;
      fault.lane = work.lane;
      throw;
    }
  }

  // A loop that polls may give up by itself, and go on to something else.
  void spin() {
    spins_ += 1 + resident_.size() / 64;
    if (spins_ > settings().max_polls)
      give_up("deadlock: no thread can go on, unless a loop outlasts --max-polls");
    for (const auto& cluster : resident_) ++cluster->own_changes;
  }

  // A loop that writes, or that reads without atomics, never looks stuck.
  void watch_for_endless_loop() {
    const uint64_t since_exit = grid_.counters.instructions - grid_.last_exit;
    if (since_exit <= settings().max_instructions / 2) return;
    while (start_cluster()) continue;  // it may be waiting for one of these
    if (since_exit > settings().max_instructions)
      give_up(text("endless loop: no warp has exited in ", settings().max_instructions,
                   " instructions; if the kernel is only long, raise --max-instructions"));
  }

  [[noreturn]] void give_up(const std::string& why) const {
    stop(why + describe_stuck(grid_, resident_, order_.left()));
  }

  Grid& grid_;
  StartOrder order_;
  std::mt19937_64 random_;
  std::vector<std::unique_ptr<Cluster>> resident_;
  uint64_t spins_ = 0;
};

}  // namespace

int run(const Launch& launch) {
  static uint64_t launches = 0;
  Grid grid(launch);
  grid.counts_accesses = !settings().counters_file.empty();
  int error = 0;
  if (settings().dry) {
    check_pointers(launch);
  } else {
    Scheduler scheduler(grid, settings().seed << 32 ^ ++launches);
    try {
      scheduler.run();
    } catch (const Race& race) {
      stop(describe(grid, race));
    } catch (const Fault& fault) {
      if (fault.error == 0) stop(describe(grid, fault));
      print_report(describe(grid, fault));
      error = fault.error;
    }
    allocations().forget_accesses();
  }
  if (grid.counts_accesses) write_counters(grid);
  if (!settings().coverage_file.empty()) write_coverage(grid.kernel);
  return error;
}

}  // namespace gpusim
