#include "runtime/stream.hpp"

#include <pthread.h>

#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/error.hpp"
#include "runtime/memory.hpp"
#include "runtime/shuffler.hpp"
#include "runtime/team.hpp"
#include "runtime/thread.hpp"

namespace ht {

struct Marker::State {
  bool done = false;
  int waiting_hosts = 0;
  std::exception_ptr failure;
  std::condition_variable passed;
  std::chrono::steady_clock::time_point passed_at;
};

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// Shuffled work starts unasked after this long, so that a host that polls, or waits for another
// rank by other means, still sees progress.
constexpr auto kShuffleHoldBack = std::chrono::milliseconds(200);

// One lock serves all streams: it is taken twice a kernel, and lets shuffled streams take turns.
struct Scheduler {
  std::mutex mutex;
  std::condition_variable shuffle_changed;
  Shuffler<Stream::Queue> shuffler;
  Stream::Queue* turn = nullptr;
  int waiting_hosts = 0;
  Clock::time_point host_last_active;

  bool shuffled_work_may_run() const {
    return waiting_hosts > 0 || Clock::now() - host_last_active > kShuffleHoldBack;
  }

  // Allocates nothing, since destructors wait here.
  void await(Marker::State& marker, Lock& lock) {
    if (marker.done) return;
    ++marker.waiting_hosts, ++waiting_hosts;
    shuffle_changed.notify_all();
    marker.passed.wait(lock, [&] { return marker.done; });
  }

  void pass(Marker::State& marker) {
    marker.done = true;
    waiting_hosts -= std::exchange(marker.waiting_hosts, 0);
    marker.passed.notify_all();
  }
};

Scheduler& scheduler() {
  // Never destroyed: a stream may outlive main().
  static auto* const instance = new Scheduler;
  return *instance;
}

// A child of fork() starts afresh, since a thread that it lacks may have held the lock.
[[gnu::constructor]] void renew_scheduler_after_fork() {
  scheduler();
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&scheduler()); });
}

uint64_t default_shuffle_seed() {
  const char* setting = std::getenv("HALOTILE_SHUFFLE_SEED");
  if (setting == nullptr || *setting == '\0') return 0;
  uint64_t seed = 0;
  const char* end = setting + std::strlen(setting);
  const auto parsed = std::from_chars(setting, end, seed);
  if (parsed.ec != std::errc{} || parsed.ptr != end)
    refuse("HALOTILE_SHUFFLE_SEED is '", setting, "', but must be a whole number, or unset");
  return seed;
}

ht_stream_desc with_defaults(ht_stream_desc desc) {
  desc.struct_size = sizeof desc;
  desc.device = resolve_device(desc.device);
  if (desc.device.type == HT_DEVICE_CUDA_HOST)
    refuse(
        "device.type is HT_DEVICE_CUDA_HOST, but a stream needs HT_DEVICE_CPU or HT_DEVICE_CUDA");
  if (desc.device.type == HT_DEVICE_CUDA) return desc;
  if (desc.cuda_stream != nullptr)
    refuse("cuda_stream is set, but the device is the CPU; set device too");
  desc.threads = resolve_threads(desc.threads);
  desc.isa = static_cast<ht_cpu_isa>(resolve_isa(desc.isa));
  if (desc.shuffle_seed == 0) desc.shuffle_seed = default_shuffle_seed();
  return desc;
}

}  // namespace

class Stream::Queue {
 public:
  struct Task {
    std::function<void()> work;
    bool blocks = false;
    std::shared_ptr<Marker::State> wait_for, signal;
  };

  explicit Queue(uint64_t shuffle_seed) : shuffled_(shuffle_seed != 0) {
    const Lock lock(scheduler().mutex);
    if (shuffled_) scheduler().shuffler.add(this, shuffle_seed);
    try {
      worker_ = start_thread("ht-stream", [this] { serve(); });
    } catch (...) {
      scheduler().shuffler.remove(this);
      throw;
    }
  }

  // The queue must have been drained.
  ~Queue() {
    {
      const Lock lock(scheduler().mutex);
      scheduler().shuffler.remove(this);
      closing_ = true;
      wakeup().notify_all();
    }
    worker_.join();
  }

  void push(Task task) {
    const Lock lock(scheduler().mutex);
    tasks_.push_back(std::move(task));
    if (shuffled_) scheduler().host_last_active = Clock::now();
    if (tasks_.size() == 1) wakeup().notify_all();
  }

  void drain() {
    Lock lock(scheduler().mutex);
    idle_.done = tasks_.empty() && !running_;
    scheduler().await(idle_, lock);
  }

  bool ready() const {
    if (running_ || tasks_.empty()) return false;
    return !tasks_.front().wait_for || tasks_.front().wait_for->done;
  }

 private:
  std::condition_variable& wakeup() { return shuffled_ ? scheduler().shuffle_changed : pushed_; }

