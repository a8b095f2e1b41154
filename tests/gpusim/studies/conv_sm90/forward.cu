// Checks the kernels of forward.cuh.
#include "forward.cuh"

using Launch = void (*)(const Shape&, const Tensors&, cudaStream_t);

bool failed = false;

struct Problem {
  Kind kind;
  Shape s;
  Buffer<bf16> x, w, folded, y, bias, sample_bias, residual;

  Problem(Kind kind, Shape shape, int seed = 0)
      : kind(kind),
        s(shape),
        x(int64_t(s.batch) * s.frames * s.height * s.width * s.in_channels),
        w(9ll * s.depth * s.in_channels * s.out_channels),
        folded(kind == Kind::upsample ? w.size / 9 * 16 : 0),
        y(int64_t(s.batch) * s.out_frames() * s.out_height(kind) * s.out_width(kind) *
          s.out_channels),
        bias(s.out_channels),
        sample_bias(s.batch * s.out_channels),
        residual(y.size) {
    seed *= 8;
    for (Buffer<bf16>* buffer : {&x, &bias, &sample_bias, &residual}) buffer->randomize(++seed);
    w.randomize(++seed, 1 / std::sqrt(9.f * s.depth * s.in_channels));
    if (folded.size) fold_weights(s, w.data, folded.data, nullptr);
  }
  Tensors tensors(bool fused) const {
    Tensors t{x.data, folded.size ? folded.data : w.data, y.data};
    if (fused) t.bias = bias.data, t.sample_bias = sample_bias.data, t.residual = residual.data;
    return t;
  }
};

// Poisons y, runs, and returns the error against the definition in fp64.
double run_and_compare(Launch launch, const Problem& problem, bool fused, int samples) {
  const Shape s = problem.s;
  const Kind kind = problem.kind;
  const Tensors t = problem.tensors(fused);
  const bf16* weights = problem.w.data;
  CHECK(cudaMemset(t.y, 0xff, problem.y.size * sizeof(bf16)));
  launch(s, t, nullptr);
  const int terms = 9 * s.depth * s.in_channels;
  const double error = relative_error(problem.y, samples, terms, [=] __device__(int i, int j) {
    const int k = i % s.out_channels, pixel = i / s.out_channels, line = pixel / s.out_width(kind);
    const int picture = line / s.out_height(kind), n = picture / s.out_frames();
    const int c = j % s.in_channels, tap = j / s.in_channels;
    const int stride = kind == Kind::stride2 ? 2 : 1, halve = kind == Kind::upsample;
    const int f = picture % s.out_frames() + tap / 9 - s.front;
    const int h = (line % s.out_height(kind) * stride + tap / 3 % 3 - s.top) >> halve;
    const int w = (pixel % s.out_width(kind) * stride + tap % 3 - s.left) >> halve;
    const int weight =
        kind == Kind::data_gradient ? (c * 9 + 8 - tap) * s.out_channels + k : k * terms + j;
    double term = 0;
    if (f >= 0 && h >= 0 && h < s.height && w >= 0 && w < s.width)
      term =
          double(float(weights[weight])) *
          float(t.x[(((int64_t(n) * s.frames + f) * s.height + h) * s.width + w) * s.in_channels +
                    c]);
    if (j == 0 && fused)
      term += double(float(t.bias[k])) + float(t.sample_bias[n * s.out_channels + k]) +
              float(t.residual[i]);
    return term;
  });
  failed |= !(error < (kind == Kind::upsample ? 3.5e-3 : 2.5e-3));
  return error;
}

void print_shape(const char* name, const Shape& s) {
  std::printf("%-10s %2dx%dx%4dx%4d %4d->%4d", name, s.batch, s.out_frames(), s.height, s.width,
              s.in_channels, s.out_channels);
}

void check(const char* name, Launch launch, Kind kind, const Shape& s) {
  const Problem problem(kind, s);
  print_shape(name, s);
  for (bool fused : {false, true})
    std::printf("  error %.2e", run_and_compare(launch, problem, fused, 256));
  std::puts("");
}

// Runs a batch with `first`; then the batch, and bands of rows of its last image, with `second`.
void check_position_independence(const char* name, Launch first, Launch second) {
  const Shape whole{3, 13, 20, 8, 8};
  const Problem problem(Kind::plain, whole);
  const Buffer<bf16> other(problem.y.size);
  auto equal = [&](const Shape& s, Tensors t, int64_t offset) {
    CHECK(cudaMemset(other.data, 0xff, other.size * sizeof(bf16)));
    t.y = other.data;
    second(s, t, nullptr);
    const int64_t count = s.batch * s.out_height(Kind::plain) * s.width * s.out_channels;
    return same_bits(problem.y.data + offset, other.data, count);
  };
  first(whole, problem.tensors(true), nullptr);
  bool same = equal(whole, problem.tensors(true), 0);
  for (auto [begin, end] : {std::pair{0, 3}, {3, 4}, {4, 13}}) {
    Shape band = whole;
    band.batch = 1, band.top = begin == 0, band.bottom = end == whole.height;
    band.height = end - begin + 2 - band.top - band.bottom;
    const int64_t row = 2 * whole.height + begin, offset = row * whole.width * whole.out_channels;
    Tensors t = problem.tensors(true);
    t.x += (row - 1 + band.top) * whole.width * whole.in_channels;
    t.sample_bias += 2 * whole.out_channels, t.residual += offset;
    same &= equal(band, t, offset);
  }
  std::printf("%-10s batch and bands give %s bits\n", name, same ? "the same" : "DIFFERENT");
  failed |= !same;
}

