#include "tests/comm/ranks.hpp"

#include <unistd.h>

#include <random>
#include <thread>
#include <vector>

namespace ht::test {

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

Rank::Rank(ht_group_desc desc, uint64_t shuffle_seed, std::barrier<>* hosts)
    : index(desc.rank),
      size(desc.size),
      shuffle_seed_(shuffle_seed),
      hosts_(hosts),
      stream(another_stream()) {
  desc = sized(desc);
  ht_group* group = nullptr;
  check(ht_group_create(&desc, &group));
  group_.reset(group, [](ht_group* handle) { EXPECT_EQ(ht_group_destroy(handle), HT_OK); });
}

void run_ranks(const Job& job, const std::function<void(Rank&)>& body) {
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
    Rank rank(desc, job.shuffle_seed, &hosts);
    body(rank);
  });
}

void run_shuffled(int size, const std::function<void(Rank&)>& body) {
  constexpr uint64_t kSeeds = 40;
  for (uint64_t seed = 1; seed <= kSeeds && !testing::Test::HasFailure(); ++seed)
    run_ranks({size, seed}, body);
}

}  // namespace ht::test
