// What the library needs of its CUDA backend, which is a second library from the same build.
#pragma once

#include <memory>
#include <string_view>

#include "halotile/gpu.h"
#include "runtime/fault.hpp"
#include "runtime/tuning.hpp"

namespace ht {

constexpr const char* kNoDriver = "no NVIDIA driver is loaded; a GPU needs one";

constexpr int kHopper = 90;

struct Card {
  int capability;
  int multiprocessors;
};

// What a GPU kernel is launched on.
struct Gpu : Card {
  int index;
  void* stream;  // a cudaStream_t
  Fault* fault;  // in pinned memory
  bool tf32;
  const Tuning* tuning;
};

// Whether an event notes when its stream came to it.
enum class Timing { none, noted };

// Each call throws an Error where CUDA fails. A Handle frees its object.
class GpuBackend {
 public:
  using Handle = std::shared_ptr<void>;

  virtual int count() const = 0;
  virtual ht_gpu_info describe(int index) const = 0;
  // Refuses a card that is missing or too old.
  virtual Card require_usable(int index) const = 0;

  virtual void* allocate(ht_device device, size_t bytes) const = 0;
  virtual void release(ht_device device, void* data) const = 0;
  // Between any two kinds of memory.
  virtual void copy(const Gpu& gpu, void* to, const void* from, size_t bytes) const = 0;
  virtual void clear(const Gpu& gpu, void* data, size_t bytes) const = 0;

  virtual Handle make_stream(int index) const = 0;
  virtual Handle record(const Gpu& gpu, Timing timing) const = 0;
  virtual double seconds_between(void* first, void* second) const = 0;
  virtual void wait(const Gpu& gpu, void* event) const = 0;
  virtual bool is_done(void* event) const = 0;
  virtual void sync(void* event) const = 0;

  virtual bool is_capturing(const Gpu& gpu) const = 0;
  virtual void begin_capture(const Gpu& gpu) const = 0;
  virtual Handle end_capture(const Gpu& gpu) const = 0;
  virtual void replay(const Gpu& gpu, void* graph) const = 0;

  virtual void push_range(const char* name) const = 0;
  virtual void pop_range() const = 0;

  // The function that plans the op whose struct has this type name; see kernels/dispatch.hpp. The
  // maker of NCCL's transport is found in the same way.
  using AnyFunction = void (*)();
  virtual AnyFunction planner(std::string_view op) const = 0;

 protected:
  ~GpuBackend() = default;
};

// The path of a library of ours that lies beside libhalotile.so.
std::string path_beside_library(const char* file);

// Loads the backend on first use.
const GpuBackend& gpu_backend();

}  // namespace ht

// The backend's one exported symbol. Null unless `version` is its own.
HT_API const ht::GpuBackend* ht_cuda_backend(const char* version);
