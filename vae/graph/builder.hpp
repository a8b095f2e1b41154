// Puts a graph together. A layer adds its forward nodes, and leaves a closure that adds backward's.
#pragma once

#include <map>

#include "vae/graph/graph.hpp"

namespace ht::vae {

// An index into the model's list.
using Weight = int32_t;
constexpr Weight kNoWeight = -1;

class WeightList {
 public:
  // Lists it if it is new.
  Weight declare(const WeightSpec& spec);
  Weight find(const std::string& name) const;
  const std::vector<WeightSpec>& all() const { return specs_; }

 private:
  std::vector<WeightSpec> specs_;
  std::map<std::string, Weight> by_name_;
};

class Builder {
 public:
  // `trained` has an entry a weight, or none.
  Builder(WeightList& weights, bool encodes, std::vector<bool> trained = {})
      : weights_(weights), encodes_(encodes), trained_(std::move(trained)) {}

  Extent extent(Value value) const { return graph_[value].extent; }

  // Inputs that are kNoValue are left out, so they must come last.
  Value add(Role role, Extent extent, std::vector<Value> inputs, Op op);

  Weight matrix(const std::string& name, std::vector<int64_t> shape);
  Weight vector(const std::string& name, std::vector<int64_t> shape);
  bool trains(Weight weight) const;

  void require_gradient(Value value) { differentiable_[value] = true; }
  bool wants_gradient(Value value) const { return value != kNoValue && differentiable_[value]; }
  // Its argument is y's whole gradient. It is called only if that is wanted.
  void on_backward(Value y, std::initializer_list<Weight> weights, std::function<void(Value)> step);
  void add_gradient(Value x, Value term);
  // The sum so far, if there is one, for a kernel that adds it in.
  Value take_gradient(Value x);

  void end_forward() { graph_.forward_targets = graph_.targets.size(); }
  void run_backward();
  Graph finish();

 private:
  WeightList& weights_;
  bool encodes_;
  std::vector<bool> trained_;
  Graph graph_;
  std::vector<bool> differentiable_;
  std::vector<std::pair<Value, std::function<void(Value)>>> steps_;
  std::map<Value, Value> gradients_;
};

}  // namespace ht::vae
