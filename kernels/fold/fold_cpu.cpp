#include "kernels/fold/fold_simd.hpp"

namespace ht {

void run_on_cpu(const Fold& op, Cpu cpu) {
  // Less than this is in one core's cache, having just arrived.
  constexpr int64_t kTaskBytes = 512 << 10;
  const Blocks tasks{op.elements, kTaskBytes / size_of(op.dtype)};
  const auto& kernels = simd_table<FoldKernels>(cpu);
  cpu.parallel_for(tasks.count(), [&](int64_t task, int) {
    if (is_float(op.dtype)) return kernels.fold_floats(op, tasks[task]);
    with_plain_number(op.dtype, [&]<class Number>(Number) {
      for (int64_t i = tasks[task].first; i < tasks[task].end(); ++i) fold_element<Number>(op, i);
    });
  });
}

}  // namespace ht
