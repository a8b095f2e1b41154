#include "kernels/conv/cudnn_plan_cuda.hpp"

#if HT_HAS_CUDNN
#include <cudnn.h>

#include <map>
#include <mutex>
#include <optional>

namespace ht::cuda {
namespace {

#define CUDNN(name) HT_LIBRARY_FUNCTION(cudnn_library, cudnn##name)

constexpr const char* kWayOut = "; run halotile tune again, or with --no-vendor";
constexpr std::array<int64_t, 3> kTensorIds{'x', 'w', 'y'};

void require(cudnnStatus_t status, const char* action) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail(HT_SYSTEM, "cuDNN could not ", action, " (status ", static_cast<int>(status), ")",
         kWayOut);
}

// Copies share one descriptor, which keeps alive those that it refers to.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    require(CUDNN(BackendCreateDescriptor)(type, &made), "make a descriptor");
    raw_.reset(made, CUDNN(BackendDestroyDescriptor));
  }

  cudnnBackendDescriptor_t raw() const { return static_cast<cudnnBackendDescriptor_t>(raw_.get()); }

  template <class Value, size_t kCount>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                  const std::array<Value, kCount>& values) {
    require(CUDNN(BackendSetAttribute)(raw(), name, type, kCount, values.data()),
            "take our description");
    return *this;
  }
  template <class Value>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, Value value) {
    return set(name, type, std::array{value});
  }
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& part) {
    keep(part);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.raw());
  }
  void keep(const Descriptor& part) { parts_.push_back(part); }

  // Returns how many values there are. Descriptors to be filled must exist already.
  int64_t get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room,
              void* values) const {
    int64_t count = 0;
    require(CUDNN(BackendGetAttribute)(raw(), name, type, room, &count, values), "answer a query");
    return count;
  }

  bool finalizes() const { return CUDNN(BackendFinalize)(raw()) == CUDNN_STATUS_SUCCESS; }
  Descriptor finalized() const {
    require(CUDNN(BackendFinalize)(raw()), "take our description");
    return *this;
  }

 private:
  std::vector<Descriptor> parts_;  // first, so that they go last
  std::shared_ptr<void> raw_;
};

// Sizes go in the order NCHW; the strides alone say NHWC.
Descriptor describe_tensor(const View& view, int64_t id) {
  const int64_t rows = view.shape[1], columns = view.shape[2], channels = view.shape[3];
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           view.dtype == DType::f32   ? CUDNN_DATA_FLOAT
           : view.dtype == DType::f16 ? CUDNN_DATA_HALF
                                      : CUDNN_DATA_BFLOAT16)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64,
           std::array{view.shape[0], channels, rows, columns})
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64,
           std::array{rows * columns * channels, int64_t{1}, columns * channels, channels})
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{kVectorBytes})
      .finalized();
}

Descriptor describe_convolution(const CudnnProblem& problem) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, problem.pads_before)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, problem.pads_after)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, std::array<int64_t, 2>{1, 1})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, problem.strides)
      .finalized();
}

Descriptor describe_graph(const CudnnProblem& problem, cudnnHandle_t handle) {
  struct Names {
    cudnnBackendDescriptorType_t operation;
    cudnnBackendAttributeName_t tensors[3], convolution, alpha, beta;
  };
#define NAME(suffix) CUDNN_ATTR_OPERATION_CONVOLUTION_##suffix
  static constexpr Names kByPass[] = {
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       {NAME(FORWARD_X), NAME(FORWARD_W), NAME(FORWARD_Y)},
       NAME(FORWARD_CONV_DESC),
       NAME(FORWARD_ALPHA),
       NAME(FORWARD_BETA)},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       {NAME(BWD_DATA_DX), NAME(BWD_DATA_W), NAME(BWD_DATA_DY)},
       NAME(BWD_DATA_CONV_DESC),
       NAME(BWD_DATA_ALPHA),
       NAME(BWD_DATA_BETA)},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       {NAME(BWD_FILTER_X), NAME(BWD_FILTER_DW), NAME(BWD_FILTER_DY)},
       NAME(BWD_FILTER_CONV_DESC),
       NAME(BWD_FILTER_ALPHA),
       NAME(BWD_FILTER_BETA)}};
#undef NAME
  const Names& names = kByPass[static_cast<int>(problem.pass)];
  Descriptor operation(names.operation);
  for (int i = 0; i < 3; ++i)
    operation.set(names.tensors[i], describe_tensor(problem.tensors[i], kTensorIds[i]));
  operation.set(names.convolution, describe_convolution(problem))
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F);
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation.finalized())
      .finalized();
}

