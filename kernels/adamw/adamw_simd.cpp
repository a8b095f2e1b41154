#include "kernels/adamw/adamw_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

void update(AdamWFactors factors, AdamWRun run) {
  const bool plain = all_plain(run.parameter, run.gradient, run.first_moment, run.second_moment,
                               run.average, run.copy);
  for_each_vector(plain, run.count, [=](int64_t i, auto access) {
    const Vec g = access.get(run.gradient, 0, i) * factors.gradient;
    const Vec m =
        fma(factors.beta1, access.get(run.first_moment, 0, i), g * factors.one_minus_beta1);
    const Vec v =
        fma(factors.beta2, access.get(run.second_moment, 0, i), g * g * factors.one_minus_beta2);
    const Vec direction = m / fma(factors.root_correction, sqrt(v), splat(factors.eps));
    const Vec p = access.get(run.parameter, 0, i);
    access.put(run.first_moment, 0, i, m);
    access.put(run.second_moment, 0, i, v);
    const Vec updated = p - fma(factors.step_size, direction, p * factors.decay);
    access.put(run.parameter, 0, i, updated);
    if (run.copy) access.put(run.copy, 0, i, updated);
    if (!run.average) return;
    const Vec average = access.get(run.average, 0, i);
    access.put(run.average, 0, i, fma(factors.average_share, updated - average, average));
  });
}

}  // namespace

template <>
const AdamWKernels& simd_table_for<AdamWKernels, kIsa>() {
  static constexpr AdamWKernels kTable{update};
  return kTable;
}

}  // namespace ht
