// Attention test cases, their tensors, and an fp64 reference that shares no code with the kernels.
#pragma once
#include "attention.cuh"
#include "harness.cuh"

enum class Scores {
  kNormal,
  kWide,      // deviation 64: row maxima keep growing, by more than the range of exp in fp32
  kNegative,  // all near -200: a zero-filled key past the end would dominate, or overflow
};

struct AttentionCase {
  int batch, heads, queries, keys, dim;
  Scores scores = Scores::kNormal;
  void print() const {
    const char* kinds[] = {"", " wide", " negative"};
    std::printf("(%d,%d,%d,%d,%d)%s", batch, heads, queries, keys, dim, kinds[int(scores)]);
  }
};

inline std::vector<AttentionCase> attention_cases() {
  std::vector<AttentionCase> cases;
  for (int dim : {40, 64, 128})
    cases.insert(cases.end(), {{1, 1, 1, 1, dim},
                               {2, 1, 37, 77, dim},
                               {1, 1, 140, 261, dim, Scores::kWide},
                               {1, 2, 33, 140, dim, Scores::kNegative}});
  cases.push_back({1, 1, 330, 20, 64});   // the queries are split
  cases.push_back({1, 1, 5, 80, 64});     // a whole tile of few keys
  cases.push_back({1, 1, 400, 140, 40});  // a chain over several tiles of queries
  return cases;
}

// kSets tensors stored as [batch, length, heads, dim], which is how a linear layer leaves them.
struct HeadsTensor : Buffer<bf16> {
  int64_t length, heads, dim;
  HeadsTensor(const AttentionCase& c, int rows)
      : Buffer(int64_t{kSets} * c.batch * rows * c.heads * c.dim),
        length(rows),
        heads(c.heads),
        dim(c.dim) {}
  HeadsView view(int set) const {
    return {data() + set * (count() / kSets), length * heads * dim, dim, heads * dim};
  }
};

struct Matrix {
  double* data;
  int64_t row_stride, column_stride;
  __device__ double& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct OwnedMatrix : Buffer<double> {
  Matrix m;
  OwnedMatrix(int64_t rows, int64_t columns) : Buffer(rows * columns), m{data(), columns, 1} {}
};

inline void multiply(Matrix c, Matrix a, Matrix b, int rows, int columns, int depth, double scale) {
  for_each(int64_t{rows} * columns, [=] __device__(int64_t i) {
    double sum = 0;
    for (int d = 0; d < depth; ++d) sum += a(i / columns, d) * b(d, i % columns);
    c(i / columns, i % columns) = scale * sum;
  });
}

// A case's tensors, with fp64 results for the last head of the last sample of set 0.
struct AttentionProblem {
  AttentionCase c;
  HeadsTensor q{c, c.queries}, k{c, c.keys}, v{c, c.keys}, out{c, c.queries};
  HeadsTensor d_out{c, c.queries}, dq{c, c.queries}, dk{c, c.keys}, dv{c, c.keys};
  int64_t rows = int64_t{c.batch} * c.heads * c.queries;
  Buffer<float> lse{kSets * rows};
  OwnedMatrix want_out{c.queries, c.dim}, want_lse{c.queries, 1};
  OwnedMatrix want_dq{c.queries, c.dim}, want_dk{c.keys, c.dim}, want_dv{c.keys, c.dim};
  float scale = 1 / std::sqrt(float(c.dim));

  explicit AttentionProblem(const AttentionCase& which) : c(which) {
    fill_normal(q, 1, c.scores == Scores::kWide ? 64 : 1);
    fill_normal(k, 2);
    fill_normal(v, 3);
    fill_normal(d_out, 4);
    if (c.scores == Scores::kNegative) {
      set_first_column(q, 50 / scale);
      set_first_column(k, -4);
    }
    solve();
  }

  AttentionArgs args(int set) const {
    return {q.view(set), k.view(set), v.view(set), out.view(set), lse.data() + set * rows,
            c.batch,     c.heads,     c.queries,   c.keys,        scale};
  }

  const bf16* checked_head(const HeadsTensor& t) const {
    return t.view(0).row(c.batch - 1, c.heads - 1, 0);
  }

  // Infinite if any head holds poison, or a write went past the end.
  double error(const HeadsTensor& got, const OwnedMatrix& want) const {
    if (!digest(got).exact_cover) return INFINITY;
    const bf16* head = checked_head(got);
    const double* expected = want.data();
    const int64_t dim = c.dim, stride = got.view(0).row_stride;
    return relative_error(want.count(), [=] __device__(int64_t i) {
      return double2{float(head[i / dim * stride + i % dim]), expected[i]};
    });
  }

  double lse_error() const {
    const float* got = lse.data() + rows - c.queries;
    const double* want = want_lse.data();
    return relative_error(c.queries, [=] __device__(int64_t i) {
      return double2{got[i], want[i]};
    });
  }

  static void set_first_column(HeadsTensor& t, float value) {
    bf16* data = t.data();
    const int64_t dim = t.dim;
    for_each(t.count() / dim, [=] __device__(int64_t i) { data[i * dim] = value; });
  }

  void widen(OwnedMatrix& to, const HeadsTensor& from) const {
    const bf16* head = checked_head(from);
    double* wide = to.data();
    const int64_t dim = c.dim, stride = from.view(0).row_stride;
    for_each(to.count(),
             [=] __device__(int64_t i) { wide[i] = float(head[i / dim * stride + i % dim]); });
  }

  void solve() {
    const int queries = c.queries, keys = c.keys, dim = c.dim;
    OwnedMatrix q64(queries, dim), k64(keys, dim), v64(keys, dim), d_out64(queries, dim);
    OwnedMatrix weights(queries, keys), gradients(queries, keys);
    widen(q64, q), widen(k64, k), widen(v64, v), widen(d_out64, d_out);
    const Matrix p = weights.m, ds = gradients.m, log_sum = want_lse.m;
    multiply(p, q64.m, k64.m.transposed(), queries, keys, dim, scale);
    multiply(ds, d_out64.m, v64.m.transposed(), queries, keys, dim, 1);
    for_each(queries, [=] __device__(int64_t i) {
      double top = -INFINITY, sum = 0, mean = 0;
      for (int j = 0; j < keys; ++j) top = fmax(top, p(i, j));
      for (int j = 0; j < keys; ++j) sum += p(i, j) = exp(p(i, j) - top);
      for (int j = 0; j < keys; ++j) mean += (p(i, j) /= sum) * ds(i, j);
      for (int j = 0; j < keys; ++j) ds(i, j) = p(i, j) * (ds(i, j) - mean);
      log_sum(i, 0) = top + log(sum);
    });
    multiply(want_out.m, p, v64.m, queries, dim, keys, 1);
    multiply(want_dv.m, p.transposed(), d_out64.m, keys, dim, queries, 1);
    multiply(want_dq.m, ds, k64.m, queries, dim, keys, scale);
    multiply(want_dk.m, ds.transposed(), q64.m, keys, dim, queries, scale);
    CHECK(cudaDeviceSynchronize());
  }
};
