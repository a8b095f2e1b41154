// Moves blocks of weights, of any layout, between their tensor and the CPU's engines.
#pragma once

#include "kernels/conv/correlation.hpp"

namespace ht {

class WeightBlocks {
 public:
  WeightBlocks() = default;
  // For blocks of w, which is [G,K,R,S,C], of up to `outputs` by `inputs` channels.
  WeightBlocks(const View& w, int64_t outputs, int64_t inputs, Cpu cpu, WorkspaceLayout& layout);

  struct Place {
    int64_t group;
    Range outputs, inputs;
  };

  struct Packed {
    float* data;  // [tap][input][output]
    int64_t tap_stride, input_stride;
  };

  void pack(const View& w, Place place, Packed to, std::byte* workspace, int thread) const;
  // `sums` is [outputs,R,S,inputs].
  void write(const View& sums, const View& w, Place place, std::byte* workspace, int thread) const;

 private:
  Cpu cpu_{};
  Slot<float> relay_;
};

}  // namespace ht
