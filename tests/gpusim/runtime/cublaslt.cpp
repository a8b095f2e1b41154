// A double of cuBLASLt, with the habits that were recorded on an H100: the order of a sum depends
// on the row count, split sums are rounded unless that is forbidden, and an address that is less
// aligned than was declared is refused late.
#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "tests/gpusim/runtime/library.hpp"
#include "tests/gpusim/runtime/timeline.hpp"

using namespace gpusim;

struct cublasLtContext {
  int device;
};

namespace {

constexpr size_t kVersion = 130100;
constexpr uint64_t kUsualAlignment = 256;

// Of a product, or of preferences.
struct Attributes {
  std::map<int, uint64_t> values;
  bool tf32 = false;

  uint64_t get(int name, uint64_t otherwise = 0) const {
    return values.contains(name) ? values.at(name) : otherwise;
  }
};

// Column-major.
struct Layout {
  cudaDataType type;
  uint64_t rows, columns, step;

  Format format() const { return type == CUDA_R_32F ? kF32 : type == CUDA_R_16F ? kF16 : kBf16; }
  uint64_t size() const { return format().bits() / 8; }
};

// What the heuristic hands to the product.
struct Choice {
  uint64_t alignments[4];
  bool rounds_splits;
};

template <class Ours, class Theirs>
Ours& as(Theirs* handle) {
  return *reinterpret_cast<Ours*>(handle);
}

template <class Ours, class Theirs>
cublasStatus_t create(Theirs** handle, Ours object) {
  *handle = reinterpret_cast<Theirs*>(new Ours(std::move(object)));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Ours, class Theirs>
cublasStatus_t destroy(Theirs* handle) {
  delete &as<Ours>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void* handle, int name, const void* value, size_t bytes) {
  if (bytes != 4 && bytes != 8) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(as<Attributes>(handle).values[name] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
  Layout layout;
  const void* data;

  Span column(uint64_t index, int device) const {
    return device_span(static_cast<const std::byte*>(data) + index * layout.step * layout.size(),
                       layout.rows * layout.size(), device, "cuBLASLt");
  }

  // Densely, and by rows if asked.
  std::vector<float> read(int device, bool by_rows) const {
    std::vector<float> values(layout.rows * layout.columns);
    for (uint64_t j = 0; j < layout.columns; ++j) {
      const auto found = read_floats(column(j, device), layout.format(), layout.rows, "cuBLASLt");
      for (uint64_t i = 0; i < layout.rows; ++i)
        values[by_rows ? i * layout.columns + j : j * layout.rows + i] = found[i];
    }
    return values;
  }
};

float rounded(Format format, float value) { return decode(format, encode(format, value)); }

struct Product {
  Attributes desc;
  Choice choice;
  Matrix a, b, c, d;
  float alpha, beta;
  int device;

  bool transposes(int operand) const { return desc.get(operand) == CUBLAS_OP_T; }
  uint64_t depth() const {
    return transposes(CUBLASLT_MATMUL_DESC_TRANSA) ? a.layout.rows : a.layout.columns;
  }

  // The fewer the rows of a row-major result, the more pieces.
  float dot(const float* left, const float* right) const {
    const uint64_t length = depth(), piece = 32 * std::bit_width(d.layout.columns);
    float total = 0;
    for (uint64_t first = 0; first < length; first += piece) {
      float sum = 0;
      for (uint64_t k = first; k < std::min(first + piece, length); ++k) sum += left[k] * right[k];
      total += choice.rounds_splits ? rounded(d.layout.format(), sum) : sum;
    }
    return total;
  }

  void operator()() const {
    if (settings().dry) return;
    auto left = a.read(device, !transposes(CUBLASLT_MATMUL_DESC_TRANSA));
    auto right = b.read(device, transposes(CUBLASLT_MATMUL_DESC_TRANSB));
    for (auto* values : {&left, &right})
      for (float& value : *values) value = desc.tf32 ? rounded(kTf32, value) : value;
    const uint64_t rows = d.layout.rows, length = depth();
    const auto addend =
        beta != 0 ? c.read(device, false) : std::vector<float>(rows * d.layout.columns);
    const Matrix bias{{d.layout.type, rows, 1, rows},
                      std::bit_cast<void*>(desc.get(CUBLASLT_MATMUL_DESC_BIAS_POINTER))};
    const auto biases = desc.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS
                            ? bias.read(device, false)
                            : std::vector<float>(rows);
    for (uint64_t j = 0; j < d.layout.columns; ++j) {
      std::vector<float> column(rows);
      for (uint64_t i = 0; i < rows; ++i)
        column[i] = alpha * dot(&left[i * length], &right[j * length]) +
                    beta * addend[j * rows + i] + biases[i];
      write_floats(d.column(j, device), d.layout.format(), column);
    }
  }
};

// Not recorded on the H100, but reported of other versions and cards.
bool fails_for_a_capture() {
  bool capturing = false;
  call([&] {
    capturing = std::ranges::any_of(streams(),
                                    [](const auto& stream) { return stream->capture != nullptr; });
  });
  return capturing;
}

bool shapes_fit(const Attributes& desc, Layout a, Layout b, const Layout& d) {
  if (a.step < a.rows || b.step < b.rows || d.step < d.rows) return false;
  if (desc.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T) std::swap(a.rows, a.columns);
  if (desc.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T) std::swap(b.rows, b.columns);
  return a.rows == d.rows && a.columns == b.rows && b.columns == d.columns;
}

}  // namespace

size_t cublasLtGetVersion() { return kVersion; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (fails_for_a_capture()) return CUBLAS_STATUS_NOT_INITIALIZED;
  return create(handle, cublasLtContext{current_device()});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t step) {
  return create(layout, Layout{type, rows, columns, static_cast<uint64_t>(step)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* desc, cublasComputeType_t compute,
                                        cudaDataType_t) {
  return create(desc, Attributes{.tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t desc,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  return set(desc, name, value, bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t desc) {
  return destroy<Attributes>(desc);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Attributes{});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set(preference, name, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Attributes>(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  if (fails_for_a_capture()) return CUBLAS_STATUS_INTERNAL_ERROR;
  const auto &desc = as<Attributes>(product), &wishes = as<Attributes>(preference);
  const Layout& result = as<Layout>(d);
  if (!shapes_fit(desc, as<Layout>(a), as<Layout>(b), result) ||
      desc.get(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, result.type) != result.type)
    return CUBLAS_STATUS_INVALID_VALUE;
  Choice choice{.rounds_splits = wishes.get(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) !=
                                 CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE};
  for (int i = 0; i < 4; ++i)
    choice.alignments[i] =
        wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, kUsualAlignment);
  *results = {};
  std::memcpy(&results->algo, &choice, sizeof choice);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t desc, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Product product{
      as<Attributes>(desc),      as<const Choice>(algorithm), {as<Layout>(a_layout), a},
      {as<Layout>(b_layout), b}, {as<Layout>(c_layout), c},   {as<Layout>(d_layout), d},
      as<const float>(alpha),    as<const float>(beta),       handle->device};
  if (product.d.layout.columns == 0) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (std::bit_cast<uint64_t>(workspace) % kUsualAlignment != 0) return CUBLAS_STATUS_INVALID_VALUE;
  const void* const addresses[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i)
    if (std::bit_cast<uint64_t>(addresses[i]) %
            std::min<uint64_t>(product.choice.alignments[i], 16) !=
        0)
      return CUBLAS_STATUS_NOT_SUPPORTED;
  const cudaError_t error = call([&] {
    CUstream_st& queue = stream_for_library(stream, product.device, "cuBLASLt");
    const Span checked(workspace, workspace_bytes, "cuBLASLt's workspace");
    queue.submit(on_timeline("cuBLASLt", 0, product));
  });
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
