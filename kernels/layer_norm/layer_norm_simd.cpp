// A row stays in the cache while it is walked several times. Any tensor that is not plain goes
// through a row of scratch, so the arithmetic sees only whole vectors of floats.
#include "kernels/layer_norm/layer_norm_simd.hpp"

#include <cmath>
#include <utility>

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

Vec swap_pairs(Vec x) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
  return bits_as<Vec>(bits_as<Pairs>(x) << 32 | bits_as<Pairs>(x) >> 32);
}

// `otherwise` stands for an absent tensor.
Vec get_or(const Matrix& matrix, int64_t row, int64_t col, int64_t cols, float otherwise) {
  return matrix ? AnyAccess{lanes_left(col, cols)}.get(matrix, row, col) : splat(otherwise);
}

void unpack(const Matrix& from, int64_t row, int64_t cols, float* to) {
  for_each_vector(from.is_plain(), cols,
                  [&](int64_t col, auto access) { store(to + col, access.get(from, row, col)); });
}

// The rows of one tensor, as floats.
class Rows {
 public:
  Rows(const View& view, int64_t sample, float* scratch)
      : matrix_(Matrix::of(view, sample)),
        cols_(view.shape[2]),
        scratch_(matrix_.is_plain() && cols_ % kLanes == 0 ? nullptr : scratch) {}

  explicit operator bool() const { return static_cast<bool>(matrix_); }

  float* place(int64_t row) const {
    return scratch_ != nullptr ? scratch_ : reinterpret_cast<float*>(matrix_.from(row, 0).data);
  }
  const float* read(int64_t row) const {
    if (scratch_ != nullptr) unpack(matrix_, row, cols_, scratch_);
    return place(row);
  }
  // After its place has been filled.
  void write(int64_t row) const {
    if (scratch_ == nullptr) return;
    for_each_vector(matrix_.is_plain(), cols_, [&](int64_t col, auto access) {
      access.put(matrix_, row, col, load(scratch_ + col));
    });
  }

 private:
  Matrix matrix_;
  int64_t cols_;
  float* scratch_;
};

// What forward and backward share: a sample's constants, and the rotation of the current row.
class Task {
 public:
  Task(const LayerNorm& op, const NormRows& work)
      : op_(op),
        work_(work),
        cols(op.channels()),
        factor(next_scratch()),
        offset(next_scratch()),
        gate(next_scratch()),
        cos(next_scratch()),
        sin(next_scratch()) {
    const Matrix weights = Matrix::of(op.weight), biases = Matrix::of(op.bias),
                 scales = Matrix::of(op.scale);
    const Matrix shifts = Matrix::of(op.shift), gates = Matrix::of(op.gate);
    each([&](int64_t col) {
      const Vec gain = 1.F + get_or(scales, work.sample, col, cols, 0);
      store(factor + col, get_or(weights, 0, col, cols, 1) * gain);
      store(offset + col,
            fma(get_or(biases, 0, col, cols, 0), gain, get_or(shifts, work.sample, col, cols, 0)));
      store(gate + col, get_or(gates, work.sample, col, cols, 1));
    });
  }

  float* next_scratch() { return work_.scratch + used_++ * work_.pitch; }
  Rows rows_of(const View& view) { return {view, work_.sample, next_scratch()}; }

  template <class Body>
  [[gnu::always_inline]] void each(const Body& body) const {
    for (int64_t col = 0; col < cols; col += kLanes) body(col);
  }

  // The mean of term(col) over the row. Lanes are added up every so often, lest they drift.
  template <class Term>
  [[gnu::always_inline]] float mean_of(const Term& term) const {
    constexpr int64_t kRun = 128 * kLanes;
    const int64_t whole = cols / kLanes * kLanes;
    double total = 0;
    if (whole < cols)
      total = sum_lanes(lane_indices() < static_cast<float>(cols - whole) ? term(whole) : Vec{});
    for (int64_t first = 0; first < whole; first += kRun) {
      Vec sum{};
      for (int64_t col = first; col < std::min(first + kRun, whole); col += kLanes)
        sum += term(col);
      total += sum_lanes(sum);
    }
    return static_cast<float>(total / static_cast<double>(cols));
  }

  // Fills cos and sin, the latter with the sign that it has in the formula.
  void turn_to(int64_t row) {
    const int64_t position = row / op_.rows_a_position(), period = op_.cos.shape[1];
    if (std::exchange(position_, position) == position) return;
    for (int64_t first = 0; first < cols; first += period) {
      unpack(Matrix::of(op_.cos), position, period, cos + first);
      unpack(Matrix::of(op_.sin), position, period, sin + first);
    }
    const Vec signs = lane_indices() < swap_pairs(lane_indices()) ? splat(-1) : splat(1);
    each([&](int64_t col) { store(sin + col, load(sin + col) * signs); });
  }

 private:
  const LayerNorm& op_;
  const NormRows& work_;
  int64_t used_ = 0, position_ = -1;

 public:
  const int64_t cols;
  float *const factor, *const offset, *const gate, *const cos, *const sin;
};

