#include <thread>

#include "tests/runtime/work.hpp"

namespace ht::test {
namespace {

// For what cannot happen at all in a synchronous runtime, but need not happen every time.
bool happens_at_least_once(const std::function<bool()>& attempt) {
  for (int i = 0; i < 200; ++i)
    if (attempt()) return true;
  return false;
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
}

class Streams : public testing::Test {
 protected:
  const SlowWork slow{};
  const FailingWork failing{41}, failing_later{42};
  const Tensor a = cell(0), b = cell(0), one = cell(1);
  const Stream first, second, third;
};

TEST_F(Streams, CallReturnsBeforeItsWorkIsDone) {
  EXPECT_TRUE(happens_at_least_once([&] {
    slow.queue_on(first);
    const Event event(first);
    const bool pending = !event.done();
    first.sync();
    EXPECT_TRUE(event.done());
    return pending;
  }));
}

TEST_F(Streams, EventsNoteWhenTheStreamCameToThem) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::duration<double> kPause(0.02);
  for (const Stream& stream : {first, Stream({.immediate = 1})}) {
    const Event before, after;
    const auto start = Clock::now();
    stream.finish(ht_event_record_time(before, stream));
    std::this_thread::sleep_for(kPause);
    check(ht_event_record_time(after, stream));
    double seconds = 0;
    check(ht_event_seconds(before, after, &seconds));
    EXPECT_GE(seconds, kPause.count());
    EXPECT_LE(seconds, std::chrono::duration<double>(Clock::now() - start).count());
    EXPECT_EQ(ht_event_seconds(before, Event(stream), &seconds), HT_INVALID_ARGUMENT);
    EXPECT_NE(std::string(ht_last_error()).find("second has noted no time"), std::string::npos);
  }
}

TEST_F(Streams, OneDoesNotWaitForAnother) {
  EXPECT_TRUE(happens_at_least_once([&] {
    slow.queue_on(first);
    const Event event(first);
    second.finish(ht_fill(1, a, second));
    const bool overtook = !event.done();
    first.sync();
    return overtook;
  }));
}

TEST_F(Streams, WorkRunsInOrder) {
  const Tensor two = cell(2), half = cell(0.5);
  double expected = 0;
  for (int step = 0; step < 20; ++step) {
    const bool doubles = step % 3 != 0;
    check(ht_mix(doubles ? two : half, a, one, one, a, first));
    expected = expected * (doubles ? 2 : 0.5) + 1;
  }
  first.sync();
  EXPECT_EQ(value_of(a), expected);
}

TEST_F(Streams, ShapesAndStructsMayBeFreedOnReturn) {
  const Tensor y(Array({4}).rounded(HT_FLOAT32));
  slow.queue_on(first);
  int64_t shape = 2, stride = 2;
  ht_tensor view = y.view();
  view.shape = &shape;
  view.strides = &stride;
  check(ht_fill(7, &view, first));
  shape = 4;
  stride = 1;
  view = {};
  first.sync();
  EXPECT_EQ(y.read().values, (std::vector<double>{7, 0, 7, 0}));
}

TEST_F(Streams, WaitOrdersWorkEvenIfTheEventIsDestroyed) {
  slow.queue_on(first);
  check(ht_fill(5, a, first));
  check(ht_stream_wait(second, Event(first)));
  second.finish(ht_copy(a, b, second));
  EXPECT_EQ(value_of(b), 5);
}

TEST_F(Streams, WaitKeepsTheRecordThatItSaw) {
  slow.queue_on(first);
  check(ht_fill(5, a, first));
  const Event event(first);
  check(ht_stream_wait(second, event));
  failing.queue_on(third);
  check(ht_event_record(event, third));
  second.finish(ht_copy(a, b, second));
  EXPECT_EQ(value_of(b), 5);
}

TEST_F(Streams, EventSyncWaitsForTheWorkBeforeIt) {
  slow.queue_on(first);
  check(ht_fill(5, a, first));
  const Event event(first);
  failing.queue_on(first);
  EXPECT_EQ(ht_event_sync(event), HT_OK);
  EXPECT_EQ(value_of(a), 5);
}

TEST_F(Streams, NewEventAndAStreamsOwnEventNeverBlock) {
  const Event fresh;
  EXPECT_TRUE(fresh.done());
  EXPECT_EQ(ht_event_sync(fresh), HT_OK);
  check(ht_stream_wait(first, fresh));
  check(ht_stream_wait(first, Event(first)));
  first.finish(ht_fill(5, a, first));
  EXPECT_EQ(value_of(a), 5);
}

TEST_F(Streams, DestroyFinishesPendingWorkAndLeavesItsEventsUsable) {
  const Event event;
  {
    const Stream brief;
    slow.queue_on(first);
    check(ht_stream_wait(brief, Event(first)));
    check(ht_fill(5, a, brief));
    check(ht_event_record(event, brief));
  }
  EXPECT_EQ(value_of(a), 5);
  EXPECT_TRUE(event.done());
  second.finish(ht_stream_wait(second, event));
}

TEST_F(Streams, FirstFailureIsStickyAndSkipsLaterWork) {
  check(ht_fill(5, a, first));
  failing.queue_on(first);
  check(ht_fill(6, a, first));
  EXPECT_TRUE(refused(ht_stream_sync(first), {"ht_stream_sync", "is 41"}));
  failing_later.queue_on(first);
  check(ht_fill(7, a, first));
  EXPECT_TRUE(refused(ht_stream_sync(first), {"is 41"}));
  EXPECT_EQ(value_of(a), 5);

  second.finish(ht_fill(8, b, second));
  EXPECT_EQ(value_of(b), 8);
}

TEST_F(Streams, FailureSpreadsThroughWaits) {
  failing.queue_on(first);
  const Event event(first);
  check(ht_fill(5, a, second));
  check(ht_stream_wait(second, event));
  check(ht_stream_wait(third, Event(second)));
  check(ht_fill(6, b, third));
  EXPECT_TRUE(refused(ht_stream_sync(third), {"is 41"}));
  EXPECT_TRUE(refused(ht_stream_sync(second), {"is 41"}));
  EXPECT_TRUE(refused(ht_event_sync(event), {"ht_event_sync", "is 41"}));
  EXPECT_TRUE(event.done());
  EXPECT_EQ(value_of(a), 5);
  EXPECT_EQ(value_of(b), 0);
}

TEST_F(Streams, RefusedCallLeavesTheStreamWorking) {
  EXPECT_TRUE(refused(ht_fill(5, nullptr, first), {"y is null"}));
  first.finish(ht_fill(5, a, first));
  EXPECT_EQ(value_of(a), 5);
}

TEST_F(Streams, HostThreadsMayShareAStream) {
  on_threads(4, [&](int) {
    for (int step = 1; step <= 500; ++step) {
      EXPECT_EQ(ht_add(a, one, a, first), HT_OK);
      if (step % 50 == 0) first.sync();
    }
  });
  EXPECT_EQ(value_of(a), 2000);
}

TEST_F(Streams, HostThreadsMayMakeAndDestroyStreamsAtOnce) {
  slow.queue_on(first);
  check(ht_fill(5, a, first));
  on_threads(4, [&](int index) {
    for (uint64_t round = 0; round < 10; ++round) {
      const Tensor y(HT_FLOAT32, {40000});
      const Stream own({.threads = 1 + index, .shuffle_seed = round % 2});
      check(ht_stream_wait(own, Event(first)));
      own.finish(ht_add(a, one, y, own));
      EXPECT_EQ(y.read().values, std::vector<double>(40000, 6));
    }
  });
}

TEST_F(Streams, EachThreadHasItsOwnLastError) {
  EXPECT_TRUE(refused(ht_stream_sync(nullptr), {"ht_stream_sync"}));
  on_threads(1, [](int) {
    EXPECT_STREQ(ht_last_error(), "");
    EXPECT_TRUE(refused(ht_event_sync(nullptr), {"ht_event_sync"}));
  });
  first.sync();
  EXPECT_TRUE(std::string_view(ht_last_error()).starts_with("ht_stream_sync"));
}

TEST_F(Streams, NullHandlesAreRefusedExceptByDestroy) {
  int32_t done = 0;
  EXPECT_TRUE(refused(ht_stream_create(nullptr, nullptr), {"stream is null"}));
  EXPECT_TRUE(refused(ht_stream_describe(first, nullptr), {"desc is null"}));
  EXPECT_TRUE(refused(ht_stream_wait(first, nullptr), {"event is null"}));
  EXPECT_TRUE(refused(ht_stream_wait(nullptr, Event()), {"stream is null"}));
  EXPECT_TRUE(refused(ht_event_create(nullptr), {"event is null"}));
  EXPECT_TRUE(refused(ht_event_record(nullptr, first), {"event is null"}));
  EXPECT_TRUE(refused(ht_event_record(Event(), nullptr), {"stream is null"}));
  EXPECT_TRUE(refused(ht_event_query(nullptr, &done), {"event is null"}));
  EXPECT_TRUE(refused(ht_event_query(Event(), nullptr), {"done is null"}));
  EXPECT_EQ(ht_stream_destroy(nullptr), HT_OK);
  EXPECT_EQ(ht_event_destroy(nullptr), HT_OK);
}

}  // namespace
}  // namespace ht::test
