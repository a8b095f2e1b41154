// One rank's hold on the library: its group, its stream, and memory for that stream.
#pragma once

#include <functional>
#include <span>

#include "train/base/purpose.hpp"
#include "train/device/check.hpp"
#include "train/device/hardware.hpp"
#include "train/device/pool.hpp"
#include "train/device/wait_clock.hpp"

namespace train {

// A process's place in its job.
struct Placement {
  Hardware hardware;
  int rank = 0;
  std::string job;          // its name, unless a launcher gives the place to meet
  std::string settings;     // lines that must be the same on all ranks
  double join_seconds = 0;  // 0 is the usual
  bool is_dry = false;      // `empty` only counts, and `call` and `run` queue nothing
};

// Where a computation's tensors and workspace come from.
struct Scratch {
  explicit Scratch(ht_device device, bool is_dry = false)
      : pool(device, Pool::Reuse::at_once, is_dry) {}
  Pool pool;
  Tensor workspace;
};

class Device {
 public:
  explicit Device(const Placement& placement);

  int rank() const { return placement_.rank; }
  int ranks() const { return placement_.hardware.ranks; }
  int ranks_on_this_host() const { return placement_.hardware.ranks_on_this_host(); }
  bool leads() const { return rank() == 0; }
  ht_device id() const { return placement_.hardware.device; }
  bool is_gpu() const { return placement_.hardware.is_gpu(); }
  bool may_use_vendor_gemm() const { return placement_.hardware.vendor_gemm; }
  bool is_dry() const { return placement_.is_dry; }
  size_t scratch_bytes() const { return own_scratch_.pool.bytes_taken(); }
  ht_stream* stream() const { return stream_.get(); }
  ht_group* group() const { return group_.get(); }

  // A dead tensor's memory is handed out again at once. That is safe because all work on it is in
  // the one stream's order; so the host must go through upload and download.
  Tensor empty(const Shape& shape, ht_dtype dtype = HT_FLOAT32) {
    return scratch_->pool.take(shape, dtype);
  }
  Tensor filled(const Shape& shape, float value);
  // Row n is drawn from sequences[n].
  Tensor random(const Shape& shape, const Tensor& sequences, ht_random_desc desc, Purpose purpose);

  // An upload runs beside the work that is already queued. Its memory is held until the next sync.
  Tensor upload(std::span<const std::byte> bytes, ht_dtype dtype, const Shape& shape);
  Tensor upload(const std::vector<float>& values, const Shape& shape);
  Tensor upload(const std::vector<int64_t>& values);
  Tensor scalar(double value) { return upload({static_cast<float>(value)}, {1}); }
  std::vector<float> download(const Tensor& tensor);  // waits for the stream

  void copy(const Tensor& from, const Tensor& to) const;
  Tensor dense_copy(const Tensor& tensor, ht_dtype dtype);
  Tensor mix(const Tensor& alpha, const Tensor& a, const Tensor& beta, const Tensor& b,
             ht_dtype dtype = HT_FLOAT32);
  // Where each element is zero on all ranks but one, this gathers them exactly.
  void sum_over_ranks(const Tensor& tensor) const;
  bool on_any_rank(bool is_true);  // waits for the stream

  // Queues a call whose last argument is the stream.
  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    if (!is_dry()) check(function(arguments..., stream()));
  }

  // The same, for one in which the stream may wait for other ranks.
  template <class Function, class... Arguments>
  void wait_in(Function function, Arguments... arguments) const {
    if (wait_clock_ == nullptr) return call(function, arguments...);
    wait_clock_->time([&] { call(function, arguments...); });
  }
  // Null stops the timing.
  void time_waits_with(WaitClock* clock) { wait_clock_ = clock; }

  // Queues an op that needs workspace.
  template <class Args>
  void run(ht_status (*query)(const Args*, const ht_stream*, size_t*),
           ht_status (*op)(const Args*, ht_workspace, ht_stream*), Args args) {
    args = sized(args);
    size_t bytes = 0;
    check(query(&args, stream(), &bytes));
    call(op, &args, workspace(bytes));
  }

  // Null goes back to the device's own.
  void use_scratch(Scratch* scratch) { scratch_ = scratch != nullptr ? scratch : &own_scratch_; }

  void sync();
  // Waits, then frees the memory that no tensor holds: for when the shapes are about to change.
  void trim();

 private:
  using Stream = std::unique_ptr<ht_stream, decltype(&ht_stream_destroy)>;

  Stream make_stream() const;
  ht_workspace workspace(size_t bytes);

  Placement placement_;
  Scratch own_scratch_;
  Scratch* scratch_ = &own_scratch_;
  WaitClock* wait_clock_ = nullptr;
  Pool uploads_, pinned_;
  std::unique_ptr<ht_group, decltype(&ht_group_destroy)> group_{nullptr, ht_group_destroy};
  std::unique_ptr<ht_event, decltype(&ht_event_destroy)> uploaded_{nullptr, ht_event_destroy};
  // Last, so that they drain before the memory goes.
  Stream upload_stream_{nullptr, ht_stream_destroy};
  Stream stream_;
};

// While it lasts, hears which kernel each op takes, in place of $HALOTILE_LOG.
class Watch {
 public:
  using Listener = std::function<void(const ht_kernel_report&)>;
  Watch(const Device& device, Listener listener);
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

 private:
  ht_stream* stream_;
  Listener listener_;
};

// Names a stretch of work for a profiler.
class Phase {
 public:
  Phase(const Device& device, const char* name) : stream_(device.stream()) {
    ht_range_push(name, stream_);
  }
  ~Phase() { ht_range_pop(stream_); }
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;

 private:
  const ht_stream* stream_;
};

}  // namespace train
