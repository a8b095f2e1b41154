// Layers over the library's kernels. Images are [N,H,W,C]. A parameter is used once in a pass, so
// backward writes its gradient and does not add to it.
#pragma once

#include <optional>

#include "train/model/tape.hpp"

namespace train {

struct WeightAndBias {
  ParameterId weight, bias;
};

class Conv {
 public:
  struct Geometry {
    int kernel, stride, pad_before, pad_after;
    bool upsamples;  // its input, first
  };
  static constexpr Geometry kSame3x3{3, 1, 1, 1, false}, kUpsampling{3, 1, 1, 1, true};

  Conv(ParameterList& list, const std::string& name, int64_t inputs, int64_t outputs,
       Geometry geometry = kSame3x3);
  Value operator()(Tape& tape, const Value& x, const Value& sample_bias = {},
                   const Value& residual = {}) const;

 private:
  WeightAndBias own_;
  ht_conv2d_desc desc_;
};

// Over the last dimension.
class Linear {
 public:
  // A filter is a 1x1 convolution's. As a matrix product, it can go to cuBLASLt.
  enum class Kind { biased, unbiased, filter };

  Linear(ParameterList& list, const std::string& name, int64_t inputs, int64_t outputs,
         Kind kind = Kind::biased);
  Value operator()(Tape& tape, const Value& x, const Value& residual = {}) const;

 private:
  ParameterId weight_;
  std::optional<ParameterId> bias_;
};

class LayerNorm {
 public:
  LayerNorm(ParameterList& list, const std::string& name, int64_t channels);
  Value operator()(Tape& tape, const Value& x) const;

 private:
  WeightAndBias own_;
};

class GroupNorm {
 public:
  GroupNorm(ParameterList& list, const std::string& name, int64_t channels,
            ht_group_norm_desc desc);
  Value operator()(Tape& tape, const Value& x) const;

 private:
  WeightAndBias own_;
  ht_group_norm_desc desc_;
};

class Embedding {
 public:
  Embedding(ParameterList& list, const std::string& name, int64_t rows, int64_t width);
  Value operator()(Tape& tape, const Tensor& indices) const;

 private:
  ParameterId table_;
};

Value silu(Tape& tape, const Value& x);
Value concatenate_channels(Tape& tape, const Value& first, const Value& second);
// An image's first half of channels, times the GELU of its second half.
Value geglu(Tape& tape, const Value& x);
// From an image's pixels to pixels or to tokens, with the channels split into heads.
Value attend(Tape& tape, const Value& q, const Value& k, const Value& v, int64_t heads);

}  // namespace train
