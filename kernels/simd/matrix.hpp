// The two- and three-dimensional windows through which inner loops see a tensor.
#pragma once

#include "runtime/arithmetic.hpp"
#include "runtime/view.hpp"

namespace ht {

// Vectors run along a row. Absent when data is null.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t row_stride = 0;  // in elements
  int64_t col_stride = 1;

  static Matrix of_floats(const float* data, int64_t row_stride = 0) {
    return {reinterpret_cast<std::byte*>(const_cast<float*>(data)), DType::f32, row_stride, 1};
  }
  // The view's last two dimensions (or its only one), from the element at `index`.
  template <class... Index>
  static Matrix of(const View& view, Index... index) {
    if (!view) return {};
    return {view.at(index...), view.dtype, view.rank > 1 ? view.strides[view.rank - 2] : 0,
            view.rank > 0 ? view.strides[view.rank - 1] : 1};
  }

  explicit operator bool() const { return data != nullptr; }
  // Whether vectors can be read straight from memory.
  bool is_plain() const { return dtype == DType::f32 && col_stride == 1; }
  int64_t offset(int64_t row, int64_t col) const { return row * row_stride + col * col_stride; }
  Matrix from(int64_t row, int64_t col) const {
    if (data == nullptr) return {};
    return {data + offset(row, col) * size_of(dtype), dtype, row_stride, col_stride};
  }
  Matrix transposed() const { return {data, dtype, col_stride, row_stride}; }
};

// One sample of an [N,H,W,C] view, from some channel on.
struct Image {
  Matrix top_row;  // pixels by channels
  int64_t line_stride = 0;
  int64_t height = 0, width = 0;

  static Image of(const View& view, int64_t sample, int64_t channel = 0) {
    return {Matrix::of(view, sample, 0, 0, channel), view.strides[1], view.shape[1], view.shape[2]};
  }
  bool holds(int64_t h, int64_t w) const { return h >= 0 && h < height && w >= 0 && w < width; }
  int64_t offset(int64_t h, int64_t w, int64_t channel) const {
    return h * line_stride + top_row.offset(w, channel);
  }
};

// An image cut into rectangles of at most `pixels` pixels and `max_width` columns.
struct PixelBlocks {
  Blocks rows, cols;

  static PixelBlocks of(int64_t height, int64_t width, int64_t pixels, int64_t max_width) {
    const Blocks cols = Blocks::balanced(width, std::min(pixels, max_width));
    return {Blocks::balanced(height, pixels / cols.size), cols};
  }
  int64_t count() const { return rows.count() * cols.count(); }
};

}  // namespace ht
