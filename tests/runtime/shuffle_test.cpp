#include <chrono>
#include <set>
#include <thread>

#include "tests/runtime/work.hpp"

namespace ht::test {
namespace {

constexpr uint64_t kSeeds = 100;

Stream shuffled(uint64_t seed) { return Stream({.threads = 1, .shuffle_seed = seed}); }

// A training step's shape: one stream fetches into two buffers in turn, one computes from them,
// and one adds up the results. Each wait guards a read after a write, or a reuse after a read.
class Pipeline {
 public:
  static constexpr int kRounds = 4;
  static constexpr int kWaits = 2 * kRounds + 2 * (kRounds - 2);
  static constexpr double kAnswer = 2 * 1111;

  // Leaves out the wait numbered `skipped`.
  Pipeline(uint64_t seed, int skipped)
      : skipped_(skipped),
        fetch_(shuffled(seed)),
        compute_(shuffled(seed)),
        reduce_(shuffled(seed)) {
    const Event computed[2], reduced[2];
    float input = 1;
    for (int round = 0; round < kRounds; ++round, input *= 10) {
      const int slot = round % 2;
      if (round >= 2) wait(fetch_, computed[slot]);
      check(ht_fill(input, inputs_[slot], fetch_));
      wait(compute_, Event(fetch_));
      if (round >= 2) wait(compute_, reduced[slot]);
      check(ht_add(inputs_[slot], inputs_[slot], results_[slot], compute_));
      check(ht_event_record(computed[slot], compute_));
      wait(reduce_, computed[slot]);
      check(ht_add(total_, results_[slot], total_, reduce_));
      check(ht_event_record(reduced[slot], reduce_));
    }
    EXPECT_EQ(waits_, kWaits);
  }

  double total() const {
    for (const Stream& stream : {reduce_, compute_, fetch_}) stream.sync();
    return value_of(total_);
  }

 private:
  void wait(const Stream& stream, const Event& event) {
    if (waits_++ != skipped_) check(ht_stream_wait(stream, event));
  }

  int skipped_;
  int waits_ = 0;
  Tensor inputs_[2] = {cell(0), cell(0)}, results_[2] = {cell(0), cell(0)}, total_ = cell(0);
  Stream fetch_, compute_, reduce_;
};

TEST(Shuffle, SynchronisedProgramIsRightForEverySeed) {
  for (uint64_t seed = 1; seed <= kSeeds; ++seed)
    EXPECT_EQ(Pipeline(seed, -1).total(), Pipeline::kAnswer) << "seed " << seed;
}

TEST(Shuffle, EachMissingWaitIsExposedBySomeSeed) {
  for (int skipped = 0; skipped < Pipeline::kWaits; ++skipped) {
    uint64_t seed = 1;
    while (seed <= kSeeds && Pipeline(seed, skipped).total() == Pipeline::kAnswer) ++seed;
    EXPECT_LE(seed, kSeeds) << "wait " << skipped;
  }
}

// The host reads after waiting for one stream, but not for the one that writes.
TEST(Shuffle, MissingHostSyncIsExposedBySomeSeed) {
  std::set<double> seen;
  for (uint64_t seed = 1; seed <= kSeeds; ++seed) {
    const Tensor written = cell(0);
    const Stream writer = shuffled(seed), other = shuffled(seed);
    check(ht_fill(1, written, writer));
    const Event event(writer);
    other.sync();
    // Asking the event shows what a read would see, without being a data race itself.
    seen.insert(event.done() ? value_of(written) : 0);
  }
  EXPECT_EQ(seen, (std::set<double>{0, 1}));
}

// Three streams append their own digits to one number, which so spells the order that they ran in.
double order_of_work(uint64_t seed) {
  using Clock = std::chrono::steady_clock;
  for (;;) {
    const Tensor number = cell(0), base = cell(3), one = cell(1);
    const Tensor digits[] = {cell(0), cell(1), cell(2)};
    const Stream streams[] = {shuffled(seed), shuffled(seed), shuffled(seed)};
    const auto start = Clock::now();
    for (int step = 0; step < 15; ++step)
      check(ht_mix(base, number, one, digits[step % 3], number, streams[step % 3]));
    for (const Stream& stream : streams) check(ht_stream_wait(streams[0], Event(stream)));
    const Event end(streams[0]);
    // Work starts unasked behind a host that stalls, so such a run says nothing about the seed.
    const bool stalled = Clock::now() - start > std::chrono::milliseconds(100);
    check(ht_event_sync(end));
    if (!stalled) return value_of(number);
  }
}

TEST(Shuffle, SeedFixesTheOrder) {
  std::set<double> orders;
  for (uint64_t seed = 1; seed <= kSeeds; ++seed) {
    const double order = order_of_work(seed);
    EXPECT_EQ(order_of_work(seed), order) << "seed " << seed;
    orders.insert(order);
  }
  EXPECT_GT(orders.size(), kSeeds / 4);
}

TEST(Shuffle, PollingMakesProgress) {
  const Tensor y = cell(0);
  const Stream stream = shuffled(1);
  check(ht_fill(5, y, stream));
  const Event event(stream);
  while (!event.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_EQ(value_of(y), 5);
}

TEST(Shuffle, ShuffledAndPlainStreamsMayWaitForEachOther) {
  const SlowWork slow;
  const Tensor y = cell(1);
  const Stream streams[] = {Stream(), shuffled(1), Stream(), shuffled(2)};
  slow.queue_on(streams[0]);
  for (int step = 0; step < 8; ++step) {
    check(ht_add(y, y, y, streams[step % 4]));
    check(ht_stream_wait(streams[(step + 1) % 4], Event(streams[step % 4])));
  }
  streams[0].sync();
  EXPECT_EQ(value_of(y), 256);
}

}  // namespace
}  // namespace ht::test
