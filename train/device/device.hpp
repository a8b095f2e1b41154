// One rank's hold on the library: its group, its stream, and memory for that stream.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "train/base/purpose.hpp"
#include "train/device/tensor.hpp"

namespace train {

// Throws the library's message.
void check(ht_status status);

// Fills in struct_size.
template <class Struct>
Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

// A process's place in its job.
struct Placement {
  int rank = 0;
  int ranks = 1;
  int threads = 0;  // 0: this rank's share of the processors
  std::string job;
};

// Such as "2 ranks x 1 thread on the CPU (AVX-512)". Starts no lasting thread.
std::string describe_hardware(const Placement& placement);

class Device {
 public:
  explicit Device(const Placement& placement);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  int rank() const { return placement_.rank; }
  int ranks() const { return placement_.ranks; }
  bool leads() const { return rank() == 0; }
  ht_device id() const { return id_; }
  ht_stream* stream() const { return stream_.get(); }
  ht_group* group() const { return group_.get(); }

  // A dead tensor's memory is handed out again at once. That is safe because all work on it is in
  // the one stream's order; so the host must go through upload and download.
  Tensor empty(const Shape& shape, ht_dtype dtype = HT_FLOAT32);
  Tensor filled(const Shape& shape, float value);
  // Row n is drawn from sequences[n].
  Tensor random(const Shape& shape, const std::vector<int64_t>& sequences, ht_random_desc desc,
                Purpose purpose);

  Tensor upload(std::span<const std::byte> bytes, ht_dtype dtype, const Shape& shape);
  Tensor upload(const std::vector<float>& values, const Shape& shape);
  Tensor upload(const std::vector<int64_t>& values);
  Tensor scalar(double value) { return upload({static_cast<float>(value)}, {1}); }
  std::vector<float> download(const Tensor& tensor);  // waits for the stream

  void copy(const Tensor& from, const Tensor& to) const;
  Tensor mix(const Tensor& alpha, const Tensor& a, const Tensor& beta, const Tensor& b);
  // Where each element is zero on all ranks but one, this gathers them exactly.
  void sum_over_ranks(const Tensor& tensor) const;

  // Queues an op that needs workspace.
  template <class Args>
  void run(ht_status (*query)(const Args*, const ht_stream*, size_t*),
           ht_status (*op)(const Args*, ht_workspace, ht_stream*), Args args) {
    args = sized(args);
    size_t bytes = 0;
    check(query(&args, stream(), &bytes));
    check(op(&args, workspace(bytes), stream()));
  }

  void sync();
  // Waits, then frees the memory that no tensor holds: for when the shapes are about to change.
  void trim();

 private:
  ht_workspace workspace(size_t bytes);
  void free_idle() noexcept;

  Placement placement_;
  ht_device id_ = kHost;
  std::unique_ptr<ht_group, decltype(&ht_group_destroy)> group_{nullptr, ht_group_destroy};
  std::unique_ptr<ht_stream, decltype(&ht_stream_destroy)> stream_{nullptr, ht_stream_destroy};
  std::map<size_t, std::vector<void*>> idle_;  // by size; the last one freed is still in cache
  std::vector<std::vector<std::byte>> uploads_in_flight_;
  Tensor workspace_;
};

}  // namespace train
