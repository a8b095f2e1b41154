#include "kernels/adamw/adamw_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

void update(AdamWFactors factors, Matrix parameter, Matrix gradient, Matrix first_moment,
            Matrix second_moment, int64_t count) {
  const bool plain = all_plain(parameter, gradient, first_moment, second_moment);
  for_each_vector(plain, count, [=](int64_t i, auto access) {
    const Vec g = access.get(gradient, 0, i) * factors.gradient;
    const Vec m = fma(factors.beta1, access.get(first_moment, 0, i), g * factors.one_minus_beta1);
    const Vec v =
        fma(factors.beta2, access.get(second_moment, 0, i), g * g * factors.one_minus_beta2);
    const Vec direction = m / fma(factors.root_correction, sqrt(v), splat(factors.eps));
    const Vec p = access.get(parameter, 0, i);
    access.put(first_moment, 0, i, m);
    access.put(second_moment, 0, i, v);
    access.put(parameter, 0, i, p - fma(factors.step_size, direction, p * factors.decay));
  });
}

}  // namespace

template <>
const AdamWKernels& simd_table_for<AdamWKernels, kIsa>() {
  static constexpr AdamWKernels kTable{update};
  return kTable;
}

}  // namespace ht
