// Turns a mask of any dtype and strides into what Hopper's main loops can add as it is.
#include "kernels/attention/attention_sm90.hpp"
#include "kernels/attention/softmax_cuda.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kThreads = 128;

struct Args {
  Scoring scoring;
  float* biases;
  int heads, padded_keys;
};

__global__ void __launch_bounds__(kThreads) attention_key_biases(const Args a) {
  uint32_t block = blockIdx.x;
  const int key = take_digit(block, ceil_div(a.padded_keys, kThreads)) * kThreads + threadIdx.x;
  float* row = a.biases + int64_t{block} * a.padded_keys;
  const int head = take_digit(block, a.heads), batch = block;
  if (key < a.padded_keys)
    row[key] = key < a.scoring.columns ? a.scoring.bias(a.scoring.mask.at(batch, head, 0, key))
                                       : -INFINITY;
}

}  // namespace

const float* prepare_key_biases(Launcher& on, const Attention& op, int block_keys) {
  if (!op.mask) return nullptr;
  const int64_t heads = op.q.shape[0] * op.q.shape[1], padded = round_up(op.keys(), block_keys);
  const Args args{Scoring(op), on.reserve<float>(heads * padded), static_cast<int>(op.q.shape[1]),
                  static_cast<int>(padded)};
  on.launch(attention_key_biases, heads * divide_up(padded, kThreads), kThreads, args);
  return args.biases;
}

}  // namespace ht::cuda::sm90
