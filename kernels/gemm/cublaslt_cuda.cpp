// cuBLASLt is column-major, so it is given each matrix as it lies, and computes c' = b' a'.
#include "kernels/gemm/cublaslt_cuda.hpp"

#include <cublasLt.h>

#include <map>
#include <mutex>

#include "kernels/cuda/staging.hpp"
#include "kernels/cuda/work.hpp"

namespace ht::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // what NVIDIA asks for on Hopper

#define LT(name) HT_LIBRARY_FUNCTION(cublaslt_library, cublasLt##name)

void require(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(HT_SYSTEM, "cuBLASLt could not ", action, " (status ", static_cast<int>(status),
         "); for halotile's own GEMM, leave prefer_vendor at 0, or train with vendor_gemm=false");
}

// One for each GPU, kept for the life of the process.
cublasLtHandle_t handle_of(int gpu) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  if (handles[gpu] == nullptr) require(LT(Create)(&handles[gpu]), "start");
  return handles[gpu];
}

using Problem = std::vector<int64_t>;

// Some versions cannot choose while a graph is being recorded, so a warm-up's choices are kept.
template <class Choose>
cublasLtMatmulAlgo_t remembered(const Problem& problem, const Choose& choose) {
  constexpr size_t kMostKept = 1 << 14;
  static std::mutex mutex;
  static std::map<Problem, cublasLtMatmulAlgo_t> chosen;
  const std::lock_guard lock(mutex);
  if (chosen.size() > kMostKept) chosen.clear();
  if (!chosen.contains(problem)) chosen.emplace(problem, choose());
  return chosen.at(problem);
}

cudaDataType type_of(const View& view) {
  return view.dtype == DType::f32   ? CUDA_R_32F
         : view.dtype == DType::f16 ? CUDA_R_16F
                                    : CUDA_R_16BF;
}

bool is_row_major(const View& view) {
  return view.strides[1] == 1 && view.strides[0] >= view.shape[1];
}

// A matrix that cuBLASLt can take where it lies.
struct Operand {
  View stored;  // row-major
  cublasOperation_t operation = CUBLAS_OP_N;

  Operand(Launcher& on, const View& view) : stored(view) {
    if (is_row_major(view)) return;
    if (is_row_major(view.transposed(0, 1))) {
      stored = view.transposed(0, 1);
      operation = CUBLAS_OP_T;
      return;
    }
    stored = on.scratch(view.dtype, view.dims());
    copy(on, view, stored);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, cublasStatus_t (*)(Object*)>;

Owned<cublasLtMatrixLayoutOpaque_t> layout_of(const View& view) {
  cublasLtMatrixLayout_t layout = nullptr;
  require(
      LT(MatrixLayoutCreate)(&layout, type_of(view), view.shape[1], view.shape[0], view.strides[0]),
      "describe a matrix");
  return {layout, LT(MatrixLayoutDestroy)};
}

uint32_t alignment_of(const View& view) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(view.data) | view.strides[0] * size_of(view.dtype) | 256;
  return bits & -bits;
}

Owned<cublasLtMatmulDescOpaque_t> describe(const Operand& a, const Operand& b, const View& bias,
                                           bool tf32) {
  cublasLtMatmulDesc_t desc = nullptr;
  require(LT(MatmulDescCreate)(&desc, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                               CUDA_R_32F),
          "describe the product");
  Owned<cublasLtMatmulDescOpaque_t> owned(desc, LT(MatmulDescDestroy));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    require(LT(MatmulDescSetAttribute)(desc, name, &value, sizeof value), "describe the product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, b.operation);
  set(CUBLASLT_MATMUL_DESC_TRANSB, a.operation);
  if (bias) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);  // the heuristic reads its alignment
  }
  return owned;
}

// The matrices are cuBLASLt's A, B, C and D.
Owned<cublasLtMatmulPreferenceOpaque_t> preferences_for(const std::array<View, 4>& matrices) {
  cublasLtMatmulPreference_t preference = nullptr;
  require(LT(MatmulPreferenceCreate)(&preference), "take our preferences");
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(preference, LT(MatmulPreferenceDestroy));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    require(LT(MatmulPreferenceSetAttribute)(preference, name, &value, sizeof value),
            "take our preferences");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // By default, a split sum may be rounded to half precision.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Without these, the heuristic picks a kernel that then refuses the addresses.
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(matrices[0]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(matrices[1]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(matrices[2]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(matrices[3]));
  return owned;
}

}  // namespace

void multiply_with_cublaslt(Launcher& on, const Gemm& op) {
  const Operand a(on, op.a), b(on, op.b);
  const View d = is_row_major(op.c) ? op.c : on.scratch(op.c.dtype, op.c.dims());
  View addend = op.residual ? op.residual : d, bias = op.bias;
  if (op.residual && (!is_row_major(addend) || addend.strides != d.strides))
    copy(on, op.residual, addend = d);
  if (bias && (bias.dtype != d.dtype || !bias.is_dense()))
    copy(on, op.bias, bias = on.scratch(d.dtype, bias.dims()));
  std::byte* workspace = on.reserve<std::byte>(kWorkspaceBytes);

  if (!on.rehearses()) {
    const cublasLtHandle_t handle = handle_of(on.gpu().index);
    const auto desc = describe(a, b, bias, on.gpu().tf32 && op.a.dtype == DType::f32);
    const auto first = layout_of(b.stored), second = layout_of(a.stored), result = layout_of(d);
    Problem problem{on.gpu().index, on.gpu().tf32, a.operation, b.operation,
                    bias ? alignment_of(bias) : 0};
    for (const View& view : {b.stored, a.stored, addend, d})
      problem.insert(problem.end(), {type_of(view), view.shape[0], view.shape[1], view.strides[0],
                                     alignment_of(view)});
    const cublasLtMatmulAlgo_t algorithm = remembered(problem, [&] {
      cublasLtMatmulHeuristicResult_t choice{};
      int found = 0;
      require(LT(MatmulAlgoGetHeuristic)(
                  handle, desc.get(), first.get(), second.get(), result.get(), result.get(),
                  preferences_for({b.stored, a.stored, addend, d}).get(), 1, &choice, &found),
              "choose a kernel");
      if (found == 0) require(CUBLAS_STATUS_NOT_SUPPORTED, "choose a kernel");
      return choice.algo;
    });
    const int64_t depth = op.a.shape[1];
    const Work work(on, "cublaslt", bytes_held({op.a, op.b, op.c, op.residual}),
                    static_cast<double>(d.elements()) * static_cast<double>(depth),
                    {{"rows", d.shape[0]}, {"columns", d.shape[1]}, {"depth", depth}});
    const float alpha = 1, beta = op.residual ? 1 : 0;
    require(LT(Matmul)(handle, desc.get(), &alpha, b.stored.data, first.get(), a.stored.data,
                       second.get(), &beta, addend.data, result.get(), d.data, result.get(),
                       &algorithm, workspace, kWorkspaceBytes, stream_of(on.gpu())),
            "queue the product");
  }
  if (!is_row_major(op.c)) copy(on, d, op.c);
}

}  // namespace ht::cuda