  void serve() {
    Lock lock(scheduler().mutex);
    for (;;) {
      wakeup().wait(lock, [this] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      if (const auto marker = tasks_.front().wait_for)
        marker->passed.wait(lock, [&] { return marker->done; });
      if (shuffled_) await_turn(lock);
      run_next(lock);
    }
  }

  void await_turn(Lock& lock) {
    Scheduler& all = scheduler();
    for (;;) {
      if (all.turn == nullptr && all.shuffled_work_may_run()) {
        all.turn = all.shuffler.pick();
        if (all.turn != this) all.shuffle_changed.notify_all();
      }
      if (all.turn == this) return;
      all.shuffle_changed.wait_for(lock, kShuffleHoldBack);
    }
  }

  void end_turn() {
    if (scheduler().turn != this) return;
    scheduler().turn = nullptr;
    scheduler().shuffle_changed.notify_all();
  }

  void run_next(Lock& lock) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    if (task.wait_for && !failure_) failure_ = task.wait_for->failure;
    if (task.work && !failure_) {
      running_ = true;
      if (task.blocks) end_turn();
      lock.unlock();
      try {
        task.work();
      } catch (...) {
        failure_ = std::current_exception();
      }
      task.work = nullptr;
      lock.lock();
      running_ = false;
    }
    if (task.signal) {
      task.signal->passed_at = Clock::now();
      task.signal->failure = failure_;
      scheduler().pass(*task.signal);
      if (shuffled_) scheduler().host_last_active = Clock::now();
    }
    if (tasks_.empty()) scheduler().pass(idle_);
    end_turn();
  }

  const bool shuffled_;
  std::deque<Task> tasks_;
  std::condition_variable pushed_;
  bool running_ = false;
  bool closing_ = false;
  Marker::State idle_;
  std::exception_ptr failure_;
  std::thread worker_;
};

bool Marker::done() const {
  if (gpu_) return gpu_->done();
  const Lock lock(scheduler().mutex);
  return !state_ || state_->done;
}

void Marker::sync_quietly() const noexcept {
  try {
    if (gpu_) return gpu_->sync();
  } catch (const std::exception&) {
    return;
  }
  Lock lock(scheduler().mutex);
  if (state_) scheduler().await(*state_, lock);
}

void Marker::sync() const {
  if (gpu_) return gpu_->sync();
  sync_quietly();
  if (state_ && state_->failure) std::rethrow_exception(state_->failure);
}

double Marker::seconds_since(const Marker& earlier) const {
  if (earlier.timed_on_.type == 0 || timed_on_.type == 0)
    refuse(timed_on_.type == 0 ? "second" : "first",
           " has noted no time; record it with ht_event_record_time");
  if (earlier.timed_on_.type != timed_on_.type || earlier.timed_on_.index != timed_on_.index)
    refuse("first and second are of different devices, but only one device's times compare");
  earlier.sync();
  sync();
  if (gpu_) return gpu_backend().seconds_between(earlier.gpu_->event.get(), gpu_->event.get());
  return std::chrono::duration<double>(state_->passed_at - earlier.state_->passed_at).count();
}

Stream::Stream(const ht_stream_desc& desc) : desc_(with_defaults(desc)) {
  if (desc_.device.type == HT_DEVICE_CUDA) {
    gpu_queue_ = std::make_unique<GpuQueue>(desc_, tuning_);
    desc_.cuda_stream = gpu().stream;
  } else {
    team_ = std::make_unique<Team>(desc_.threads, desc_.run_in_parallel);
    if (desc_.immediate == 0) queue_ = std::make_unique<Queue>(desc_.shuffle_seed);
  }
}

Stream::~Stream() { sync_quietly(); }

void Stream::sync_quietly() noexcept {
  try {
    record().sync_quietly();
  } catch (const std::exception&) {  // no memory for a marker, or a GPU that runs nothing more
    if (queue_) queue_->drain();     // on a GPU, freeing memory waits by itself
  }
}

const GpuQueue& Stream::graphs() const {
  if (!is_gpu()) fail(HT_UNSUPPORTED, "the stream is on the CPU, but only a GPU has graphs");
  return *gpu_queue_;
}

void Stream::launch(std::function<void()> work) {
  if (!queue_) return work();
  queue_->push({.work = std::move(work)});
}

void Stream::launch_blocking(std::function<void()> work) {
  if (!queue_) return work();
  queue_->push({.work = std::move(work), .blocks = true});
}

void Stream::clear(std::byte* data, size_t bytes) {
  if (is_gpu()) return gpu_backend().clear(gpu(), data, bytes);
  launch([=] { std::memset(data, 0, bytes); });
}

void Stream::copy(std::byte* to, const std::byte* from, size_t bytes) {
  if (is_gpu()) return gpu_backend().copy(gpu(), to, from, bytes);
  launch([=] { std::memcpy(to, from, bytes); });
}

Marker Stream::record(Timing timing) {
  Marker marker;
  if (timing == Timing::noted) marker.timed_on_ = device();
  if (is_gpu()) {
    marker.gpu_ = std::make_shared<GpuMarker>(gpu_queue_->record(timing));
  } else if (queue_) {
    marker.state_ = std::make_shared<Marker::State>();
    queue_->push({.signal = marker.state_});
  } else if (timing == Timing::noted) {
    marker.state_ = std::make_shared<Marker::State>();
    marker.state_->done = true;
    marker.state_->passed_at = Clock::now();
  }
  return marker;
}

void Stream::wait(const Marker& marker) {
  if (marker.gpu_ && is_gpu()) return gpu_queue_->wait(*marker.gpu_);
  if (marker.gpu_) return launch_blocking([marker] { marker.sync(); });
  if (!marker.state_) return;
  if (is_gpu())
    fail(HT_UNSUPPORTED, "the stream is on a GPU, so it cannot wait for one on the CPU; call ",
         "ht_event_sync instead");
  if (!queue_) return marker.sync();
  queue_->push({.wait_for = marker.state_});
}

}  // namespace ht
