#include "tests/support/tensor.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "tests/support/buffer.hpp"

namespace ht::test {
namespace {

// How many elements a view reaches below its first (sign -1) or above it (sign 1).
int64_t reach(const Shape& shape, const Shape& strides, int sign) {
  int64_t total = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim)
    total += std::max<int64_t>(sign * strides[dim] * (shape[dim] - 1), 0);
  return count_elements(shape) == 0 ? 0 : total;
}

int64_t span(const Shape& shape, const Shape& strides) {
  return count_elements(shape) == 0 ? 0 : reach(shape, strides, -1) + 1 + reach(shape, strides, 1);
}

Buffer::Window window_on(const ht_tensor& view, const Buffer& buffer) {
  const Shape shape(view.shape, view.shape + view.rank),
      strides(view.strides, view.strides + view.rank);
  const int64_t bytes = dtype_bytes(view.dtype);
  return {buffer, static_cast<int64_t>(view.byte_offset) - reach(shape, strides, -1) * bytes,
          span(shape, strides) * bytes};
}

// A constant size lets the compiler inline the copy.
void copy_element(void* to, const void* from, int64_t bytes) {
  switch (bytes) {
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    default: std::memcpy(to, from, bytes);
  }
}

}  // namespace

struct Tensor::Storage {
  Shape shape, strides;
  int64_t element_bytes;
  Buffer buffer;

  Storage(const Shape& dims, const Shape& steps, int64_t bytes, int64_t misaligned_elements)
      : shape(dims),
        strides(steps),
        element_bytes(bytes),
        buffer(span(dims, steps) * bytes, misaligned_elements * bytes) {}

  ~Storage() {
    if (span(shape, strides) == count_elements(shape)) return;
    const int64_t first = reach(shape, strides, -1);
    const Buffer::Window all(buffer, 0, buffer.bytes());
    for (const int64_t offset : element_offsets(shape, strides))
      all.poison((first + offset) * element_bytes, element_bytes);
    EXPECT_TRUE(all.is_poisoned(0, buffer.bytes()))
        << "a write between the elements of " << to_string(shape);
  }
};

Tensor::Tensor(View view) {
  auto owned = std::make_shared<View>(std::move(view));
  owned->shape = owned->dims.data();
  owned->strides = owned->steps.data();
  view_ = std::move(owned);
}

Tensor::Tensor(ht_dtype dtype, const Shape& shape, const Shape& strides,
               int64_t misaligned_elements) {
  const int64_t bytes = dtype_bytes(dtype);
  const auto storage = std::make_shared<Storage>(shape, strides, bytes, misaligned_elements);
  const ht_tensor tensor{.data = storage->buffer.data(),
                         .device = storage->buffer.device(),
                         .rank = static_cast<int32_t>(shape.size()),
                         .dtype = dtype,
                         .byte_offset = static_cast<uint64_t>(reach(shape, strides, -1) * bytes)};
  *this = Tensor(View{tensor, storage, shape, strides});
}

Tensor::Tensor(ht_dtype dtype, const Shape& shape, Layout layout)
    : Tensor(dtype, shape, strides_for(shape, layout), layout == Layout::dense ? 0 : 1) {}

Tensor::Tensor(const Array& values, Layout layout) : Tensor(like(values, layout)) {
  if (values) write(values);
}

Tensor Tensor::like(const Array& values, Layout layout) {
  if (!values) return {};
  if (values.dtype == 0) throw std::logic_error("round the array to a dtype first");
  return {values.dtype, values.shape, layout};
}

const Shape& Tensor::shape() const { return view_->dims; }

Tensor Tensor::sliced(int dim, int64_t first, int64_t count) const {
  View view = *view_;
  if (count > 0) view.byte_offset += first * view.steps[dim] * dtype_bytes(view.dtype);
  view.dims[dim] = count;
  return Tensor(std::move(view));
}

Tensor Tensor::transposed(int dim_a, int dim_b) const {
  View view = *view_;
  std::swap(view.dims[dim_a], view.dims[dim_b]);
  std::swap(view.steps[dim_a], view.steps[dim_b]);
  return Tensor(std::move(view));
}

std::vector<uint64_t> Tensor::read_bits() const {
  const int64_t bytes = dtype_bytes(view_->dtype);
  const Buffer::Window window = window_on(*view_, view_->storage->buffer);
  const std::byte* first = window.at(static_cast<int64_t>(view_->byte_offset));
  std::vector<uint64_t> bits(count_elements(shape()));
  uint64_t* next = bits.data();
  for (const int64_t offset : element_offsets(shape(), view_->steps))
    copy_element(next++, first + offset * bytes, bytes);
  return bits;
}

void Tensor::write_bits(const std::vector<uint64_t>& bits) const {
  if (std::ssize(bits) != count_elements(shape()))
    throw std::logic_error("the values do not fill " + to_string(shape()));
  const int64_t bytes = dtype_bytes(view_->dtype);
  const Buffer::Window window = window_on(*view_, view_->storage->buffer);
  std::byte* first = window.at(static_cast<int64_t>(view_->byte_offset));
  const uint64_t* next = bits.data();
  for (const int64_t offset : element_offsets(shape(), view_->steps))
    copy_element(first + offset * bytes, next++, bytes);
  window.save();
}

Array Tensor::read() const {
  if (!view_) return {};
  Array array(shape());
  array.dtype = view_->dtype;
  std::ranges::transform(read_bits(), array.values.begin(),
                         [&](uint64_t bits) { return decode(bits, array.dtype); });
  return array;
}

void Tensor::write(const Array& values) const {
  std::vector<uint64_t> bits(values.size());
  std::ranges::transform(values.values, bits.begin(),
                         [&](double value) { return encode(value, view_->dtype); });
  write_bits(bits);
}

bool Tensor::is_untouched() const {
  const Buffer& buffer = view_->storage->buffer;
  return buffer.is_poisoned(0, buffer.bytes());
}

}  // namespace ht::test
