// What the convolution kernels share: the input's window, and the fused epilogue.
#pragma once

#include "kernels/conv/conv_cuda.hpp"
#include "kernels/cuda/access.cuh"

namespace ht::cuda {

// Calls body(T{}) with the way that products of a dtype are made on this stream.
template <class Body>
void with_products(DType dtype, const Gpu& gpu, const Body& body) {
  dtype == DType::f32&& gpu.tf32 ? body(Tf32{}) : with_float(dtype, body);
}

struct Pixel {
  int sample, row, column;
};

// Which inputs each output pixel sees.
struct Window {
  Strided<4> x;  // sample, row, column, group
  int height, width;
  int taps_h, taps_w, stride_h, stride_w, pad_top, pad_left;
  int pixels;
  Divisor rows, columns;  // of y

  explicit Window(const Staged& op)
      : x(op.x),
        height(op.x.shape[1]),
        width(op.x.shape[2]),
        taps_h(op.taps_h()),
        taps_w(op.taps_w()),
        stride_h(op.stride_h),
        stride_w(op.stride_w),
        pad_top(op.pad_top),
        pad_left(op.pad_left),
        pixels(op.pixels()),
        rows(op.y.shape[1]),
        columns(op.y.shape[2]) {
    require_narrow_extents(op);
  }

  HT_DEVICE Pixel output(uint32_t index) const {
    const int column = columns.take_digit(index), row = rows.take_digit(index);
    return {static_cast<int>(index), row, column};
  }
  // The input under the first tap.
  HT_DEVICE Pixel corner(const Pixel& output) const {
    return {output.sample, output.row * stride_h - pad_top, output.column * stride_w - pad_left};
  }
  HT_DEVICE bool holds(int row, int column) const {
    return static_cast<unsigned>(row) < height && static_cast<unsigned>(column) < width;
  }
};

// A row of w, or of its gradient: the taps, each with its channels, counted in chunks of 16 bytes.
struct Taps {
  int chunks;
  Divisor channel_chunks, across;

  struct Chunk {
    int row, column;
    int64_t offset;  // in x, from the corner
  };

  explicit Taps(const Staged& op)
      : chunks(narrow(op.taps_h() * op.taps_w() * chunks_of(op.x), "a filter's size")),
        channel_chunks(chunks_of(op.x)),
        across(op.taps_w()) {}

  HT_DEVICE Chunk locate(uint32_t index, const Window& window) const {
    const int chunk = channel_chunks.take_digit(index), column = across.take_digit(index),
              row = index;
    return {row, column,
            row * window.x.steps[1] + column * window.x.steps[2] + chunk * kVectorBytes};
  }
};

// A lane's accumulators of 32 filters hold 2 in every 8. Filters are loaded in this order instead,
// so that it holds 8 in a row, which leave in one wide store.
HT_DEVICE int filter_in_row(int row) { return row % 8 / 2 * 8 + row / 8 * 2 + row % 2; }

// y = sums + bias + sample_bias + residual, for 8 filters of one pixel.
struct Epilogue {
  Strided<4> y, residual;
  Strided<1> bias;         // by group
  Strided<2> sample_bias;  // by sample and group
  int filters;             // of a group

  explicit Epilogue(const Staged& op)
      : y(op.y),
        residual(op.residual),
        bias(op.bias),
        sample_bias(op.sample_bias),
        filters(narrow(op.y.shape[4], "the filter count")) {}

  // Each tensor is either T or fp32.
  template <class T>
  static HT_DEVICE void add(float (&sums)[8], const std::byte* row, DType dtype, int filter) {
    if (kIsHalf<T> && dtype != DType::f32) {
      const auto eight = Pack<T>::load(row + 2 * filter);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += eight[i];
      return;
    }
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      const auto four = Pack<float>::load(row + 4 * (filter + first));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[first + i] += four[i];
    }
  }

  template <class T>
  HT_DEVICE void load_biases(float (&biases)[8], int sample, int group, int filter) const {
#pragma unroll
    for (float& value : biases) value = 0;
    if (bias) add<T>(biases, bias.at(group), bias.dtype, filter);
    if (sample_bias) add<T>(biases, sample_bias.at(sample, group), sample_bias.dtype, filter);
  }

  // `sum(i)` gives the sum of filter + i.
  template <class T, class Sum>
  HT_DEVICE void store(const Pixel& at, int group, int filter, const float (&biases)[8],
                       Sum sum) const {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = sum(i) + biases[i];
    if (residual) add<T>(values, residual.at(at.sample, at.row, at.column, group), y.dtype, filter);
    std::byte* row = y.at(at.sample, at.row, at.column, group);
    if (kIsHalf<T> && y.dtype != DType::f32) return Pack<T>::round(values).store(row + 2 * filter);
    Pack<float>::round(values).store(row + 4 * filter);
    Pack<float>::round(values + 4).store(row + 4 * filter + kVectorBytes);
  }
};

}  // namespace ht::cuda
