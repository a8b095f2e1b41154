// A tensor that owns guarded memory and converts to the library's view of it. It starts as NaN,
// and a write to its canaries or to the gaps between its elements fails the test. Copies and views
// share the memory. Wait for the stream before reading, writing or dropping one.
#pragma once

#include <memory>

#include "tests/support/layout.hpp"

namespace ht::test {

class Tensor {
 public:
  // Absent: converts to null.
  Tensor() = default;
  Tensor(ht_dtype dtype, const Shape& shape, Layout layout = Layout::dense);
  Tensor(ht_dtype dtype, const Shape& shape, const Shape& strides, int64_t misaligned_elements);
  // Holds the values in their own dtype; absent if they are.
  explicit Tensor(const Array& values, Layout layout = Layout::dense);

  // Unwritten, with the values' shape and dtype; absent if they are.
  static Tensor like(const Array& values, Layout layout = Layout::dense);

  // Valid for as long as this object.
  operator const ht_tensor*() const { return view_.get(); }
  const ht_tensor& view() const { return *view_; }
  const Shape& shape() const;

  Tensor sliced(int dim, int64_t first, int64_t count) const;
  Tensor transposed(int dim_a, int dim_b) const;

  // Reading an absent tensor gives an absent array.
  Array read() const;
  void write(const Array& values) const;
  // The elements' encodings, for NaN payloads and for integers past 2^53.
  std::vector<uint64_t> read_bits() const;
  void write_bits(const std::vector<uint64_t>& bits) const;
  // Whether the memory, all views' included, is still as it was allocated.
  bool is_untouched() const;

 private:
  struct Storage;
  struct View : ht_tensor {
    std::shared_ptr<const Storage> storage;
    Shape dims, steps;
  };
  explicit Tensor(View view);

  std::shared_ptr<const View> view_;
};

}  // namespace ht::test
