// A double of cuDNN's backend API, for convolution. Like the real one, it suggests engines that are
// not repeatable, that round their sums, and that then make no plan. With $GPUSIM_REAL_CUDNN set to
// the real library, that must accept each descriptor too, of the kinds that need no driver.
#include <cudnn.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "tests/gpusim/runtime/cudnn_convolution.hpp"
#include "tests/gpusim/runtime/library.hpp"
#include "tests/gpusim/runtime/timeline.hpp"

using namespace gpusim;

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

namespace {

constexpr size_t kVersion = 91900;
constexpr int64_t kWorkspaceBytes = 3000;

// Heuristic mode A suggests those before kSound, so a caller must go on to the fallback's two.
enum Engine { kGeneric, kUnrepeatable, kRoundsSums, kMakesNoPlan, kSound };

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(real_library(), #name))

// In a namespace of its own, where the names that it exports do not lead back here.
void* real_library() {
  static const char* const path = std::getenv("GPUSIM_REAL_CUDNN");
  static void* const library = path != nullptr ? dlmopen(LM_ID_NEWLM, path, RTLD_NOW) : nullptr;
  if (path != nullptr && library == nullptr)
    stop(text("unsupported: cannot load ", path, ": ", dlerror()));
  return library;
}

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  cudnnBackendDescriptor_t real = nullptr;
  bool is_final = false;
  std::map<int, std::vector<int64_t>> values;
  Convolution convolution{};  // from an operation on
  std::array<int64_t, 3> ids{};
  int64_t engine = 0;

  int64_t number(int name, int index = 0) const {
    if (!values.contains(name)) stop(text("cuDNN: attribute ", name, " was not set"));
    return values.at(name).at(index);
  }
  const Descriptor& part(int name) const { return *std::bit_cast<Descriptor*>(number(name)); }
  void inherit(const Descriptor& from) {
    convolution = from.convolution, ids = from.ids, engine = from.engine;
  }
};

Descriptor& ours(cudnnBackendDescriptor_t handle) { return *reinterpret_cast<Descriptor*>(handle); }

struct Operation {
  cudnnBackendDescriptorType_t type;
  int result;
  int tensors[3], convolution;
};
#define NAME(suffix) CUDNN_ATTR_OPERATION_CONVOLUTION_##suffix
constexpr Operation kOperations[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     0,
     {NAME(BWD_DATA_DX), NAME(BWD_DATA_W), NAME(BWD_DATA_DY)},
     NAME(BWD_DATA_CONV_DESC)},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     1,
     {NAME(BWD_FILTER_X), NAME(BWD_FILTER_DW), NAME(BWD_FILTER_DY)},
     NAME(BWD_FILTER_CONV_DESC)},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     2,
     {NAME(FORWARD_X), NAME(FORWARD_W), NAME(FORWARD_Y)},
     NAME(FORWARD_CONV_DESC)}};

bool read_tensor(const Descriptor& given, Convolution::Tensor& tensor) {
  const int64_t type = given.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
  tensor.format = type == CUDNN_DATA_FLOAT ? kF32 : type == CUDNN_DATA_HALF ? kF16 : kBf16;
  for (int i = 0; i < 4; ++i) tensor.sizes[i] = given.number(CUDNN_ATTR_TENSOR_DIMENSIONS, i);
  const auto [batch, channels, rows, columns] = tensor.sizes;
  return given.values.at(CUDNN_ATTR_TENSOR_STRIDES) ==
         std::vector<int64_t>{rows * columns * channels, 1, columns * channels, channels};
}

bool read_operation(Descriptor& self, const Operation& names) {
  Convolution& made = self.convolution;
  made.result = names.result;
  bool fits = true;
  for (int i = 0; i < 3; ++i) {
    fits &= read_tensor(self.part(names.tensors[i]), made.tensors[i]);
    self.ids[i] = self.part(names.tensors[i]).number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
  }
  const Descriptor& geometry = self.part(names.convolution);
  const auto& [x, w, y] = made.tensors;
  for (int i = 0; i < 2; ++i) {
    made.strides[i] = geometry.number(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, i);
    made.pads_before[i] = geometry.number(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, i);
    const int64_t padded = made.pads_before[i] + x.sizes[2 + i] +
                           geometry.number(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, i);
    fits &= y.sizes[2 + i] == (padded - w.sizes[2 + i]) / made.strides[i] + 1;
  }
  return fits && x.sizes[0] == y.sizes[0] && x.sizes[1] == w.sizes[1] && y.sizes[1] == w.sizes[0];
}

