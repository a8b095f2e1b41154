// The little of the driver that programs ask for: its version, contexts, and the tensor map
// encoders.
#include <cuda.h>

#include <algorithm>

#include "tests/gpusim/isa/tensor_map.hpp"
#include "tests/gpusim/runtime/api.hpp"

using namespace gpusim;

namespace {

constexpr uint64_t kLargestBoxBytes = 228 << 10;

// What both encoders take.
struct Tensor {
  CUtensorMapDataType type;
  cuuint32_t rank;
  void* address;
  const cuuint64_t *sizes, *pitches;
  const cuuint32_t* steps;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapFloatOOBfill fill;
};

TensorMap describe(const Tensor& t, uint32_t row_elements) {
  // In the order of CUtensorMapDataType.
  constexpr Type kElements[] = {
      {'u', 8},  {'u', 16},        {'u', 32},       {'s', 32}, {'u', 64},
      {'s', 64}, {'f', 16, kF16},  {'f', 32},       {'f', 64}, {'f', 16, kBf16},
      {'f', 32}, {'f', 32, kTf32}, {'f', 32, kTf32}};
  require(t.rank >= 1 && t.rank <= 5 && t.type < std::size(kElements) &&
          t.swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
  require(t.interleave == CU_TENSOR_MAP_INTERLEAVE_NONE || t.rank >= 3);
  if (t.interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) stop("unsupported: an interleaved tensor map");
  TensorMap map{.address = reinterpret_cast<uint64_t>(t.address),
                .magic = TensorMap::kMagic,
                .rank = static_cast<uint8_t>(t.rank),
                .swizzle_bytes = static_cast<uint8_t>(t.swizzle == 0 ? 0 : 16 << t.swizzle),
                .fills_nan = t.fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                .element = kElements[t.type]};
  require(map.address % 16 == 0 && (!map.fills_nan || map.element.is_float()));
  for (uint32_t d = 0; d < t.rank; ++d) {
    require(t.sizes[d] - 1 < 1ULL << 32 && t.steps[d] - 1 < 8);
    map.last[d] = t.sizes[d] - 1;
    map.steps[d] = t.steps[d];
    if (d == 0) continue;
    require(t.pitches[d - 1] % 16 == 0 && t.pitches[d - 1] < 1ULL << 40);
    map.pitches[d - 1] = t.pitches[d - 1];
  }
  const uint32_t row_bytes = row_elements * map.element.bytes();
  require(row_elements - 1 < 256 && row_bytes % 16 == 0);
  require(map.swizzle_bytes == 0 || row_bytes <= map.swizzle_bytes);
  map.box[0] = row_elements;
  return map;
}

template <class Describe>
CUresult encode(CUtensorMap* out, const Describe& describe_map) {
  if (settings().arch.number < 90) return CUDA_ERROR_NOT_SUPPORTED;
  try {
    const TensorMap map = describe_map();
    std::memset(static_cast<void*>(out), 0, sizeof *out);
    store(out, map);
    return CUDA_SUCCESS;
  } catch (const cudaError_t&) {
    return CUDA_ERROR_INVALID_VALUE;
  }
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* pitches,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return encode(out, [&] {
    TensorMap map =
        describe({type, rank, address, sizes, pitches, steps, interleave, swizzle, fill}, box[0]);
    uint64_t bytes = map.box[0] * map.element.bytes();
    for (uint32_t d = 1; d < rank; ++d) {
      require(box[d] - 1 < 256);
      map.box[d] = box[d];
      bytes *= (box[d] + steps[d] - 1) / steps[d];
    }
    require(bytes <= kLargestBoxBytes);
    return map;
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* sizes, const cuuint64_t* pitches,
                                 const int* lower, const int* upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return encode(out, [&] {
    require(rank >= 3);
    TensorMap map =
        describe({type, rank, address, sizes, pitches, steps, interleave, swizzle, fill}, channels);
    require(pixels - 1 < 1024 && pixels * channels * map.element.bytes() <= kLargestBoxBytes);
    map.im2col = true;
    map.box[1] = pixels;
    const int reach = 1 << (16 / (rank - 2) - 1);  // the corners share 16 bits
    for (uint32_t d = 0; d < rank - 2; ++d) {
      require(std::min(lower[d], upper[d]) >= -reach && std::max(lower[d], upper[d]) < reach);
      require(lower[d] <= int64_t{map.last[d + 1]} + upper[d]);
      map.lower[d] = static_cast<int16_t>(lower[d]);
      map.upper[d] = static_cast<int16_t>(upper[d]);
    }
    return map;
  });
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// A context's handle is the address of its GPU's entry.
static char context_handles[kMaxGpus];

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_chosen_device() ? reinterpret_cast<CUcontext>(&context_handles[current_device()])
                                 : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  call([&] {
    context == nullptr
        ? forget_device()
        : choose_device(static_cast<int>(reinterpret_cast<char*>(context) - context_handles));
  });
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  const auto ask = [&] {
    require_device(device);
    *active = has_context(device) ? 1 : 0;
  };
  return call(ask) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const std::map<std::string_view, void*> functions{
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)},
      {"cuTensorMapEncodeIm2col", reinterpret_cast<void*>(cuTensorMapEncodeIm2col)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuDriverGetVersion", reinterpret_cast<void*>(cuDriverGetVersion)}};
  if (!functions.contains(name)) stop(text("unsupported: the simulator lacks the driver's ", name));
  *function = functions.at(name);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

extern "C"
    [[gnu::alias("cudaGetDriverEntryPointByVersion")]] decltype(cudaGetDriverEntryPointByVersion)
        cudaGetDriverEntryPointByVersion_ptsz;
