// Reading and writing vectors of a tensor of any float dtype and stride.
//
// An inner loop is written once, as a generic lambda over an "access". It is instantiated for whole
// vectors of plain fp32 and for their tails, where an access is one instruction, and for everything
// else, where it is a call. All do the same arithmetic, so layout changes no bit.
#pragma once

#include "kernels/simd/matrix.hpp"
#include "kernels/simd/vec.hpp"

namespace ht {
inline namespace HT_SIMD_NAME {

// Lanes past `count` load as zero and are not stored. Bool loads as 0 or 1.
Vec load_any(const std::byte* from, DType dtype, int64_t stride, int count);
void store_any(std::byte* to, DType dtype, int64_t stride, int count, Vec value);

struct PlainAccess {
  static Vec get(const Matrix& matrix, int64_t offset) {
    return load(reinterpret_cast<const float*>(matrix.data) + offset);
  }
  static void put(const Matrix& matrix, int64_t offset, Vec value) {
    store(reinterpret_cast<float*>(matrix.data) + offset, value);
  }
  static Vec get(const Matrix& matrix, int64_t row, int64_t col) {
    return get(matrix, row * matrix.row_stride + col);
  }
  static void put(const Matrix& matrix, int64_t row, int64_t col, Vec value) {
    put(matrix, row * matrix.row_stride + col, value);
  }
};

// Writes past the caches. It needs holds_whole_lines(), and end_streaming() afterwards.
struct StreamingAccess : PlainAccess {
  static void put(const Matrix& matrix, int64_t row, int64_t col, Vec value) {
    stream(reinterpret_cast<float*>(matrix.data) + row * matrix.row_stride + col, value);
  }
};

inline bool holds_whole_lines(const Matrix& matrix, int64_t cols) {
  return matrix.is_plain() && reinterpret_cast<uintptr_t>(matrix.data) % (4 * kMaxLanes) == 0 &&
         matrix.row_stride % kMaxLanes == 0 && cols % kMaxLanes == 0;
}

// The first lanes of plain fp32.
struct FirstAccess {
  int count;

  Vec get(const Matrix& matrix, int64_t offset) const {
    return load_first(reinterpret_cast<const float*>(matrix.data) + offset, count);
  }
  void put(const Matrix& matrix, int64_t offset, Vec value) const {
    store_first(reinterpret_cast<float*>(matrix.data) + offset, value, count);
  }
  Vec get(const Matrix& matrix, int64_t row, int64_t col) const {
    return get(matrix, row * matrix.row_stride + col);
  }
  void put(const Matrix& matrix, int64_t row, int64_t col, Vec value) const {
    put(matrix, row * matrix.row_stride + col, value);
  }
};

struct AnyAccess {
  int count;

  Vec get(const Matrix& matrix, int64_t offset) const {
    return load_any(matrix.data + offset * size_of(matrix.dtype), matrix.dtype, matrix.col_stride,
                    count);
  }
  void put(const Matrix& matrix, int64_t offset, Vec value) const {
    store_any(matrix.data + offset * size_of(matrix.dtype), matrix.dtype, matrix.col_stride, count,
              value);
  }
  Vec get(const Matrix& matrix, int64_t row, int64_t col) const {
    return get(matrix, matrix.offset(row, col));
  }
  void put(const Matrix& matrix, int64_t row, int64_t col, Vec value) const {
    put(matrix, matrix.offset(row, col), value);
  }
};

// For a loop that walks down the columns of some rows, which the processor cannot foresee: asks for
// later rows, from the element at `offset` on, in the order of memory.
class ReadAhead {
 public:
  ReadAhead(const Matrix& matrix, int64_t offset, int64_t cols)
      : at_(reinterpret_cast<uintptr_t>(matrix.data) + offset * size_of(matrix.dtype)),
        step_(kLanes * matrix.col_stride * size_of(matrix.dtype)),
        row_step_(matrix.row_stride * size_of(matrix.dtype)),
        row_vectors_((cols + kLanes - 1) / kLanes) {}

  void fetch(int vectors) {
#pragma GCC unroll 1
    for (; vectors > 0; --vectors) {
      prefetch(at_ + done_ * step_);
      if (++done_ == row_vectors_) done_ = 0, at_ += row_step_;
    }
  }

 private:
  uintptr_t at_;
  int64_t step_, row_step_, row_vectors_, done_ = 0;
};

template <class... Matrices>
bool all_plain(const Matrices&... matrices) {
  return (matrices.is_plain() && ...);
}

inline int lanes_left(int64_t col, int64_t cols) {
  return cols - col < kLanes ? static_cast<int>(cols - col) : kLanes;
}

// Calls body(col, access) for each vector of a row.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(bool plain, int64_t cols, const Body& body) {
  int64_t col = 0;
  if (!plain) {
    for (; col < cols; col += kLanes) body(col, AnyAccess{lanes_left(col, cols)});
    return;
  }
  for (; col + kLanes <= cols; col += kLanes) body(col, PlainAccess{});
  if (col < cols) body(col, FirstAccess{lanes_left(col, cols)});
}

// Calls body(row, col, access) for each vector of a matrix.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(bool plain, int64_t rows, int64_t cols,
                                                   const Body& body) {
  if (!plain) {  // apart, so that its calls do not cost the other loop its registers
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t col = 0; col < cols; col += kLanes)
        body(row, col, AnyAccess{lanes_left(col, cols)});
    return;
  }
  const int64_t whole = cols / kLanes * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < whole; col += kLanes) body(row, col, PlainAccess{});
    if (whole < cols) body(row, whole, FirstAccess{lanes_left(whole, cols)});
  }
}

}  // namespace HT_SIMD_NAME
}  // namespace ht
