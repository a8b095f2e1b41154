#include "bench/tensors.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace bench {
namespace {

constexpr ht_device kHost{HT_DEVICE_CPU, 0};

float noise_at(size_t index, uint32_t salt) {
  uint32_t bits = (static_cast<uint32_t>(index) + salt * 0x3c6ef372) * 0x9e3779b1;
  bits = (bits ^ bits >> 15) * 0x2c1b3c6d;
  bits = (bits ^ bits >> 12) * 0x297a2d39;
  return static_cast<float>(bits >> 8) * 0x1p-23F - 1;
}

size_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
}

size_t bytes_of(const Shape& shape, ht_dtype dtype) {
  return count_of(shape) * (dtype >> 8 & 0xff) / 8;
}

ht_tensor on_host(void* data, const Shape& shape, ht_dtype dtype) {
  return {data, kHost, static_cast<int32_t>(shape.size()), dtype, shape.data()};
}

void copy(const ht_tensor& from, const ht_tensor& to, ht_stream* stream) {
  check(ht_copy(&from, &to, stream));
  check(ht_stream_sync(stream));
}

}  // namespace

void check(ht_status status) {
  if (status != HT_OK) throw std::runtime_error(ht_last_error());
}

Tensors::Tensors(ht_device device)
    : device_(device), dtype_(device.type == HT_DEVICE_CPU ? HT_FLOAT32 : HT_BFLOAT16) {
  const ht_stream_desc desc{.struct_size = sizeof desc, .device = device};
  check(ht_stream_create(&desc, &stream_));
  check(ht_stream_create(nullptr, &on_host_));
}

Tensors::~Tensors() {
  ht_stream_destroy(stream_);
  ht_stream_destroy(on_host_);
  for (void* data : memory_) ht_free(device_, data);
}

const ht_tensor* Tensors::holding(void* values, const Shape& shape, ht_dtype dtype) {
  Array& array = arrays_.emplace_back(Array{shape});
  check(ht_allocate(device_, bytes_of(shape, dtype), &memory_.emplace_back()));
  array.tensor = on_host(memory_.back(), array.shape, dtype);
  array.tensor.device = device_;
  copy(on_host(values, shape, dtype), array.tensor, stream_);
  return &array.tensor;
}

// Written, so that the simulator can skip the blocks that would write it.
const ht_tensor* Tensors::zeros(const Shape& shape, ht_dtype dtype) {
  return holding(std::vector<std::byte>(bytes_of(shape, dtype)).data(), shape, dtype);
}

const ht_tensor* Tensors::noise(const Shape& shape) {
  std::vector<float> values(count_of(shape));
  ++salt_;
  for (size_t i = 0; i < values.size(); ++i) values[i] = noise_at(i, salt_);
  std::vector<std::byte> rounded(bytes_of(shape, dtype_));
  copy(on_host(values.data(), shape, HT_FLOAT32), on_host(rounded.data(), shape, dtype_), on_host_);
  return holding(rounded.data(), shape, dtype_);
}

const ht_tensor* Tensors::mask(int64_t keys, int64_t visible) {
  std::vector<uint8_t> values(keys);
  std::fill_n(values.begin(), visible, 1);
  return holding(values.data(), {keys}, HT_BOOL);
}

const ht_tensor* Tensors::transposed(const ht_tensor& matrix) {
  Array& view =
      arrays_.emplace_back(Array{{matrix.shape[1], matrix.shape[0]}, {1, matrix.shape[1]}, matrix});
  view.tensor.shape = view.shape.data();
  view.tensor.strides = view.strides.data();
  return &view.tensor;
}

double Tensors::fingerprint(const ht_tensor& tensor) const {
  const Shape shape(tensor.shape, tensor.shape + tensor.rank);
  std::vector<std::byte> rounded(bytes_of(shape, dtype_));
  std::vector<float> values(count_of(shape));
  copy(tensor, on_host(rounded.data(), shape, dtype_), stream_);
  copy(on_host(rounded.data(), shape, dtype_), on_host(values.data(), shape, HT_FLOAT32), on_host_);
  double dot = 0;
  for (size_t i = 0; i < values.size(); ++i) dot += double{values[i]} * noise_at(i, 0);
  return dot;
}

}  // namespace bench