// The per-row moments of 32 groups against fp64 moments of the stored y.
template <int kSpan>
void statistics_of(const Shape& s) {
  constexpr int kGroups = 32;
  const Problem problem(Kind::plain, s);
  const int rows = s.batch * s.height, width = s.width, channels = s.out_channels;
  const int size = channels / kGroups;
  const Buffer<float2> partials(int64_t(rows) * ceil_div(width, kSegment) * channels / kSpan);
  const Buffer<float> moments(2 * rows * kGroups);
  Tensors t = problem.tensors(true);
  t.partials = partials.data;
  launch<Config{.statistics = kSpan}>(s, t, nullptr);
  merge_partials(partials.data, reinterpret_cast<float2*>(moments.data), rows, width, channels,
                 kGroups, kSpan, nullptr);
  const double error = relative_error(moments, 256, 1, [=] __device__(int i, int) {
    const bf16* y = t.y + int64_t(i / 2 / kGroups) * width * channels + i / 2 % kGroups * size;
    double total = 0, squares = 0;
    for (int j = 0; j < width * size; ++j) {
      const double value = float(y[j / size * channels + j % size]);
      total += value, squares += value * value;
    }
    const double mean = total / (width * size);
    return i % 2 ? squares / (width * size) - mean * mean : mean;
  });
  // The first image again, as a band that lacks its first three rows.
  Shape band = s;
  band.batch = 1, band.top = 0, band.height -= 2;
  const int64_t row_partials = partials.size / rows, row_size = int64_t(width) * channels;
  const Buffer<float2> band_partials((s.height - 3) * row_partials);
  launch<Config{.statistics = kSpan}>(
      band,
      {t.x + 2 * width * s.in_channels, t.w, t.y + 3 * row_size, t.bias, t.sample_bias,
       t.residual + 3 * row_size, band_partials.data},
      nullptr);
  const bool same =
      same_bits(partials.data + 3 * row_partials, band_partials.data, band_partials.size);
  failed |= !(error < 1e-5 && same);
  print_shape("statistics", s);
  std::printf("  error %.2e  band %s", error, same ? "equal" : "DIFFERS");
  std::puts("");
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  const auto add = [&](auto check) { cases.add([&] { return check(), !failed; }); };
  // On 2 multiprocessors, each block takes both of its warpgroups' turns more than once.
  const auto add_tile = [&](const char* name, Launch tile, Kind kind, Shape ragged) {
    add([&] { check(name, tile, kind, {1, 1, 1, 8, 8}); });
    add([&] { check(name, tile, kind, ragged); });
  };
  constexpr Launch wide = launch<Config{}>, medium = launch<Config{.columns = 16, .images = 2}>;
  constexpr Launch swapped = launch<Config{.columns = 16, .chunk = 32, .channels = 96}>;
  add_tile("8x32", wide, Kind::plain, {1, 70, 19, 72, 8, 1, 0, 0, 1});
  add_tile("2x8x16", medium, Kind::plain, {1, 19, 37, 72, 8, 0, 1, 2, 0});
  add_tile("3x8x8", launch<Config{.columns = 8, .images = 3}>, Kind::plain, {2, 19, 21, 72, 8});
  add_tile("dgrad", launch<Config{Kind::data_gradient}>, Kind::data_gradient,
           gradient_shape({1, 70, 9, 8, 72, 1, 0, 0, 1}));
  add_tile("upsample", launch<Config{Kind::upsample}>, Kind::upsample, {1, 17, 9, 72, 8});
  add_tile("stride2", launch<Config{Kind::stride2}>, Kind::stride2, {1, 140, 9, 72, 8, 0, 1, 0, 1});
  add_tile("causal", swapped, Kind::plain, {1, 19, 13, 40, 40, 1, 0, 0, 1, 3, 3, 2});
  add([] { statistics_of<4>({1, 35, 19, 72, 128}); });
  add([] { statistics_of<2>({1, 70, 19, 72, 64}); });
  add([] { check_position_independence("2x8x16", wide, medium); });
  return cases.exit_status();
}
