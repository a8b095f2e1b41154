// How a GPU op takes its scratch memory and queues its kernels.
//
// An op is one function over a Launcher, and is called twice: as a rehearsal that only measures
// the workspace and refuses what does not fit, and then for real.
#pragma once

#include <typeinfo>

#include "runtime/calls_cuda.hpp"
#include "runtime/plan.hpp"
#include "runtime/view.hpp"

namespace ht::cuda {

constexpr int kSharedLimit = 99 * 1024;  // a block's, on sm_86 and sm_89
constexpr int kVectorBytes = 16;
// Fast kernels take channels in whole vectors of half precision, whatever the dtype.
constexpr int kChannelMultiple = 8;

class Launcher {
 public:
  static Plan plan(const Gpu& gpu, std::function<void(Launcher&)> op);

  const Gpu& gpu() const { return gpu_; }
  bool rehearses() const { return rehearses_; }

  template <class Element>
  Element* reserve(int64_t count) {
    return reinterpret_cast<Element*>(reserve_bytes(count * sizeof(Element)));
  }
  View scratch(DType dtype, Shape shape);
  // What `body` reserves is handed out again afterwards.
  template <class Body>
  void in_scope(const Body& body) {
    const size_t before = used_;
    body();
    used_ = before;
  }
  void clear(const View& dense) const;
  void note(Choice choice);

  // All grids have one axis, since the others stop at 65535.
  template <class Args>
  void launch(void (*kernel)(Args), int64_t blocks, int threads, const Args& args,
              int shared_bytes = 0) const {
    launch_any(reinterpret_cast<const void*>(kernel), blocks, threads, &args, shared_bytes);
  }

 private:
  Launcher(const Gpu& gpu, std::byte* workspace, bool rehearses)
      : gpu_(gpu), workspace_(workspace), rehearses_(rehearses) {}

  std::byte* reserve_bytes(size_t bytes);
  void launch_any(const void* kernel, int64_t blocks, int threads, const void* args,
                  int shared_bytes) const;

  const Gpu& gpu_;
  std::byte* workspace_;
  bool rehearses_;
  size_t used_ = 0, most_used_ = 0;
  std::vector<Choice> choices_;
};

// Whether each run of `bytes` along the last dimension can be moved by one instruction.
inline bool has_aligned_rows(const View& view, int64_t bytes = kVectorBytes) {
  const int last = view.rank - 1;
  bool aligned = view.strides[last] == 1 && reinterpret_cast<uintptr_t>(view.data) % bytes == 0;
  for (int dim = 0; dim < last; ++dim)
    aligned &= view.shape[dim] == 1 || view.strides[dim] * size_of(view.dtype) % bytes == 0;
  return aligned;
}

// A size that kernels count in 32 bits. Offsets always have 64.
int narrow(int64_t size, const char* what);

template <class Op, void (*kRun)(Launcher&, const Op&)>
Plan plan_launches(Op op, const Gpu& gpu) {
  return Launcher::plan(gpu, [op = std::move(op)](Launcher& on) { kRun(on, op); });
}

// Makes run(Launcher&, const Op&) the GPU's way to do an Op.
#define HT_RUN_ON_GPU(Op)                        \
  static const bool kOffers##Op = offer_planner( \
      typeid(Op).name(), reinterpret_cast<GpuBackend::AnyFunction>(&plan_launches<Op, run>))

}  // namespace ht::cuda
