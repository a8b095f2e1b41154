// A tensor that keeps its memory alive, with cheap views.
#pragma once

#include <memory>
#include <vector>

#include "halotile/halotile.h"
#include "train/base/shape.hpp"

namespace train {

inline constexpr ht_device kHost{HT_DEVICE_CPU, 0};

inline int64_t dtype_bytes(ht_dtype dtype) { return (dtype >> 8 & 0xff) / 8; }

// From bf16 or fp16; any other precision is kept in fp32.
inline ht_dtype dtype_named(const std::string& name) {
  return name == "bf16" ? HT_BFLOAT16 : name == "fp16" ? HT_FLOAT16 : HT_FLOAT32;
}

class Tensor {
 public:
  Tensor() = default;
  // Dense. Without an owner, the memory is borrowed.
  Tensor(void* data, ht_device device, ht_dtype dtype, const Shape& shape,
         std::shared_ptr<void> owner = nullptr);

  explicit operator bool() const { return raw_.dtype != 0; }
  // For the C ABI: valid while this object is, and null for an absent tensor.
  const ht_tensor* get() const;

  ht_dtype dtype() const { return raw_.dtype; }
  int64_t size(int dim) const { return shape_[dim < 0 ? raw_.rank + dim : dim]; }
  Shape shape() const { return {shape_, shape_ + raw_.rank}; }
  int64_t elements() const { return element_count(shape()); }

  Tensor slice(int dim, Span span) const;
  Tensor permute(std::initializer_list<int> order) const;
  Tensor transpose() const { return permute({1, 0}); }
  // One size may be -1. Fails where the strides would need a copy.
  Tensor reshape(Shape shape) const;

  // From [N,H,W,C], which the kernels take, to [N,C,H,W], which files hold.
  Tensor channels_first() const { return permute({0, 3, 1, 2}); }

 private:
  mutable ht_tensor raw_{};
  int64_t shape_[HT_MAX_RANK] = {};
  int64_t strides_[HT_MAX_RANK] = {};
  std::shared_ptr<void> owner_;
};

using Tensors = std::vector<Tensor>;

}  // namespace train
