// Cuts each sample into runs of rows, by its shape alone.
#include "kernels/layer_norm/layer_norm_simd.hpp"
#include "kernels/simd/scratch.hpp"

namespace ht {
namespace {

// Long enough to repay loading the sample's constants, and for backward's sums to stay small.
Blocks runs_of(const LayerNorm& op, int64_t least_rows) {
  constexpr int64_t kTaskElements = 16384;
  return Blocks::balanced(op.length(), std::max(kTaskElements / op.channels(), least_rows));
}

}  // namespace

Plan plan_on_cpu(const LayerNorm& op, Cpu cpu) {
  const Blocks runs = runs_of(op, 16);
  const int64_t pitch = NormRows::pitch_for(op.channels());
  WorkspaceLayout layout;
  const auto scratch = reserve_each(layout, NormRows::kScratchRows * pitch, cpu);
  return {layout.bytes(), [=](std::byte* workspace) {
            cpu.parallel_for(op.samples() * runs.count(), [&](int64_t task, int thread) {
              simd_table<LayerNormKernels>(cpu).forward(
                  op, {task / runs.count(), runs[task % runs.count()],
                       scratch.in(workspace, thread), pitch});
            });
          }};
}

Plan plan_on_cpu(const LayerNormBackward& op, Cpu cpu) {
  const Blocks runs = runs_of(op.norm, 64);
  const int64_t pitch = NormRows::pitch_for(op.norm.channels()),
                tasks = op.norm.samples() * runs.count();
  WorkspaceLayout layout;
  const auto scratch = reserve_each(layout, NormRows::kScratchRows * pitch, cpu);
  const auto sums = layout.reserve(kChannelSums * pitch, tasks);
  return {layout.bytes(), [=](std::byte* workspace) {
            const auto& kernels = simd_table<LayerNormKernels>(cpu);
            cpu.parallel_for(tasks, [&](int64_t task, int thread) {
              kernels.backward(op,
                               {task / runs.count(), runs[task % runs.count()],
                                scratch.in(workspace, thread), pitch},
                               sums.in(workspace, task));
            });
            if (!op.needs_sums()) return;
            const Blocks columns{op.norm.channels(), 16 * kMaxLanes};
            cpu.parallel_for(columns.count(), [&](int64_t index, int) {
              for (int64_t channel = columns[index].first; channel < columns[index].end();
                   channel += kMaxLanes)
                kernels.finish(op, sums.in(workspace), runs.count(), pitch, channel);
            });
          }};
}

}  // namespace ht
