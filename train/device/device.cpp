#include "train/device/device.hpp"

#include <algorithm>
#include <bit>

namespace train {
namespace {

using Stream = std::unique_ptr<ht_stream, decltype(&ht_stream_destroy)>;

Stream make_stream(int threads) {
  const auto desc = sized(ht_stream_desc{.threads = threads});
  ht_stream* stream = nullptr;
  check(ht_stream_create(&desc, &stream));
  return {stream, ht_stream_destroy};
}

ht_stream_desc settings_for(const Placement& placement) {
  auto desc = sized(ht_stream_desc{});
  check(ht_stream_describe(make_stream(placement.threads).get(), &desc));
  if (placement.threads == 0) desc.threads = std::max(1, desc.threads / placement.ranks);
  return desc;
}

}  // namespace

void check(ht_status status) {
  if (status != HT_OK) fail(ht_last_error());
}

std::string describe_hardware(const Placement& placement) {
  const ht_stream_desc desc = settings_for(placement);
  const auto counted = [](int count, const char* noun) {
    return concat(count, " ", noun, count == 1 ? "" : "s");
  };
  constexpr const char* kIsaNames[] = {"", "portable code", "AVX2", "AVX-512"};
  return concat(counted(placement.ranks, "rank"), " x ", counted(desc.threads, "thread"),
                " on the CPU (", kIsaNames[desc.isa], ")");
}

Device::Device(const Placement& placement)
    : placement_(placement), stream_(make_stream(settings_for(placement).threads)) {
  const auto desc =
      sized(ht_group_desc{.rank = rank(), .size = ranks(), .name = placement.job.c_str()});
  ht_group* group = nullptr;
  check(ht_group_create(&desc, &group));
  group_.reset(group);
}

Device::~Device() {
  stream_.reset();
  workspace_ = {};
  free_idle();
}

Tensor Device::empty(const Shape& shape, ht_dtype dtype) {
  const auto bytes = static_cast<size_t>(element_count(shape) * dtype_bytes(dtype));
  std::vector<void*>& idle = idle_[bytes];
  void* data = nullptr;
  if (idle.empty()) {
    check(ht_allocate(id_, bytes, &data));
  } else {
    data = idle.back();
    idle.pop_back();
  }
  return {data, id_, dtype, shape, {data, [&idle](void* freed) { idle.push_back(freed); }}};
}

Tensor Device::filled(const Shape& shape, float value) {
  Tensor tensor = empty(shape);
  check(ht_fill(value, tensor.get(), stream()));
  return tensor;
}

Tensor Device::random(const Shape& shape, const std::vector<int64_t>& sequences,
                      ht_random_desc desc, Purpose purpose) {
  desc = sized(desc);
  desc.purpose = static_cast<uint32_t>(purpose);
  Tensor tensor = empty(shape);
  check(ht_random(&desc, upload(sequences).get(), tensor.reshape({shape[0], -1}).get(), stream()));
  return tensor;
}

Tensor Device::upload(std::span<const std::byte> bytes, ht_dtype dtype, const Shape& shape) {
  std::vector<std::byte>& staged = uploads_in_flight_.emplace_back(bytes.begin(), bytes.end());
  Tensor tensor = empty(shape, dtype);
  copy(Tensor(staged.data(), kHost, dtype, shape), tensor);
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
  copy(tensor, Tensor(values.data(), kHost, HT_FLOAT32, tensor.shape()));
  sync();
  return values;
}

void Device::copy(const Tensor& from, const Tensor& to) const {
  check(ht_copy(from.get(), to.get(), stream()));
}

Tensor Device::mix(const Tensor& alpha, const Tensor& a, const Tensor& beta, const Tensor& b) {
  Tensor mixed = empty(a.shape());
  check(ht_mix(alpha.get(), a.get(), beta.get(), b.get(), mixed.get(), stream()));
  return mixed;
}

void Device::sum_over_ranks(const Tensor& tensor) const {
  check(ht_all_reduce(group(), tensor.get(), HT_SUM, stream()));
}

ht_workspace Device::workspace(size_t bytes) {
  // Doubling keeps the outgrown ones, which stay idle until trim, smaller than the last.
  if (!workspace_ || static_cast<size_t>(workspace_.size(0)) < bytes)
    workspace_ = empty({static_cast<int64_t>(std::bit_ceil(bytes))}, HT_UINT8);
  return {workspace_.get()->data, static_cast<size_t>(workspace_.size(0))};
}

void Device::sync() {
  check(ht_stream_sync(stream()));
  uploads_in_flight_.clear();
}

void Device::trim() {
  sync();
  free_idle();
}

void Device::free_idle() noexcept {
  for (auto& [bytes, buffers] : idle_) {
    for (void* data : buffers) ht_free(id_, data);
    buffers.clear();
  }
}

}  // namespace train
