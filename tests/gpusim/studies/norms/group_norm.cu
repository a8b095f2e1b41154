// Checks GroupNorm against fp64, and bands against the whole image.
#include "group_norm.cuh"

// A layer with random inputs, after one forward and one backward pass.
template <class T>
struct Problem {
  Shape shape;
  int64_t row_size, size;
  GroupNorm<T> layer;
  Buffer<T> x, dy, y, dx;

  explicit Problem(Shape s, int copies = 1)
      : shape(s),
        row_size(int64_t{s.width} * s.channels),
        size(row_size * s.height * s.samples),
        layer(s),
        x(size, copies),
        dy(size, copies),
        y(size, copies),
        dx(size, copies) {
    x.fill_normal(1, 0.5f, 2), dy.fill_normal(2);
    layer.weight.fill_normal(3, 1, 0.3f), layer.bias.fill_normal(4, 0, 0.3f);
    run();
  }

  void run() {
    y.poison(), dx.poison(), layer.partials.poison(), layer.dweight.poison(), layer.dbias.poison();
    layer.forward(x.get(), y.get());
    layer.backward(x.get(), dy.get(), dx.get());
  }
};

struct Errors {
  double y, dx, dweight, dbias;
};

// Against the textbook formula in fp64, in four passes: mean, variance, gradient sums, outputs.
template <class T>
Errors errors_of(const Problem<T>& p) {
  const Shape s = p.shape;
  Buffer<double> sums(4 * s.samples * s.groups), y(p.size), dx(p.size), dweight(s.channels),
      dbias(s.channels);
  sums.zero(), dweight.zero(), dbias.zero();
  const T *x = p.x.get(), *dy = p.dy.get(), *weight = p.layer.weight.get(),
          *bias = p.layer.bias.get();
  double *all_sums = sums.get(), *want_y = y.get(), *want_dx = dx.get(),
         *want_dweight = dweight.get(), *want_dbias = dbias.get();
  for (int pass = 0; pass < 4; ++pass)
    for_each(p.size / s.width, [=] __device__(int64_t item) {
      const int64_t row = item / s.channels, c = item % s.channels,
                    group_width = s.channels / s.groups;
      double* group = all_sums + 4 * (row / s.height * s.groups + c / group_width);
      const double count = double(s.height) * s.width * group_width, w = float(weight[c]);
      const double mean = pass > 0 ? group[0] / count : 0,
                   rstd = pass > 1 ? 1 / sqrt(group[1] / count + kEpsilon) : 0;
      double moment = 0, sum_dz = 0, sum_dz_normal = 0;
      for (int64_t i = row * s.width * s.channels + c, left = s.width; left > 0;
           --left, i += s.channels) {
        const double value = float(x[i]), normal = (value - mean) * rstd,
                     z = normal * w + float(bias[c]);
        moment += pass == 0 ? value : (value - mean) * (value - mean);
        if (pass < 2) continue;
        const double gate = 1 / (1 + exp(-z)), dz = float(dy[i]) * (gate + z * gate * (1 - gate));
        sum_dz += dz, sum_dz_normal += dz * normal;
        if (pass == 3)
          want_y[i] = z * gate,
          want_dx[i] = rstd * (dz * w - (group[2] + normal * group[3]) / count);
      }
      if (pass < 2) atomicAdd(group + pass, moment);
      if (pass != 2) return;
      atomicAdd(group + 2, sum_dz * w), atomicAdd(group + 3, sum_dz_normal * w);
      atomicAdd(want_dbias + c, sum_dz), atomicAdd(want_dweight + c, sum_dz_normal);
    });
  return {relative_error(p.y, y), relative_error(p.dx, dx),
          relative_error(p.layer.dweight, dweight), relative_error(p.layer.dbias, dbias)};
}

// Runs the last sample alone, in three uneven bands taken out of order, and compares every bit.
template <class T>
void expect_bands_equal_whole(const Problem<T>& p) {
  Shape s = p.shape;
  s.samples = 1;
  const int64_t size = p.row_size * s.height;
  const T *x = p.x.tail(size), *dy = p.dy.tail(size);
  GroupNorm<T> layer(s);
  Buffer<T> y(size), dx(size);
  layer.weight.copy_from(p.layer.weight.get()), layer.bias.copy_from(p.layer.bias.get());

  const int cut = std::min(s.height / 3 + 2, s.height);
  auto each_band = [&](auto step) {
    for (Band band : {Band{cut, s.height - cut}, Band{0, 1}, Band{1, cut - 1}})
      if (band.rows > 0) step(band, band.first_row * p.row_size);
  };
  each_band([&](Band band, int64_t at) { layer.partials_forward(band, x + at, nullptr); });
  layer.merge_forward(nullptr);
  each_band(
      [&](Band band, int64_t at) { layer.apply_forward(band, x + at, y.get() + at, nullptr); });
  each_band(
      [&](Band band, int64_t at) { layer.partials_backward(band, x + at, dy + at, nullptr); });
  layer.merge_backward(nullptr);
  each_band([&](Band band, int64_t at) {
    layer.apply_backward(band, x + at, dy + at, dx.get() + at, nullptr);
  });

  expect(same_as_tail(layer.statistics, p.layer.statistics), "bands: statistics");
  expect(same_as_tail(y, p.y) && same_as_tail(dx, p.dx), "bands: y and dx");
  expect(same_as_tail(layer.merged_channels, p.layer.merged_channels),
         "bands: the sample's dweight and dbias");
}

template <class T>
void check(const Problem<T>& p, double tolerance, double parameter_tolerance = 1e-5) {
  const Errors e = errors_of(p);
  std::printf("%s %dx%dx%dx%d/%d: error y %.2e dx %.2e dweight %.1e dbias %.1e\n",
              sizeof(T) == 2 ? "bf16" : "fp32", p.shape.samples, p.shape.channels, p.shape.height,
              p.shape.width, p.shape.groups, e.y, e.dx, e.dweight, e.dbias);
  expect(e.y < tolerance && e.dx < tolerance, "y and dx match fp64");
  expect(e.dweight < parameter_tolerance && e.dbias < parameter_tolerance,
         "dweight and dbias match fp64");
  expect_bands_equal_whole(p);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  constexpr Shape kRagged[] = {
      {2, 7, 9, 48, 16},    // groups of 3 straddle vectors
      {1, 3, 9, 320, 32},   // groups of 10
      {1, 2, 67, 960, 32},  // groups of 30, a short last segment, a partial warp
      {1, 1, 1, 64, 2},     // one pixel
      {1, 2, 4099, 8, 8},   // one vector a pixel, groups of 1
      {1, 300, 2, 64, 2},   // a merge of several warps
      {1, 2, 5, 2048, 2},   // the widest group
  };
  for (Shape shape : kRagged) {
    add_case(cases, [&] { check(Problem<bf16>(shape), 2.5e-3); });
    add_case(cases, [&] { check(Problem<float>(shape), 1e-5); });
  }
  return cases.exit_status();
}