std::vector<Descriptor> suggestions(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (!heuristic.finalizes()) return {};
  const auto fetch = [&](int64_t room, void* to) {
    return heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, to);
  };
  std::vector<Descriptor> configs;
  std::vector<cudnnBackendDescriptor_t> raw(fetch(0, nullptr));
  for (auto& each : raw) {
    each = configs.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw();
    configs.back().keep(heuristic);
  }
  if (!raw.empty())
    configs.erase(configs.begin() + std::min(fetch(std::ssize(raw), raw.data()), std::ssize(raw)),
                  configs.end());
  return configs;
}

bool is_acceptable(const Descriptor& config) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t raw = engine.raw();
  config.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &raw);
  int64_t index = 0;
  engine.get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &index);
  if (index == 0) return false;  // the generic engine, which can take seconds
  std::array<cudnnBackendNumericalNote_t, 32>
      notes{};  // a later cuDNN may know more than our header
  const int64_t count = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                   notes.size(), notes.data());
  return std::none_of(notes.begin(), notes.begin() + count, [](auto note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
  });
}

std::optional<Descriptor> find_plan(const CudnnProblem& problem, int skipped,
                                    cudnnHandle_t handle) {
  const Descriptor graph = describe_graph(problem, handle);
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK})
    for (const Descriptor& config : suggestions(graph, mode)) {
      if (!is_acceptable(config)) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
          .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
      if (plan.finalizes() && skipped-- == 0) return plan;
    }
  return std::nullopt;
}

// One GPU's handle, which serves one thread at a time, and its plans, which take milliseconds to
// make.
struct Provider {
  cudnnHandle_t handle = nullptr;
  std::map<std::vector<int64_t>, std::optional<Descriptor>> plans;

  const std::optional<Descriptor>& plan_for(const CudnnProblem& problem, Kernel kernel) {
    const int skipped = static_cast<int>(kernel) - static_cast<int>(Kernel::cudnn);
    if (handle == nullptr) require(CUDNN(Create)(&handle), "start");
    std::vector<int64_t> key{static_cast<int>(problem.pass), skipped};
    for (const View& view : problem.tensors) {
      key.push_back(static_cast<int64_t>(view.dtype));
      key.insert(key.end(), view.dims().begin(), view.dims().end());
    }
    for (const auto& pair : {problem.strides, problem.pads_before, problem.pads_after})
      key.insert(key.end(), pair.begin(), pair.end());
    if (!plans.contains(key)) plans.emplace(key, find_plan(problem, skipped, handle));
    return plans.at(key);
  }
};

// Holds a GPU's provider for this thread, with that GPU current.
class Turn {
 public:
  explicit Turn(const Gpu& gpu)
      : current_(gpu.index), lock_(mutex_), provider(providers_[gpu.index]) {}

 private:
  static inline std::mutex mutex_;
  // Never destroyed: a graph may still use a plan, and at exit the driver may have gone first.
  static inline auto& providers_ = *new std::map<int, Provider>;
  OnGpu current_;
  std::lock_guard<std::mutex> lock_;

 public:
  Provider& provider;
};

}  // namespace

bool has_cudnn_plan(const Gpu& gpu, const CudnnProblem& problem, Kernel kernel) {
  return Turn(gpu).provider.plan_for(problem, kernel).has_value();
}

void execute_with_cudnn(Launcher& on, const CudnnProblem& problem, Kernel kernel) {
  const Turn turn(on.gpu());
  Provider& provider = turn.provider;
  const Descriptor& plan = provider.plan_for(problem, kernel).value();
  int64_t bytes = 0;
  plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
  void* workspace = on.reserve<std::byte>(bytes);
  if (on.rehearses()) return;

  const auto& [x, w, y] = problem.tensors;
  const Descriptor addresses =
      Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds)
          .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
               std::array{x.data, w.data, y.data})
          .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
          .finalized();
  require(CUDNN(SetStream)(provider.handle, stream_of(on.gpu())), "take our stream");
  require(CUDNN(BackendExecute)(provider.handle, plan.raw(), addresses.raw()),
          "queue the convolution");
}

}  // namespace ht::cuda

#else

// With no header to build against, cudnn_library() is null, so neither is reached.
bool ht::cuda::has_cudnn_plan(const Gpu&, const CudnnProblem&, Kernel) { return false; }
void ht::cuda::execute_with_cudnn(Launcher&, const CudnnProblem&, Kernel) {
  fail(HT_UNSUPPORTED, "this build has no cuDNN; build again where its header is installed");
}

#endif
