// Every entry point, with each argument spoiled in each way, and with each allocation failing.
#include <filesystem>
#include <fstream>
#include <random>

#include "tests/abi/trial.hpp"
#include "tests/support/backend.hpp"

namespace ht::test {
namespace {

// Visits the sound call of each scenario, and of its query if it has one.
void for_each_call(const std::vector<Scenario>& scenarios,
                   const std::function<void(Scenario, Orders, const Outcome&)>& visit) {
  for (const Scenario scenario : scenarios) {
    const Outcome sound = try_out(scenario, {});
    visit(scenario, {}, sound);
    const Orders query{.asks_workspace = true};
    if (sound.has_query) visit(scenario, query, try_out(scenario, query));
  }
}

void expect_a_clear_answer(const Outcome& outcome) {
  SCOPED_TRACE(outcome.entry + ": " + outcome.faults + outcome.message);
  EXPECT_NE(outcome.status, HT_INTERNAL);
  EXPECT_NE(outcome.later_status, HT_INTERNAL);
  if (outcome.status == HT_OK) return;
  EXPECT_TRUE(outcome.message.starts_with(outcome.entry + ": "));
  EXPECT_GT(outcome.message.size(), outcome.entry.size() + 10);
}

void spoil_each_argument(Scenario scenario, Orders orders, const Outcome& sound) {
  EXPECT_TRUE(sound.lacks_gpu || (sound.status == HT_OK && sound.later_status == HT_OK))
      << sound.message;
  for (int fault = 0; fault < sound.fault_count; ++fault) {
    orders.faults = {fault};
    const Outcome outcome = try_out(scenario, orders);
    expect_a_clear_answer(outcome);
    EXPECT_FALSE(outcome.must_fail && outcome.status == HT_OK)
        << outcome.entry << " took " << outcome.faults;
  }
}

int64_t open_files() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

void fail_each_allocation(Scenario scenario, Orders orders, const Outcome& sound) {
  expect_a_clear_answer(sound);  // GoogleTest keeps what its first trace allocates
  const int64_t files = open_files(), blocks = live_blocks();
  // Past the first few hundred, as in planning a VAE, they come round again.
  for (int64_t nth = 1;; nth += 1 + nth / 256) {
    orders.failing_allocation = nth;
    {
      const Outcome outcome = try_out(scenario, orders);
      if (!outcome.ran_out) break;
      expect_a_clear_answer(outcome);
    }
    ASSERT_EQ(live_blocks(), blocks) << sound.entry << ", allocation " << nth;
  }
  EXPECT_EQ(open_files(), files);
}

TEST(Sweep, ReachesEveryEntry) {
  std::set<std::string> declared, reached{"ht_last_error", "ht_version"};
  for (const auto& header : std::filesystem::directory_iterator(HT_HEADERS)) {
    std::ifstream file(header.path());
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with("HT_API ")) continue;
      line.erase(line.find('('));
      declared.insert(line.substr(line.rfind(' ') + 1));
    }
  }
  for_each_call(all_scenarios(),
                [&](auto, const auto&, auto& sound) { reached.insert(sound.entry); });
  EXPECT_EQ(reached, declared);
}

TEST(Sweep, EachSpoiledArgumentGetsAStatusAndAMessage) {
  for_each_call(all_scenarios(), spoil_each_argument);
}

TEST(Sweep, SoDoSeveralAtOnce) {
  std::mt19937 random(1);
  for_each_call(all_scenarios(), [&](Scenario scenario, Orders orders, const Outcome& sound) {
    for (int round = 0; round < sound.fault_count; ++round) {
      orders.faults.clear();
      for (int each = 0; each < 2 + round % 3; ++each)
        orders.faults.insert(static_cast<int>(random() % sound.fault_count));
      expect_a_clear_answer(try_out(scenario, orders));
    }
  });
}

TEST(Sweep, AFailedAllocationLeaksNothing) {
  for (const auto& scenarios :
       {runtime_scenarios(), op_scenarios(), rank_scenarios(), vae_scenarios()})
    for_each_call(scenarios, fail_each_allocation);
}

HT_GPU_SUITE(GpuSweep);

TEST_P(GpuSweep, EachSpoiledArgumentGetsAStatusAndAMessage) {
  for_each_call(gpu_scenarios(), spoil_each_argument);
}

}  // namespace
}  // namespace ht::test
