#include "train/device/device.hpp"

#include <algorithm>

#include "train/base/console.hpp"

namespace train {
namespace {

void log_if_asked(ht_stream* stream) {
  const ht_kernel_watcher print = [](const ht_kernel_report* report, void*) {
    print_line(report->line);
  };
  ht_stream_watch(stream, logs_kernels() ? print : nullptr, nullptr);
}

}  // namespace

Device::Device(const Placement& placement)
    : placement_(placement),
      own_scratch_(id(), placement.is_dry),
      uploads_(id(), Pool::Reuse::once_settled),
      pinned_({HT_DEVICE_CUDA_HOST, id().index}, Pool::Reuse::once_settled),
      stream_(make_stream()) {
  const ht_launcher_info& launcher = placement.hardware.launcher;
  const std::string settings =
      concat(placement.settings, "kind of device=", kind_of_device(placement.hardware),
             is_gpu() ? "" : " (HALOTILE_CPU_ISA chooses)");
  // A failure is told by the call that meets it.
  const ht_group_listener warn = [](ht_status status, const char* message, void*) {
    if (status == HT_OK) print_line(concat("warning: ", message));
  };
  const auto desc = sized(ht_group_desc{
      .rank = rank(),
      .size = ranks(),
      .name = placement.hardware.is_launched() ? launcher.name : placement.job.c_str(),
      .address = launcher.address,
      .token = launcher.token,
      .settings = settings.c_str(),
      .device = id(),
      .join_seconds = placement.join_seconds,
      .listener = warn});
  ht_group* group = nullptr;
  check(ht_group_create(&desc, &group));
  group_.reset(group);
  log_if_asked(stream());
  if (!is_gpu()) return;
  placement.hardware.tuning.load_into(stream());
  upload_stream_ = make_stream();
  ht_event* event = nullptr;
  check(ht_event_create(&event));
  uploaded_.reset(event);
}

Device::Stream Device::make_stream() const {
  const ht_stream_desc desc = placement_.hardware.stream_desc();
  ht_stream* stream = nullptr;
  check(ht_stream_create(&desc, &stream));
  return {stream, ht_stream_destroy};
}

Tensor Device::filled(const Shape& shape, float value) {
  Tensor tensor = empty(shape);
  call(ht_fill, value, tensor.get());
  return tensor;
}

Tensor Device::random(const Shape& shape, const Tensor& sequences, ht_random_desc desc,
                      Purpose purpose) {
  desc = sized(desc);
  desc.purpose = static_cast<uint32_t>(purpose);
  Tensor tensor = empty(shape);
  check(ht_random(&desc, sequences.get(), tensor.reshape({shape[0], -1}).get(), stream()));
  return tensor;
}

Tensor Device::upload(std::span<const std::byte> bytes, ht_dtype dtype, const Shape& shape) {
  Tensor tensor = uploads_.take(shape, dtype);
  const Tensor on_host = is_gpu() ? pinned_.take(shape, dtype) : tensor;
  std::ranges::copy(bytes, static_cast<std::byte*>(on_host.get()->data));
  if (is_gpu()) {
    check(ht_copy(on_host.get(), tensor.get(), upload_stream_.get()));
    check(ht_event_record(uploaded_.get(), upload_stream_.get()));
    check(ht_stream_wait(stream(), uploaded_.get()));
  }
  return tensor;
}

Tensor Device::upload(const std::vector<float>& values, const Shape& shape) {
  return upload(std::as_bytes(std::span(values)), HT_FLOAT32, shape);
}

Tensor Device::upload(const std::vector<int64_t>& values) {
  return upload(std::as_bytes(std::span(values)), HT_INT64, {std::ssize(values)});
}

std::vector<float> Device::download(const Tensor& tensor) {
  std::vector<float> values(tensor.elements());
  copy(is_gpu() ? dense_copy(tensor, HT_FLOAT32) : tensor,
       Tensor(values.data(), kHost, HT_FLOAT32, tensor.shape()));
  sync();
  return values;
}

void Device::copy(const Tensor& from, const Tensor& to) const {
  call(ht_copy, from.get(), to.get());
}

Tensor Device::dense_copy(const Tensor& tensor, ht_dtype dtype) {
  Tensor dense = empty(tensor.shape(), dtype);
  copy(tensor, dense);
  return dense;
}

Tensor Device::mix(const Tensor& alpha, const Tensor& a, const Tensor& beta, const Tensor& b,
                   ht_dtype dtype) {
  Tensor mixed = empty(a.shape(), dtype);
  check(ht_mix(alpha.get(), a.get(), beta.get(), b.get(), mixed.get(), stream()));
  return mixed;
}

void Device::sum_over_ranks(const Tensor& tensor) const {
  wait_in(ht_all_reduce, group(), tensor.get(), HT_REDUCE_SUM);
}

bool Device::on_any_rank(bool is_true) {
  const Tensor count = filled({1}, is_true ? 1 : 0);
  sum_over_ranks(count);
  return download(count).front() > 0;
}

ht_workspace Device::workspace(size_t bytes) {
  Tensor& held = scratch_->workspace;
  // Doubling keeps the outgrown ones, which stay idle until trim, smaller than the last.
  if (!held || static_cast<size_t>(held.size(0)) < bytes)
    held = empty(
        {static_cast<int64_t>(std::max(bytes, held ? 2 * static_cast<size_t>(held.size(0)) : 0))},
        HT_UINT8);
  return {held.get()->data, static_cast<size_t>(held.size(0))};
}

void Device::sync() {
  check(ht_stream_sync(stream()));
  uploads_.settle();
  pinned_.settle();
}

void Device::trim() {
  sync();
  for (Pool* pool : {&own_scratch_.pool, &uploads_, &pinned_}) pool->free_idle();
}

Watch::Watch(const Device& device, Listener listener)
    : stream_(device.stream()), listener_(std::move(listener)) {
  const ht_kernel_watcher tell = [](const ht_kernel_report* report, void* self) {
    static_cast<Watch*>(self)->listener_(*report);
  };
  check(ht_stream_watch(stream_, tell, this));
}

Watch::~Watch() { log_if_asked(stream_); }

}  // namespace train
