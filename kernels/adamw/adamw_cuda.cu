// AdamW with clipping, the average and the copy, over some hundreds of tensors a launch.
#include "kernels/adamw/adamw.hpp"
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/many.cuh"
#include "kernels/cuda/work.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256, kWidth = 4, kBlockElements = 8 * kThreads * kWidth;

struct Array {
  std::byte* data;
  RunAccess<kWidth> access;

  Array() = default;
  Array(const View& view) : data(view.data), access(view) {}

  HT_DEVICE auto fetch(int64_t i, int count) const {
    return access.fetch(data + i * access.step, count);
  }
  HT_DEVICE void put(int64_t i, int count, const float (&values)[kWidth]) const {
    access.put(data + i * access.step, count, values);
  }
};

struct Entry {
  Array parameter, gradient, first_moment, second_moment, average, copy;
  int64_t elements;
};

struct Args {
  AdamWSettings settings;
  const int64_t* step;
  const float *rate, *gradient_scale, *gradient_norm, *average_decay;
  Fault* fault;
  Many<Entry> tensors;
};

// False if nothing is to change.
HT_DEVICE bool work_out(const Args& a, AdamWFactors& factors) {
  const auto read = [](const float* scalar) { return scalar != nullptr ? *scalar : 1; };
  const AdamWStep step{*a.step, read(a.rate), read(a.gradient_scale), read(a.gradient_norm),
                       read(a.average_decay)};
  if (!isfinite(step.gradient_norm)) return false;
  if (step.number < 1 && blockIdx.x == 0 && a.fault->kind == Fault::kNone)
    *a.fault = {Fault::kAdamWStep, step.number};
  factors = AdamWFactors::of(a.settings, step);
  return step.number >= 1;
}

__global__ void __launch_bounds__(kThreads) adamw(const __grid_constant__ Args a) {
  __shared__ AdamWFactors shared_factors;
  if (!__syncthreads_or(threadIdx.x == 0 && work_out(a, shared_factors))) return;
  const AdamWFactors f = shared_factors;
  int64_t block;
  const Entry& e = a.tensors.find(block);
  const int64_t end = min(e.elements, (block + 1) * kBlockElements);
#pragma unroll 1
  for (int64_t i = block * kBlockElements + threadIdx.x * kWidth; i < end; i += kThreads * kWidth) {
    const int count = end - i;
    const auto p_bits = e.parameter.fetch(i, count), g_bits = e.gradient.fetch(i, count);
    const auto old_m = e.first_moment.fetch(i, count), old_v = e.second_moment.fetch(i, count);
    const auto old_average = e.average.data != nullptr ? e.average.fetch(i, count) : old_m;
    float p[kWidth], g[kWidth], m[kWidth], v[kWidth], average[kWidth];
    e.parameter.access.widen(p_bits, p);
    e.gradient.access.widen(g_bits, g);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      g[j] *= f.gradient;
      m[j] = fmaf(f.beta1, old_m[j], g[j] * f.one_minus_beta1);
      v[j] = fmaf(f.beta2, old_v[j], g[j] * g[j] * f.one_minus_beta2);
      const float direction = m[j] / fmaf(f.root_correction, sqrtf(v[j]), f.eps);
      p[j] -= fmaf(f.step_size, direction, p[j] * f.decay);
      average[j] = fmaf(f.average_share, p[j] - old_average[j], old_average[j]);
    }
    e.parameter.put(i, count, p);
    e.first_moment.put(i, count, m);
    e.second_moment.put(i, count, v);
    if (e.average.data != nullptr) e.average.put(i, count, average);
    if (e.copy.data != nullptr) e.copy.put(i, count, p);
  }
}

void run(Launcher& on, const AdamW& op) {
  const auto scalar = [](const View& view) { return reinterpret_cast<const float*>(view.data); };
  Args args{op.settings,
            reinterpret_cast<const int64_t*>(op.step.data),
            scalar(op.rate),
            scalar(op.gradient_scale),
            scalar(op.gradient_norm),
            scalar(op.average_decay),
            on.gpu().fault};
  int64_t bytes = 0;
  for (const AdamW::Tensors& t : op.tensors)
    bytes += 2 * bytes_held({t.parameter, t.first_moment, t.second_moment, t.average}) +
             bytes_held({t.gradient, t.copy});
  const Work work(on, "optimizer", bytes);
  for (const AdamW::Tensors& t : op.tensors) {
    const int64_t elements = t.parameter.shape[0];
    if (elements > 0)
      args.tensors.add(
          {t.parameter, t.gradient, t.first_moment, t.second_moment, t.average, t.copy, elements},
          divide_up(elements, kBlockElements));
    if (!args.tensors.is_full() && &t != &op.tensors.back()) continue;
    on.launch(adamw, args.tensors.blocks, kThreads, args);
    args.tensors.count = args.tensors.blocks = 0;
  }
}

HT_RUN_ON_GPU(AdamW);

}  // namespace
}  // namespace ht::cuda