void forward(const LayerNorm& op, const NormRows& work) {
  Task task(op, work);
  const Rows xs = task.rows_of(op.x), branches = task.rows_of(op.branch),
             sums = task.rows_of(op.sum), ys = task.rows_of(op.y);
  for (int64_t row = work.rows.first; row < work.rows.end(); ++row) {
    const float* x = xs.read(row);
    if (branches) {
      const float* branch = branches.read(row);
      float* sum = sums.place(row);
      task.each([&](int64_t c) {
        store(sum + c, fma(load(task.gate + c), load(branch + c), load(x + c)));
      });
      sums.write(row);
      x = sums.read(row);
    }
    // Relative to the first element, so that a large mean costs no digits.
    const float mean =
        op.desc.rms != 0 ? 0 : x[0] + task.mean_of([&](int64_t c) { return load(x + c) - x[0]; });
    const float variance =
        task.mean_of([&](int64_t c) { return (load(x + c) - mean) * (load(x + c) - mean); });
    const float rstd = 1 / std::sqrt(variance + op.desc.eps);
    if (op.stats) {
      op.stats.element<float>(work.sample, row, 0) = mean;
      op.stats.element<float>(work.sample, row, 1) = rstd;
    }

    float* y = ys.place(row);
    task.each([&](int64_t c) {
      store(y + c, fma((load(x + c) - mean) * rstd, load(task.factor + c), load(task.offset + c)));
    });
    if (op.cos) {
      task.turn_to(row);
      task.each([&](int64_t c) {
        store(y + c,
              fma(load(y + c), load(task.cos + c), swap_pairs(load(y + c)) * load(task.sin + c)));
      });
    }
    ys.write(row);
  }
}

void backward(const LayerNormBackward& op, const NormRows& work, float* sums) {
  const LayerNorm& norm = op.norm;
  Task task(norm, work);
  const Rows xs = task.rows_of(norm.x), branches = task.rows_of(norm.branch),
             dys = task.rows_of(op.dy), dsums = task.rows_of(op.dsum);
  const Rows dxs = task.rows_of(op.dx), dbranches = task.rows_of(op.dbranch);
  float* const spare = task.offset;  // backward has no use for the offset
  std::fill_n(sums, kChannelSums * work.pitch, 0);
  const auto add = [&](ChannelSum which, int64_t c, Vec term) {
    float* sum = sums + which * work.pitch + c;
    store(sum, load(sum) + term);
  };

  for (int64_t row = work.rows.first; row < work.rows.end(); ++row) {
    const float mean = norm.stats.element<float>(work.sample, row, 0),
                rstd = norm.stats.element<float>(work.sample, row, 1);
    const float *x = xs.read(row), *dz = dys.read(row);
    if (norm.cos) {
      task.turn_to(row);
      task.each([&](int64_t c) {
        store(spare + c,
              fma(load(dz + c), load(task.cos + c), swap_pairs(load(dz + c) * load(task.sin + c))));
      });
      dz = spare;
    }
    const auto n = [&](int64_t c) { return (load(x + c) - mean) * rstd; };
    const auto dn = [&](int64_t c) { return load(dz + c) * load(task.factor + c); };
    const float level = norm.desc.rms != 0 ? 0 : task.mean_of(dn);
    const float slope = task.mean_of([&](int64_t c) {
      add(kOfDz, c, load(dz + c));
      add(kOfDzTimesN, c, load(dz + c) * n(c));
      return dn(c) * n(c);
    });

    float* dx = dxs ? dxs.place(row) : spare;
    task.each([&](int64_t c) { store(dx + c, fma(-slope, n(c), dn(c) - level) * rstd); });
    if (dsums) {
      const float* dsum = dsums.read(row);
      task.each([&](int64_t c) { store(dx + c, load(dx + c) + load(dsum + c)); });
    }
    if (dxs) dxs.write(row);
    if (branches) {
      const float* branch = branches.read(row);
      task.each([&](int64_t c) { add(kOfGate, c, load(dx + c) * load(branch + c)); });
    }
    if (dbranches) {
      float* dbranch = dbranches.place(row);
      task.each([&](int64_t c) { store(dbranch + c, load(dx + c) * load(task.gate + c)); });
      dbranches.write(row);
    }
  }
}

void finish(const LayerNormBackward& op, const float* sums, int64_t parts, int64_t pitch,
            int64_t channel) {
  const LayerNorm& norm = op.norm;
  const int64_t cols = norm.channels();
  for (int64_t col = channel; col < std::min(channel + kMaxLanes, cols); col += kLanes) {
    const auto put = [&](const View& view, int64_t row, Vec value) {
      if (view) AnyAccess{lanes_left(col, cols)}.put(Matrix::of(view), row, col, value);
    };
    const Vec weight = get_or(Matrix::of(norm.weight), 0, col, cols, 1),
              bias = get_or(Matrix::of(norm.bias), 0, col, cols, 0);
    Vec dweight{}, dbias{};
    for (int64_t sample = 0; sample < norm.samples(); ++sample) {
      Vec total[kChannelSums] = {};
      for (int64_t part = sample * parts; part < (sample + 1) * parts; ++part)
        for (int which = 0; which < kChannelSums; ++which)
          total[which] += load(sums + (part * kChannelSums + which) * pitch + col);
      put(op.dgate, sample, total[kOfGate]);
      put(op.dshift, sample, total[kOfDz]);
      put(op.dscale, sample, fma(weight, total[kOfDzTimesN], bias * total[kOfDz]));
      const Vec gain = 1.F + get_or(Matrix::of(norm.scale), sample, col, cols, 0);
      dweight = fma(gain, total[kOfDzTimesN], dweight);
      dbias = fma(gain, total[kOfDz], dbias);
    }
    put(op.dweight, 0, dweight);
    put(op.dbias, 0, dbias);
  }
}

}  // namespace

template <>
const LayerNormKernels& simd_table_for<LayerNormKernels, kIsa>() {
  static constexpr LayerNormKernels kTable{forward, backward, finish};
  return kTable;
}

}  // namespace ht
