#include "kernels/cuda/launcher.hpp"

namespace ht::cuda {
namespace {

constexpr size_t kScratchAlignment = 256;  // cuBLASLt's, and a multiple of a cache line
constexpr int kSharedWithoutAsking = 48 * 1024;

}  // namespace

Plan Launcher::plan(const Gpu& gpu, std::function<void(Launcher&)> op) {
  Launcher rehearsal(gpu, nowhere(), true);
  op(rehearsal);
  const size_t bytes =
      rehearsal.most_used_ == 0 ? 0 : rehearsal.most_used_ + kScratchAlignment - kAlignment;
  Plan plan{bytes, [gpu, op = std::move(op)](std::byte* workspace) {
              const OnGpu current(gpu.index);
              const size_t skipped = -reinterpret_cast<uintptr_t>(workspace) % kScratchAlignment;
              Launcher launcher(gpu, workspace + skipped, false);
              op(launcher);
            }};
  plan.note(rehearsal.choices_);
  return plan;
}

void Launcher::note(Choice choice) {
  if (rehearses_ && gpu_.tuning->is_watched()) choices_.push_back(std::move(choice));
}

std::byte* Launcher::reserve_bytes(size_t bytes) {
  std::byte* start = workspace_ + used_;
  used_ += round_up(static_cast<int64_t>(bytes), kScratchAlignment);
  most_used_ = std::max(most_used_, used_);
  return start;
}

View Launcher::scratch(DType dtype, Shape shape) {
  View view = View::dense(nullptr, dtype, shape);
  view.data = reserve_bytes(view.elements() * size_of(dtype));
  return view;
}

void Launcher::clear(const View& dense) const {
  if (rehearses_ || dense.elements() == 0) return;
  check(cudaMemsetAsync(dense.data, 0, dense.elements() * size_of(dense.dtype), stream_of(gpu_)),
        "clear memory");
}

void Launcher::launch_any(const void* kernel, int64_t blocks, int threads, const void* args,
                          int shared_bytes) const {
  if (blocks > INT32_MAX)
    fail(HT_UNSUPPORTED, "the call needs ", blocks, " blocks, but a GPU launches at most ",
         INT32_MAX, "; split the batch");
  if (rehearses_ || blocks == 0) return;
  if (shared_bytes > kSharedWithoutAsking)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               std::max(shared_bytes, kSharedLimit)),
          "give a kernel its shared memory");
  void* parameters[] = {const_cast<void*>(args)};
  check(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), parameters, shared_bytes,
                         stream_of(gpu_)),
        "launch a kernel");
}

int narrow(int64_t size, const char* what) {
  constexpr int64_t kMost = int64_t{1} << 30;
  if (size > kMost)
    fail(HT_UNSUPPORTED, what, " is ", size, ", but the limit on a GPU is 2^30; split the call");
  return static_cast<int>(size);
}

}  // namespace ht::cuda
