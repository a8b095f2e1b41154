#include <cmath>

#include "kernels/adamw/adamw.hpp"
#include "kernels/adamw/adamw_simd.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int64_t kChunk = 32768;

AdamWFactors factors_of(const AdamW& op) {
  const int64_t step = op.step.element<int64_t>();
  if (step < 1) refuse("in AdamW, step is ", step, ", but steps are counted from 1");
  const double rate = op.rate.element<float>();
  double gradient = op.gradient_scale ? op.gradient_scale.element<float>() : 1;
  if (op.max_norm > 0)
    gradient *= std::min(1.0, op.max_norm / (op.gradient_norm.element<float>() + 1e-6));
  const auto correction = [step](double beta) { return 1 - std::pow(beta, step); };
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(gradient),
          narrow(op.beta1),
          narrow(1 - op.beta1),
          narrow(op.beta2),
          narrow(1 - op.beta2),
          narrow(rate * op.weight_decay),
          narrow(rate / correction(op.beta1)),
          narrow(1 / std::sqrt(correction(op.beta2))),
          narrow(op.eps)};
}

}  // namespace

Plan plan_on_cpu(AdamW op, Cpu cpu) {
  // Tensor i has the tasks from first_task[i] up to first_task[i + 1].
  std::vector<int64_t> first_task{0};
  for (const AdamW::Tensors& tensors : op.tensors)
    first_task.push_back(first_task.back() + divide_up(tensors.parameter.shape[0], kChunk));

  return Plan([op = std::move(op), first_task = std::move(first_task), cpu](std::byte*) {
    if (op.gradient_norm && !std::isfinite(op.gradient_norm.element<float>())) return;
    const AdamWFactors factors = factors_of(op);
    cpu.parallel_for(first_task.back(), [&](int64_t task, int) {
      const auto index = std::ranges::upper_bound(first_task, task) - first_task.begin() - 1;
      const AdamW::Tensors& tensors = op.tensors[index];
      const Range chunk = Blocks{tensors.parameter.shape[0], kChunk}[task - first_task[index]];
      simd_table<AdamWKernels>(cpu).update(
          factors, Matrix::of(tensors.parameter, chunk.first),
          Matrix::of(tensors.gradient, chunk.first), Matrix::of(tensors.first_moment, chunk.first),
          Matrix::of(tensors.second_moment, chunk.first), chunk.count);
    });
  });
}

}  // namespace ht
