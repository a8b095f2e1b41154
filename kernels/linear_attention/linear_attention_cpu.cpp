// A task is a head. It walks the sequence in tiles, which the one micro-kernel multiplies.
#include "kernels/elementwise/elementwise_simd.hpp"
#include "kernels/linear_attention/linear_attention.hpp"
#include "kernels/simd/product.hpp"
#include "kernels/simd/scratch.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

// Every matrix in scratch fits a square of this side, and has this pitch.
constexpr int64_t kRows = 64, kPitch = 80, kSquare = kPitch * kPitch;
enum Square { kRectified, kValues, kResult, kState, kStateGradient, kTransposed, kSquares };

class Head {
 public:
  Head(const LinearAttention& op, Cpu cpu, int64_t index, float* scratch)
      : op_(op),
        cpu_(cpu),
        batch_(index / op.q.shape[1]),
        head_(index % op.q.shape[1]),
        scratch_(scratch) {
    std::fill_n(scratch, kSquares * kSquare, 0);
  }

  void forward() const {
    op_.takes_keys() ? sum_keys() : copy(of(op_.state, {}), matrix(kState), dim_, width_);
    if (op_.takes_queries()) answer_queries();
  }

  void backward() const {
    const Matrix dstate = matrix(kStateGradient);
    op_.takes_queries() ? differentiate_queries() : copy(of(op_.dstate, {}), dstate, dim_, width_);
    op_.takes_keys() ? differentiate_keys() : copy(dstate, of(op_.dstate, {}), dim_, width_);
  }

 private:
  void sum_keys() const {
    for_each_tile(op_.k, [&](Range rows) {
      take_keys(rows);
      add_to(kState, kValues, rows.count);
    });
    copy(matrix(kState), of(op_.state, {}), dim_, width_);
  }

  void answer_queries() const {
    for_each_tile(op_.q, [&](Range rows) {
      take_queries(rows);
      for (int64_t row = 0; row < rows.count; ++row) {
        float* o = at(kResult, row);
        const float inverse = 1 / (o[width_ - 1] + op_.eps);
        for (int64_t c = 0; c < width_ - 1; ++c) o[c] *= inverse;
      }
      copy(matrix(kResult), of(op_.out, rows), rows.count, width_ - 1);
    });
  }

  void differentiate_queries() const {
    copy(of(op_.state, {}), matrix(kState), dim_, width_);
    copy(matrix(kState).transposed(), matrix(kTransposed), width_, dim_);
    for_each_tile(op_.q, [&](Range rows) {
      take_queries(rows);
      copy(of(op_.dout, rows), matrix(kValues), rows.count, width_ - 1);
      for (int64_t row = 0; row < rows.count; ++row)
        through_division(at(kResult, row), at(kValues, row));
      add_to(kStateGradient, kValues, rows.count);
      write_rectified_gradient(op_.dq, rows);
    });
  }

  void differentiate_keys() const {
    copy(matrix(kStateGradient).transposed(), matrix(kTransposed), width_, dim_);
    for_each_tile(op_.k, [&](Range rows) {
      take_keys(rows);
      write_rectified_gradient(op_.dk, rows);
      multiply(kRectified, kStateGradient, rows.count, width_ - 1, dim_);
      copy(matrix(kResult), of(op_.dv, rows), rows.count, width_ - 1);
    });
  }

  float* at(Square square, int64_t row = 0) const {
    return scratch_ + square * kSquare + row * kPitch;
  }
  Matrix matrix(Square square) const { return Matrix::of_floats(at(square), kPitch); }
  Matrix of(const View& view, Range rows) const {
    return Matrix::of(view, batch_, head_, rows.first);
  }
  void copy(Matrix from, Matrix to, int64_t rows, int64_t cols) const {
    simd_table<TileKernels>(cpu_).copy(from, to, rows, cols);
  }

  template <class Body>
  static void for_each_tile(const View& view, const Body& body) {
    const Blocks tiles{view.shape[2], kRows};
    for (int64_t i = 0; i < tiles.count(); ++i) body(tiles[i]);
  }

  void rectify(const View& view, Range rows) const {
    const Matrix given = of(view, rows);
    simd_table<ElementwiseKernels>(cpu_).apply({Formula::clamp, 0,
                                                std::numeric_limits<float>::infinity(), &given, 1,
                                                matrix(kRectified), rows.count, dim_});
  }

  void take_keys(Range rows) const {
    rectify(op_.k, rows);
    copy(of(op_.v, rows), matrix(kValues), rows.count, width_ - 1);
    for (int64_t row = 0; row < rows.count; ++row) at(kValues, row)[width_ - 1] = 1;
  }

  // Leaves o as the result.
  void take_queries(Range rows) const {
    rectify(op_.q, rows);
    multiply(kRectified, kState, rows.count, width_, dim_);
  }

  void multiply(Square a, Square b, int64_t rows, int64_t cols, int64_t depth) const {
    simd_table<ProductKernels>(cpu_).multiply({.a = at(a),
                                               .a_row_stride = kPitch,
                                               .b = at(b),
                                               .b_step = kPitch,
                                               .c = at(kResult),
                                               .c_stride = kPitch,
                                               .rows = rows,
                                               .cols = cols,
                                               .depth = depth});
  }

  // sum += transpose(rectified) * values.
  void add_to(Square sum, Square values, int64_t rows) const {
    simd_table<ProductKernels>(cpu_).multiply({.a = at(kRectified),
                                               .a_row_stride = 1,
                                               .a_step = kPitch,
                                               .b = at(values),
                                               .b_step = kPitch,
                                               .c = at(sum),
                                               .c_stride = kPitch,
                                               .rows = dim_,
                                               .cols = width_,
                                               .depth = rows,
                                               .accumulate = true});
  }

  // Turns a row of dout into g.
  void through_division(const float* o, float* g) const {
    const float inverse = 1 / (o[width_ - 1] + op_.eps);
    float dot = 0;
    for (int64_t c = 0; c < width_ - 1; ++c) {
      dot += g[c] * (o[c] * inverse);
      g[c] *= inverse;
    }
    g[width_ - 1] = -dot * inverse;
  }

  // The values times the transposed square, where the rectified input is not zero.
  void write_rectified_gradient(const View& gradient, Range rows) const {
    multiply(kValues, kTransposed, rows.count, dim_, width_);
    for (int64_t row = 0; row < rows.count; ++row)
      for (int64_t c = 0; c < dim_; ++c)
        at(kResult, row)[c] = at(kRectified, row)[c] <= 0 ? 0 : at(kResult, row)[c];
    copy(matrix(kResult), of(gradient, rows), rows.count, dim_);
  }

  const LinearAttention& op_;
  Cpu cpu_;
  int64_t batch_, head_;
  float* scratch_;
  int64_t dim_ = op_.dim(), width_ = op_.value_dim() + 1;
};

}  // namespace

Plan plan_on_cpu(const LinearAttention& op, Cpu cpu) {
  WorkspaceLayout layout;
  const auto scratch = reserve_each(layout, kSquares * kSquare, cpu);
  return {layout.bytes(), [=](std::byte* workspace) {
            cpu.parallel_for(op.heads(), [&](int64_t index, int thread) {
              const Head head(op, cpu, index, scratch.in(workspace, thread));
              op.is_backward() ? head.backward() : head.forward();
            });
          }};
}

}  // namespace ht
