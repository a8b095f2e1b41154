// One AdamW step's constants, worked out once in fp64, by the host or by a kernel.
#pragma once

#include <cmath>
#include <cstdint>

namespace ht {

struct AdamWSettings {
  double beta1, beta2, eps, weight_decay, max_norm;
};

// What is read from the device.
struct AdamWStep {
  int64_t number;
  double rate, gradient_scale, gradient_norm, average_decay;
};

struct AdamWFactors {
  float gradient;  // scale times clip
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float decay;            // rate * weight_decay
  float step_size;        // rate / (1 - beta1^step)
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  float eps;
  float average_share;  // 1 - average_decay

  static constexpr double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base)
      if (exponent % 2 != 0) result *= base;
    return result;
  }

  static constexpr AdamWFactors of(const AdamWSettings& settings, const AdamWStep& step) {
    const double clip = settings.max_norm / (step.gradient_norm + 1e-6);
    const auto narrow = [](double value) { return static_cast<float>(value); };
    return {narrow(step.gradient_scale * (settings.max_norm > 0 && clip < 1 ? clip : 1)),
            narrow(settings.beta1),
            narrow(1 - settings.beta1),
            narrow(settings.beta2),
            narrow(1 - settings.beta2),
            narrow(step.rate * settings.weight_decay),
            narrow(step.rate / (1 - power(settings.beta1, step.number))),
            narrow(1 / std::sqrt(1 - power(settings.beta2, step.number))),
            narrow(settings.eps),
            narrow(1 - step.average_decay)};
  }
};

}  // namespace ht
