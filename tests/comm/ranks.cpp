#include "tests/comm/ranks.hpp"

#include <unistd.h>

#include <numeric>
#include <random>
#include <thread>
#include <vector>

namespace ht::test {
namespace {

GroupHandle own(ht_group* group) {
  return {group, [](ht_group* handle) { EXPECT_EQ(ht_group_destroy(handle), HT_OK); }};
}

ht_group_info describe(const ht_group* group) {
  auto info = sized(ht_group_info{});
  check(ht_group_describe(group, &info));
  return info;
}

GroupHandle launched_job;

// A small buffer, so that small reductions take several rounds.
class LaunchedJob : public testing::Environment {
  void SetUp() override {
    if (std::getenv("WORLD_SIZE") == nullptr) return;
    launched_job =
        join_launched_job({.inexact = std::getenv("HALOTILE_TEST_INEXACT") != nullptr ? 1 : 0,
                           .buffer_bytes = 32 << 10});
    const ht_group_info info = describe(launched_job.get());
    std::printf("transports: %s %s\n", info.cpu_transport, info.gpu_transport);
  }
  void TearDown() override { launched_job.reset(); }
};
const auto* const kLaunchedJob = testing::AddGlobalTestEnvironment(new LaunchedJob);

void run_in_launched_job(const Job& job, const std::function<void(Rank&)>& body) {
  const ht_group_info whole = describe(launched_job.get());
  if (job.size > whole.size) GTEST_SKIP() << "the job has too few ranks";
  if (whole.rank >= job.size) return;
  std::vector<int32_t> first(job.size);
  std::iota(first.begin(), first.end(), 0);
  Rank rank(subset(launched_job.get(), first));
  body(rank);
}

}  // namespace

std::string unique_name() {
  // Containers can share socket names while their process ids repeat.
  std::random_device random;
  return "test-" + std::to_string(random()) + "-" + std::to_string(random());
}

HangAlarm::HangAlarm() { alarm(45); }
HangAlarm::~HangAlarm() { alarm(0); }

void run_as_rank(int index, const std::function<void(int)>& body) {
  SCOPED_TRACE(testing::Message() << "rank " << index);
  try {
    body(index);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

void run_threads(int count, const std::function<void(int)>& body) {
  const HangAlarm alarm;
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(run_as_rank, index, body);
}

ht_status try_to_join(ht_group_desc desc) {
  desc = sized(desc);
  ht_group* group = nullptr;
  const ht_status status = ht_group_create(&desc, &group);
  EXPECT_EQ(group != nullptr, status == HT_OK);
  check(ht_group_destroy(group));
  return status;
}

GroupHandle join(ht_group_desc desc) {
  desc = sized(desc);
  ht_group* group = nullptr;
  check(ht_group_create(&desc, &group));
  return own(group);
}

GroupHandle subset(const ht_group* parent, const std::vector<int32_t>& ranks,
                   ht_group_subset_desc desc) {
  desc = sized(desc);
  desc.count = static_cast<int32_t>(ranks.size());
  desc.ranks = ranks.data();
  ht_group* group = nullptr;
  check(ht_group_subset(parent, &desc, &group));
  return own(group);
}

GroupHandle join_launched_job(ht_group_desc desc) {
  auto launcher = sized(ht_launcher_info{});
  check(ht_launcher_read(&launcher));
  if (const char* device = std::getenv("HALOTILE_TEST_DEVICE");
      device != nullptr && std::string_view(device) == "cuda") {
    int32_t gpus = 0;
    check(ht_gpu_count(&gpus));
    test_device = {HT_DEVICE_CUDA, launcher.local_rank % gpus};
  }
  desc.rank = launcher.rank;
  desc.size = launcher.size;
  desc.name = launcher.name;
  desc.address = launcher.address;
  desc.token = launcher.token;
  desc.device = test_device;
  desc.use_gloo = std::getenv("HALOTILE_TEST_GLOO") != nullptr ? 1 : 0;
  return join(desc);
}

Rank::Rank(GroupHandle group, uint64_t shuffle_seed, std::barrier<>* hosts)
    : index(describe(group.get()).rank),
      size(describe(group.get()).size),
      shuffle_seed_(shuffle_seed),
      hosts_(hosts),
      group_(std::move(group)),
      stream(another_stream()) {}

void run_ranks(const Job& job, const std::function<void(Rank&)>& body) {
  if (launched_job) return run_in_launched_job(job, body);
  const std::string name = job.group.name != nullptr ? job.group.name : unique_name();
  std::barrier<> hosts(job.size);
  run_threads(job.size, [&](int index) {
    SCOPED_TRACE(testing::Message() << job.size << " ranks, shuffle seed " << job.shuffle_seed);
    // A rank that ends early, by design or by an exception, must not strand the others in meet().
    const std::unique_ptr<std::barrier<>, void (*)(std::barrier<>*)> attendance(
        &hosts, [](std::barrier<>* barrier) { barrier->arrive_and_drop(); });
    ht_group_desc desc = job.group;
    desc.rank = index;
    desc.size = job.size;
    desc.name = name.c_str();
    Rank rank(join(desc), job.shuffle_seed, &hosts);
    body(rank);
  });
}

void run_shuffled(int size, const std::function<void(Rank&)>& body) {
  constexpr uint64_t kSeeds = 40;
  for (uint64_t seed = 1; seed <= kSeeds && !testing::Test::HasFailure(); ++seed)
    run_ranks({size, seed}, body);
}

}  // namespace ht::test
