#include "kernels/sm90/tensor_map.hpp"

namespace ht::cuda::sm90 {

TensorMap tensor_map(const Launcher& on, const View& view, std::initializer_list<Axis> axes) {
  TensorMap map{};
  if (on.rehearses() || !view) return map;
  constexpr int kMostAxes = 5;
  cuuint64_t sizes[kMostAxes], pitches[kMostAxes];
  cuuint32_t box[kMostAxes], steps[kMostAxes], rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = view.shape[axis.dim];
    // A dimension of size 1 may have any stride, but TMA checks it all the same.
    pitches[rank] = sizes[rank] == 1 ? kVectorBytes : view.strides[axis.dim] * size_of(view.dtype);
    box[rank] = axis.box * axis.step;
    steps[rank++] = axis.step;
  }
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      find_driver_function("cuTensorMapEncodeTiled"));
  const CUresult result =
      encode(&map,
             view.dtype == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                       : CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
             rank, view.data, sizes, pitches + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(HT_SYSTEM, "the driver could not describe ", view.name, ", which is ", view.dims(),
         ", to TMA (error ", static_cast<int>(result), ")");
  return map;
}

const char* objection_to(const Gpu& gpu, DType dtype) {
  if (gpu.capability != kHopper) return "this GPU is not Hopper";
  return dtype == DType::f32 ? "it takes only bf16 and fp16" : nullptr;
}

}  // namespace ht::cuda::sm90
