// The layers that the families are made of. Names are those of diffusers' modules.
#pragma once

#include "halotile/elementwise.h"
#include "vae/graph/builder.hpp"

namespace ht::vae {

// Pads with zeros to keep the size, or to halve it at a stride of 2.
struct Conv {
  std::string name;
  int64_t filters;
  int side = 3, stride = 1;
  bool pads_only_the_end = false;
  int64_t groups = 1;
  bool has_bias = true;
  int weight_rank = 4;          // 2 for a Linear layer, and 5 for a 3D convolution
  int64_t frames = 1;           // of a 3D kernel, which the input holds side by side
  bool is_causal = false;       // those are a frame and the ones before it, or zeros
  int64_t parts = 1, part = 0;  // if the weight holds several layers' filters
  Value residual = kNoValue;
  bool enlarges = false;  // its input first, by nearest neighbours; only for a plain 3x3
};
Value conv(Builder& b, Value x, const Conv& layer);

Value group_norm(Builder& b, Value x, const std::string& name, int64_t groups, float eps,
                 ht_activation activation);
// Over each pixel's channels. The bias is optional.
Value rms_norm(Builder& b, Value x, Weight weight, Weight bias, float eps);

// One head, over each frame's pixels.
Value attention(Builder& b, Value q, Value k, Value v);
// Each head's q, k and v lie side by side in a pixel.
Value linear_attention(Builder& b, Value qkv, int64_t head_dim, float eps);

Value silu(Builder& b, Value x);
Value clamp(Builder& b, Value x, float low, float high);
// The first half of the channels, times the SiLU of the second.
Value swiglu(Builder& b, Value x);
Value sum(Builder& b, Value first, Value second);

// Each channel `times` in a row, and the mean of each run of `size`.
Value repeat_channels(Builder& b, Value x, int64_t times);
Value mean_of_channels(Builder& b, Value x, int64_t size);

// Channel c of pixel (2h + i, 2w + j) pairs with
// channel c * step + i * down + j * across of pixel (h, w).
struct Shuffle {
  int64_t step, down, across;
};
constexpr Shuffle kNearest{1, 0, 0}, kPixelShuffle{4, 2, 1};
Value enlarge(Builder& b, Value x, Shuffle shuffle);
// Takes the mean where several pixels pair with one channel.
Value shrink(Builder& b, Value x, Shuffle shuffle);

// Copies some frames and channels of an input to some of the output.
struct Route {
  struct Side {
    int64_t first_frame = 0, frame_step = 1;
    Range channels;  // within each of the runs
  };
  Value input;
  Side from, to;
  int64_t frames;
  int64_t runs = 1;  // that both sides' channels are cut into
};
// What several routes reach is their sum, and what none reaches is zero. Two routes' channels are
// the same or apart.
Value route(Builder& b, Extent extent, std::vector<Route> routes);
Value concatenate(Builder& b, const std::vector<Value>& inputs);
Value some_channels(Builder& b, Value x, Range channels, DType dtype);

// Adds up all rows, in an order that depends on the shape alone.
Value total_of_rows(Builder& b, Value rows);
std::function<std::vector<Need>(Band, const Stream&)> reach_all_rows(const Extent& input);

}  // namespace ht::vae
