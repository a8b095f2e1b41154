// Very small VAEs with random weights, and one pass through them by way of the C ABI. Whether they
// match diffusers is for tests/python; these tests compare schedules with each other.
#pragma once

#include <map>

#include "tests/support/buffer.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/stream.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {

enum class Kind { kl, dc, wan };
constexpr Kind kKinds[] = {Kind::kl, Kind::dc, Kind::wan};

// Its memory starts as NaN, and is guarded.
class PeakAllocator {
 public:
  operator const ht_allocator*() const { return &callbacks_; }
  ~PeakAllocator() { EXPECT_TRUE(live_.empty()) << "memory was never freed"; }

  int64_t peak = 0;  // of the test's device
  bool refuses = false;

 private:
  static void* allocate(void* context, ht_device device, size_t bytes);
  static void free(void* context, ht_device device, void* data);

  const ht_allocator callbacks_{this, allocate, free};
  std::map<void*, std::unique_ptr<Buffer>> live_;
};

struct Latents {
  int64_t samples = 1, frames = 1, rows = 1, columns = 1;
};

// One half of a model at one size, with its tensors on the test's device.
class Vae {
 public:
  using Plan = std::shared_ptr<ht_vae_plan>;

  Vae(Kind kind, bool encodes, Latents size, ht_dtype dtype = HT_FLOAT32, bool trains = false);

  // Fills in what the constructor was told.
  ht_status try_to_plan(ht_vae_plan_desc desc, ht_stream* stream, Plan& plan) const;
  Plan plan(const ht_vae_plan_desc& desc, ht_stream* stream) const;
  // What a refusal names.
  int64_t least_memory(ht_vae_plan_desc desc, ht_stream* stream) const;

  // With the tensors above, fresh outputs and a scratch file.
  ht_vae_args args(const Plan& plan);
  // y, and if it trains, dx and all gradients in one array.
  Results results() const;
  Results run(const Plan& plan, ht_stream* stream, bool keeps_tape = true);

  std::shared_ptr<ht_vae> handle;
  Tensor x, y, dy, dx;
  std::vector<Tensor> weights, gradients;

 private:
  bool encodes_, trains_;
  ht_dtype dtype_;
  std::vector<ht_tensor> weight_views_, gradient_views_;
  std::shared_ptr<FILE> file_{std::tmpfile(), std::fclose};
};

ht_vae_plan_info describe(const Vae::Plan& plan);

// Forward bit for bit, and backward to rounding.
void expect_alike(const Results& found, const Results& wanted);

}  // namespace ht::test
