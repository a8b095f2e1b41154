// ReLU linear attention, in fp32 whatever the dtype: its sums outgrow fp16, and it has few products
// for the bytes that it moves.
//
// Tile     A block takes a slab of one head's sequence, 64 rows at a time, through shared memory.
// Passes   Forward: keys to each slab's state, their sum, then queries. Backward: queries to dq and
//          each slab's dstate, their sum, then keys.
// Order    Along the sequence, in slabs of a fixed length, which are added in order.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/work.hpp"
#include "kernels/linear_attention/linear_attention.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128, kRows = 64, kSlabRows = 256;

enum class Pass { keys, queries, queries_backward, keys_backward };

// In shared memory.
struct Matrix {
  float* data;
  int rows, columns, row_step, column_step = 1;

  HT_DEVICE float& operator()(int row, int column) const {
    return data[row * row_step + column * column_step];
  }
  HT_DEVICE Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }

  template <class Visit>
  HT_DEVICE void each(Visit visit) const {
    for (int i = threadIdx.x; i < rows * columns; i += kThreads) visit(i / columns, i % columns);
  }
};

// c (+)= a b. A thread takes 4 x 4 values, spread out so that neighbours read neighbours.
HT_DEVICE void multiply(const Matrix& c, const Matrix& a, const Matrix& b, bool adds) {
  const int down = ceil_div(a.rows, 4), across = ceil_div(b.columns, 4);
#pragma unroll 1
  for (int tile = threadIdx.x; tile < down * across; tile += kThreads) {
    const int row = tile / across, column = tile % across;
    float sums[4][4] = {};
#pragma unroll 2
    for (int k = 0; k < a.columns; ++k) {
      float left[4], right[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = a(min(row + i * down, a.rows - 1), k);
        right[i] = b(k, min(column + i * across, b.columns - 1));
      }
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = fmaf(left[i / 4], right[i % 4], sums[i / 4][i % 4]);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (const int r = row + i / 4 * down, n = column + i % 4 * across;
          r < a.rows && n < b.columns)
        c(r, n) = sums[i / 4][i % 4] + (adds ? c(r, n) : 0);
  }
}

// [batch, heads, length, dim], moved four values at a time.
struct Sequence {
  Strided<3> view;
  RunAccess<4> access;
  int dim;

  Sequence(const View& given) : view(given), access(given), dim(given.shape[3]) {}

  // Calls visit(address, how many are left in the row, row, column).
  template <class Visit>
  HT_DEVICE void each_run(int batch, int head, int first, int rows, Visit visit) const {
    const int runs = ceil_div(dim, 4);
    for (int i = threadIdx.x; i < rows * runs; i += kThreads) {
      const int row = i / runs, column = i % runs * 4;
      visit(view.at(batch, head, first + row) + column * access.step, dim - column, row, column);
    }
  }
};

struct Args {
  Sequence rectified, values, result, other_result;  // q or k; dout or v; out, dq or dk; dv
  Strided<4> state;                                  // the one that this pass reads
  float* slabs;                                      // [heads, slabs, dim, width]: what it writes
  int heads, length, dim, width, pitch;
  float eps;
};

template <Pass kPass>
__global__ void __launch_bounds__(kThreads) linear_attention(const Args a) {
  constexpr bool kTakesKeys = kPass == Pass::keys || kPass == Pass::keys_backward;
  constexpr bool kSums = kPass == Pass::keys || kPass == Pass::queries_backward;
  uint32_t block = blockIdx.x;
  const int start = take_digit(block, ceil_div(a.length, kSlabRows)) * kSlabRows;
  const int head = take_digit(block, a.heads), batch = block;
  float* const shared = reinterpret_cast<float*>(dynamic_shared());
  const Matrix state{shared + 3 * kRows * a.pitch, a.dim, a.width, a.pitch};
  const Matrix sum{state.data + a.dim * a.pitch, a.dim, a.width, a.pitch};
  state.each([&](int row, int column) {
    if (kPass != Pass::keys) state(row, column) = a.state.element<float>(batch, head, row, column);
    sum(row, column) = 0;
  });

#pragma unroll 1
  for (int first = start; first < min(start + kSlabRows, a.length); first += kRows) {
    const int rows = min(kRows, a.length - first), last = a.width - 1;
    const Matrix rectified{shared, rows, a.dim, a.pitch},
        values{shared + kRows * a.pitch, rows, a.width, a.pitch};
    const Matrix result{shared + 2 * kRows * a.pitch, rows, a.width, a.pitch};
    const auto read = [&](const Sequence& from, const Matrix& to, float least) {
      from.each_run(batch, head, first, rows,
                    [&](const std::byte* address, int count, int row, int column) {
                      float four[4];
                      from.access.widen(from.access.fetch(address, count), four);
#pragma unroll
                      for (int i = 0; i < 4; ++i)
                        if (i < count) to(row, column + i) = four[i] < least ? least : four[i];
                    });
    };
    const auto write = [&](const Sequence& to, auto value) {
      to.each_run(batch, head, first, rows,
                  [&](std::byte* address, int count, int row, int column) {
                    float four[4];
#pragma unroll
                    for (int i = 0; i < 4; ++i) four[i] = value(row, column + min(i, count - 1));
                    to.access.put(address, count, four);
                  });
    };

    read(a.rectified, rectified, 0);
    if (kPass != Pass::queries) read(a.values, values, -INFINITY);
    if (kTakesKeys && threadIdx.x < rows) values(threadIdx.x, last) = 1;
    __syncthreads();
    if (kPass != Pass::keys) {
      multiply(result, rectified, state, false);
      __syncthreads();
    }
    if (kPass == Pass::queries)
      write(a.result,
            [&](int row, int column) { return result(row, column) / (result(row, last) + a.eps); });
    if (kPass == Pass::keys_backward) write(a.other_result, result);
    if (kPass == Pass::queries_backward && threadIdx.x < rows) {  // turns dout into g
      const int row = threadIdx.x;
      const float inverse = 1 / (result(row, last) + a.eps);
      float dot = 0;
      for (int column = 0; column < last; ++column) {
        dot = fmaf(values(row, column), result(row, column) * inverse, dot);
        values(row, column) *= inverse;
      }
      values(row, last) = -dot * inverse;
    }
    if (kPass == Pass::queries_backward || kPass == Pass::keys_backward) {
      __syncthreads();
      multiply(result, values, state.transposed(), false);
      __syncthreads();
      write(a.result, [&](int row, int column) {
        return rectified(row, column) <= 0 ? 0 : result(row, column);
      });
    }
    if (kSums) multiply(sum, rectified.transposed(), values, true);
    if (kPass != Pass::queries) __syncthreads();
  }
  if (kSums)
    sum.each([&](int row, int column) {
      a.slabs[(int64_t{blockIdx.x} * a.dim + row) * a.width + column] = sum(row, column);
    });
}

struct SumArgs {
  const float* slabs;
  Strided<4> state;
  int count, heads, dim, width;
};

__global__ void __launch_bounds__(kThreads) linear_attention_add_slabs(const SumArgs a) {
  const int size = a.dim * a.width;
  uint32_t block = blockIdx.x;
  const int i = take_digit(block, ceil_div(size, kThreads)) * kThreads + threadIdx.x;
  if (i >= size) return;
  float sum = 0;
#pragma unroll 8
  for (int slab = 0; slab < a.count; ++slab)
    sum += a.slabs[(int64_t{block} * a.count + slab) * size + i];
  a.state.element<float>(block / a.heads, block % a.heads, i / a.width, i % a.width) = sum;
}

// `sum` gets the total of the slabs, if the pass has any.
template <Pass kPass>
void launch(Launcher& on, const LinearAttention& op, const std::array<View, 4>& tensors,
            const View& state, const View& sum) {
  const int length = narrow(tensors[0].shape[2], "the length"),
            heads = narrow(op.q.shape[1], "the head count");
  const int dim = op.dim(), width = op.value_dim() + 1, pitch = std::max(dim, width) | 1,
            slabs = ceil_div(length, kSlabRows);
  float* by_slab = sum ? on.reserve<float>(op.heads() * slabs * dim * width) : nullptr;
  const Work work(on, "linear_attention",
                  bytes_held({tensors[0], tensors[1], tensors[2], tensors[3]}));
  on.launch(linear_attention<kPass>, op.heads() * slabs, kThreads,
            {tensors[0], tensors[1], tensors[2], tensors[3], state, by_slab, heads, length, dim,
             width, pitch, op.eps},
            (3 * kRows + 2 * dim) * pitch * sizeof(float));
  if (sum)
    on.launch(linear_attention_add_slabs, op.heads() * ceil_div(dim * width, kThreads), kThreads,
              {by_slab, sum, slabs, heads, dim, width});
}

void run(Launcher& on, const LinearAttention& op) {
  if (!op.is_backward()) {
    if (op.takes_keys()) launch<Pass::keys>(on, op, {op.k, op.v}, {}, op.state);
    if (op.takes_queries()) launch<Pass::queries>(on, op, {op.q, {}, op.out}, op.state, {});
    return;
  }
  const View dstate = op.dstate ? op.dstate : on.scratch(DType::f32, op.state.dims());
  if (op.takes_queries())
    launch<Pass::queries_backward>(on, op, {op.q, op.dout, op.dq}, op.state, dstate);
  if (op.takes_keys()) launch<Pass::keys_backward>(on, op, {op.k, op.v, op.dk, op.dv}, dstate, {});
}

HT_RUN_ON_GPU(LinearAttention);

}  // namespace
}  // namespace ht::cuda
