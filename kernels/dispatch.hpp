// Hands a checked op to the backend of its stream. For each op's struct, *_cpu.cpp defines
// plan_on_cpu, and a *_cuda.* file says HT_RUN_ON_GPU.
#pragma once

#include <typeinfo>

#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

template <class Op>
Plan plan_on_gpu(Op op, const Gpu& gpu) {
  static const auto planner =
      reinterpret_cast<Plan (*)(Op, const Gpu&)>(gpu_backend().planner(typeid(Op).name()));
  return planner(std::move(op), gpu);
}

template <class Op>
Plan plan_on(const Stream& stream, Op op) {
  return stream.is_gpu() ? plan_on_gpu(std::move(op), stream.gpu())
                         : plan_on_cpu(std::move(op), stream.cpu());
}

// For an op that takes no workspace.
template <class Op>
void launch_on(Stream& stream, Op op) {
  stream.launch([plan = plan_on(stream, std::move(op))] { plan.run(nullptr); });
}

}  // namespace ht
