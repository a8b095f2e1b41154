// One half of a VAE as values that are computed from each other, a band of one frame at a time.
// Backward is more of the same, and so is a value that is computed a second time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/arithmetic.hpp"
#include "runtime/view.hpp"

namespace ht {
class Stream;
}

namespace ht::vae {

class Task;

// A node's place in its graph, which follows those of its inputs.
using Value = int32_t;
constexpr Value kNoValue = -1;

// Of one sample.
struct Extent {
  int64_t frames, rows, columns, channels;
  DType dtype;

  int64_t row_bytes() const { return columns * channels * size_of(dtype); }
  Extent with_channels(int64_t count) const { return {frames, rows, columns, count, dtype}; }
  Extent with_dtype(DType other) const { return {frames, rows, columns, channels, other}; }
};

enum class Role {
  tiled,    // each band is computed by its owner, and kept until its last use
  inlined,  // cheap: computed straight into the input of whatever reads it, each time
  pooled,   // one row, made from all rows; each of the sample's ranks computes its own
  effect,   // has no value; runs on each band of its first input as soon as that is there
  shared,   // has no value; every rank runs it on every band
  result,   // the same, for the ranks that are to get the result
};

constexpr bool is_stored(Role role) { return role == Role::tiled || role == Role::pooled; }

struct Band {
  int64_t frame;
  Range rows;
};

struct Need {
  int input;
  Band band;
};

struct Op {
  // `y` is [1,rows,W,C], of any strides. It is absent if the node has no value.
  std::function<void(Task& task, const View& y)> run;
  // What a band reads. By default, that band of each input, and the whole of a pooled one.
  std::function<std::vector<Need>(Band band, const Stream& stream)> reach;
  double multiply_adds = 0;  // a pixel
  int64_t weights = 0;       // that each band lays out afresh
  bool suits_winograd = false;
};

struct Node {
  Role role;
  Extent extent;
  std::vector<Value> inputs;
  std::shared_ptr<const Op> op;
  Value origin;  // its place before any node was repeated
};

struct WeightSpec {
  std::string name;
  std::vector<int64_t> shape;
  bool encodes;
  bool is_vector;  // small, so kept in fp32 for the whole run

  int64_t elements() const { return View::dense(nullptr, DType::f32, shape).elements(); }
};

struct Graph {
  std::vector<Node> nodes;
  // What is asked for, in order; all else is computed when these need it. Each is a sweep over the
  // image. Backward's come last.
  std::vector<Value> targets;
  size_t forward_targets = 0;

  const Node& operator[](Value value) const { return nodes[value]; }
  Value size() const { return static_cast<Value>(nodes.size()); }
  bool has_backward() const { return targets.size() > forward_targets; }

  std::vector<Need> needs(Value value, Band band, const Stream& stream) const;
  // The stored value that an effect waits for.
  Value anchor(Value effect) const;
};

}  // namespace ht::vae
