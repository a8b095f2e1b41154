// The GPU's attention kernels. Each takes an op whose q, k, v, out and gradients have been staged.
#pragma once

#include "kernels/attention/attention.hpp"
#include "kernels/cuda/staging.hpp"

namespace ht::cuda {

// The tuned kernels hold a whole head in a tile. They take half precision and at least one key.
constexpr int kWidestResidentHead = 128;
void attend_resident(Launcher& on, const Attention& op);
void attend_resident_backward(Launcher& on, const AttentionBackward& op, const float2* statistics);

// These stream the head in pieces, and take anything.
void attend_streamed(Launcher& on, const Attention& op);
void attend_streamed_backward(Launcher& on, const AttentionBackward& op, const float2* statistics);

// [B,H,Lq] of {-lse * log2(e), -dot(out, dout)}, in the workspace.
const float2* prepare_statistics(Launcher& on, const AttentionBackward& op);

inline int64_t widest_dim(const Attention& op) { return std::max(op.key_dim(), op.value_dim()); }

}  // namespace ht::cuda
