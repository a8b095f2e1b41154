// A tensor view that carries its own shape, so that queued work can keep a copy.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "runtime/dtype.hpp"

namespace ht {

using Shape = std::span<const int64_t>;

struct View {
  const char* name = nullptr;  // of the argument; null when the view is absent
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int rank = 0;
  std::array<int64_t, HT_MAX_RANK> shape{};
  std::array<int64_t, HT_MAX_RANK> strides{};  // in elements

  static View dense(void* data, DType dtype, Shape shape);
  static View dense(void* data, DType dtype, std::initializer_list<int64_t> shape) {
    return dense(data, dtype, Shape(shape.begin(), shape.size()));
  }

  explicit operator bool() const { return name != nullptr; }
  Shape dims() const { return {shape.data(), static_cast<size_t>(rank)}; }
  int64_t elements() const;
  bool is_dense() const;

  // The address of an element; trailing indices default to 0.
  template <class... Index>
  std::byte* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] size_t dim = 0;
    ((offset += index * strides[dim++]), ...);
    return data + offset * size_of(dtype);
  }
  template <class Element, class... Index>
  Element& element(Index... index) const {
    return *reinterpret_cast<Element*>(at(index...));
  }

  // These leave an absent view absent.
  View sliced(int dim, int64_t first, int64_t count, int64_t step = 1) const;
  View transposed(int dim_a, int dim_b) const;
  View widened(int dim) const;               // with a new dimension of size 1 there
  View squeezed(int dim) const;              // without that dimension, at its index 0
  View split(int dim, int64_t outer) const;  // with that dimension as [outer, the rest]
  View permuted(std::initializer_list<int> order) const;
  // Refuses a view that does not broadcast, naming `target_name`.
  View broadcast_to(Shape target, const char* target_name) const;
};

}  // namespace ht
