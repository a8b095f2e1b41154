// Hopper's attention kernels. Each takes a staged op in half precision, with no size of 0, a
// positive scale, and no causal mask.
#pragma once

#include "kernels/attention/attention_cuda.hpp"

namespace ht::cuda::sm90 {

// Heads of up to kWidestResidentHead. A mask must be the same for every query.
void attend(Launcher& on, const Attention& op);
void attend_backward(Launcher& on, const AttentionBackward& op);

// Heads of up to kWidestHead, with no mask.
constexpr int kWidestHead = 512;
void attend_wide(Launcher& on, const Attention& op);
void attend_wide_backward(Launcher& on, const AttentionBackward& op);

// The mask as [B,H,keys] in units of log2, padded with -inf to whole blocks. Null with no mask.
const float* prepare_key_biases(Launcher& on, const Attention& op, int block_keys);

}  // namespace ht::cuda::sm90
