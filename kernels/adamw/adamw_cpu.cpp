#include <cmath>

#include "kernels/adamw/adamw.hpp"
#include "kernels/adamw/adamw_simd.hpp"
#include "runtime/fault.hpp"

namespace ht {
namespace {

constexpr int64_t kChunk = 32768;

AdamWFactors factors_of(const AdamW& op) {
  const int64_t step = op.step.element<int64_t>();
  if (step < 1) Fault{Fault::kAdamWStep, step}.report();
  const auto read = [](const View& scalar) { return scalar ? scalar.element<float>() : 1; };
  return AdamWFactors::of(op.settings, {step, read(op.rate), read(op.gradient_scale),
                                        read(op.gradient_norm), read(op.average_decay)});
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
      const auto part = [&](const View& view) { return Matrix::of(view, chunk.first); };
      simd_table<AdamWKernels>(cpu).update(
          factors,
          {part(tensors.parameter), part(tensors.gradient), part(tensors.first_moment),
           part(tensors.second_moment), part(tensors.average), part(tensors.copy), chunk.count});
    });
  });
}

}  // namespace ht
