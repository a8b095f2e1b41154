// The library inside a host that has threads of its own, or that forks.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "tests/abi/trial.hpp"

namespace ht::test {
namespace {

TEST(Threads, EachHasItsOwnHandlesAndItsOwnMessage) {
  std::jthread threads[4];
  for (int thread = 0; thread < 4; ++thread)
    threads[thread] = std::jthread([thread] {
      for (const Scenario scenario : all_scenarios()) {
        const Outcome outcome = try_out(scenario, {.faults = {thread % 2 == 0 ? -1 : 8 + thread}});
        if (outcome.status != HT_OK)
          EXPECT_TRUE(outcome.message.starts_with(outcome.entry + ": ")) << outcome.message;
        else
          EXPECT_FALSE(outcome.must_fail);
        EXPECT_TRUE(outcome.status == HT_OK || thread % 2 == 1 || outcome.lacks_gpu);
      }
    });
}

TEST(Threads, MayShareAStream) {
  Trial t({});
  ht_stream* stream = t.sound_stream();
  const ht_tensor *one = t.sound({1}), *total = t.sound({1});
  check(ht_fill(1, one, stream));
  {
    std::jthread threads[4];
    for (std::jthread& thread : threads)
      thread = std::jthread([=] {
        for (int turn = 1; turn <= 500; ++turn) {
          check(ht_add(total, one, total, stream));
          if (turn % 100 == 0) check(ht_stream_sync(stream));
        }
      });
  }
  EXPECT_EQ(*static_cast<float*>(total->data), 2000);
}

// Whether the body's expectations hold in a forked child, which must not hang.
bool holds_in_a_child(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    body();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Forks, InheritedHandlesAreRefused) {
  Trial t({});
  ht_stream* stream = t.sound_stream();
  ht_group* group = t.sound_group();
  ht_event*& event = t.owned(ht_event_destroy);
  check(ht_event_create(&event));
  EXPECT_TRUE(holds_in_a_child([&] {
    EXPECT_TRUE(refused(ht_stream_sync(stream), {"stream was made before fork()"}));
    EXPECT_TRUE(refused(ht_fill(1, t.sound({1}), stream), {"stream was made before fork()"}));
    EXPECT_TRUE(refused(ht_group_check(group), {"group was made before fork()"}));
    EXPECT_TRUE(refused(ht_event_sync(event), {"event was made before fork()"}));
    EXPECT_EQ(ht_stream_destroy(stream), HT_OK);
    EXPECT_EQ(ht_group_destroy(group), HT_OK);
  }));
  check(ht_barrier(group, stream));
  check(ht_stream_sync(stream));
}

TEST(Forks, AChildsOwnHandlesWorkWhateverTheParentWasDoing) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "a sanitizer's own locks do not survive a fork beside busy threads";
#endif
  const std::jthread busy([](const std::stop_token& stop) {
    Trial t({});
    while (!stop.stop_requested()) check(ht_stream_sync(t.sound_stream()));
  });
  for (int round = 0; round < 200; ++round)
    ASSERT_TRUE(holds_in_a_child([] {
      Trial t({});
      const ht_tensor* y = t.sound({1});
      check(ht_fill(3, y, t.sound_stream()));
      check(ht_all_reduce(t.sound_group(), y, HT_REDUCE_SUM, t.sound_stream()));
      check(ht_stream_sync(t.sound_stream()));
      EXPECT_EQ(*static_cast<float*>(y->data), 3);
    }));
}

}  // namespace
}  // namespace ht::test
