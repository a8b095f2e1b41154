// A workload's stream and its tensors, which are fp32 on the CPU and bf16 on a GPU.
#pragma once

#include <deque>
#include <vector>

#include "halotile/halotile.h"

namespace bench {

using Shape = std::vector<int64_t>;

void check(ht_status status);

class Tensors {
 public:
  explicit Tensors(ht_device device);
  ~Tensors();
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  ht_stream* stream() const { return stream_; }

  const ht_tensor* zeros(const Shape& shape) { return zeros(shape, dtype_); }
  const ht_tensor* zeros(const Shape& shape, ht_dtype dtype);
  // Uniform in -1..1, and different at each call.
  const ht_tensor* noise(const Shape& shape);
  const ht_tensor* mask(int64_t keys, int64_t visible);
  const ht_tensor* integer(int64_t value) { return holding(&value, {1}, HT_INT64); }
  const ht_tensor* transposed(const ht_tensor& matrix);

  // The dot product with fixed noise.
  double fingerprint(const ht_tensor& tensor) const;

 private:
  struct Array {
    Shape shape, strides;
    ht_tensor tensor;
  };

  const ht_tensor* holding(void* values, const Shape& shape, ht_dtype dtype);

  ht_device device_;
  ht_dtype dtype_;
  ht_stream *stream_ = nullptr, *on_host_ = nullptr;
  std::deque<Array> arrays_;
  std::vector<void*> memory_;
  uint32_t salt_ = 0;
};

}  // namespace bench