cudnnStatus_t finalize(Descriptor& self) {
  if (const auto* names = std::ranges::find(kOperations, self.type, &Operation::type);
      names != std::end(kOperations))
    return read_operation(self, *names) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  if (self.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    self.inherit(self.part(CUDNN_ATTR_OPERATIONGRAPH_OPS));
  if (self.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
    self.inherit(self.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
  if (self.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
    self.inherit(self.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
  return self.engine == kMakesNoPlan ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

void require_of_the_real_one(cudnnStatus_t status, const Descriptor& self) {
  if (status != CUDNN_STATUS_SUCCESS)
    stop(text("the real cuDNN refuses a descriptor of type ", int{self.type}, " with status ",
              int{status}));
}

}  // namespace

size_t cudnnGetVersion() { return kVersion; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  call([&] { *handle = new cudnnContext{current_device()}; });
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  auto* made = new Descriptor{type};
  *handle = reinterpret_cast<cudnnBackendDescriptor_t>(made);
  const bool needs_no_driver = type == CUDNN_BACKEND_TENSOR_DESCRIPTOR ||
                               type == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR ||
                               type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR ||
                               std::ranges::count(kOperations, type, &Operation::type) > 0;
  if (needs_no_driver && real_library() != nullptr)
    require_of_the_real_one(REAL(cudnnBackendCreateDescriptor)(type, &made->real), *made);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  if (ours(handle).real != nullptr) REAL(cudnnBackendDestroyDescriptor)(ours(handle).real);
  delete &ours(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  Descriptor& self = ours(handle);
  if (self.is_final) return CUDNN_STATUS_BAD_PARAM;
  const bool is_part = type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  const size_t size = is_part || type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE ||
                              type == CUDNN_TYPE_VOID_PTR
                          ? 8
                          : 4;
  self.values[name].assign(count, 0);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(&self.values[name][i], static_cast<const char*>(values) + i * size, size);
  if (is_part && !self.part(name).is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
  if (self.real != nullptr)
    require_of_the_real_one(
        REAL(cudnnBackendSetAttribute)(self.real, name, type, count,
                                       is_part ? &self.part(name).real : values),
        self);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor& self = ours(handle);
  if (self.real != nullptr) require_of_the_real_one(REAL(cudnnBackendFinalize)(self.real), self);
  const cudnnStatus_t status = finalize(self);
  self.is_final = status == CUDNN_STATUS_SUCCESS;
  return status;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t room, int64_t* count,
                                       void* values) {
  const Descriptor& self = ours(handle);
  if (!self.is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
  const auto fill = [&](int64_t index, int64_t engine) {
    Descriptor& made = ours(static_cast<cudnnBackendDescriptor_t*>(values)[index]);
    made.inherit(self);
    made.engine = engine, made.is_final = true;
  };
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    const bool is_fallback = self.number(CUDNN_ATTR_ENGINEHEUR_MODE) == CUDNN_HEUR_MODE_FALLBACK;
    *count = is_fallback ? 2 : kSound;
    for (int64_t i = 0; i < std::min(room, *count); ++i) fill(i, is_fallback ? kSound + i : i);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    fill(0, self.engine);
  } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
    *static_cast<int64_t*>(values) = self.engine;
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    auto* notes = static_cast<cudnnBackendNumericalNote_t*>(values);
    notes[0] = CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (self.engine == kUnrepeatable) notes[(*count)++] = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    if (self.engine == kRoundsSums)
      notes[(*count)++] = CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = kWorkspaceBytes;
  } else {
    stop(text("unsupported: the simulator lacks cuDNN's attribute ", int{name}));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t addresses) {
  const Descriptor &chosen = ours(plan), &pack = ours(addresses);
  if (!chosen.is_final || !pack.is_final) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
  Convolution work = chosen.convolution;
  work.is_sound = chosen.engine >= kSound && std::getenv("GPUSIM_BREAK_CUDNN") == nullptr;
  work.device = handle->device;
  const auto& ids = pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  for (int i = 0; i < 3; ++i) {
    const int index = static_cast<int>(std::ranges::find(ids, chosen.ids[i]) - ids.begin());
    const int64_t address = pack.number(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, index);
    if (address % 16 != 0) return CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER;
    work.tensors[i].data = std::bit_cast<void*>(address);
  }
  const cudaError_t error = call([&] {
    device_span(std::bit_cast<void*>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)),
                kWorkspaceBytes, work.device, "cuDNN");
    stream_for_library(handle->stream, work.device, "cuDNN").submit(on_timeline("cuDNN", 0, work));
  });
  return error == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}
