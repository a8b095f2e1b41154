// Tells a profiler what the launches in a scope do, as an NVTX range such as
// "work: conv_sm90 bytes=1000 multiply_adds=2000 pixels=64". A range within it counts for itself.
#pragma once

#include "kernels/cuda/launcher.hpp"

namespace ht::cuda {

// Of its distinct elements: a broadcast one counts once.
int64_t bytes_held(const View& view);
int64_t bytes_held(std::initializer_list<View> views);

class Work {
 public:
  using Sizes = std::initializer_list<std::pair<const char*, int64_t>>;

  // `bytes` must cross the memory bus, even with a perfect cache within each launch.
  // `multiply_adds` include those on the zeros that fill a tile's channels.
  Work(const Launcher& on, const char* kind, int64_t bytes, double multiply_adds = 0,
       Sizes sizes = {});
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

 private:
  bool is_open_;
};

}  // namespace ht::cuda
