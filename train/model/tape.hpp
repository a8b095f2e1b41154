// Just enough automatic differentiation: each layer's forward leaves a closure for its backward.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "train/model/parameters.hpp"

namespace train {

// Where a value's gradient collects. It is replaced and never written in place, so one tensor can
// be the gradient of several values, as it is across a residual connection, at no cost.
using Gradient = std::shared_ptr<Tensor>;

struct Value {
  Tensor data;
  Gradient gradient;  // null if nothing needs it
};

class Tape {
 public:
  Tape(const Parameters& parameters, bool records)
      : parameters(parameters), device(parameters.device()), records_(records) {}

  bool records() const { return records_; }
  // In the precision of activations.
  Tensor empty(const Shape& shape) const { return device.empty(shape, parameters.dtype()); }
  Value new_value(const Shape& shape) const {
    return {empty(shape), records_ ? std::make_shared<Tensor>() : nullptr};
  }

  // The closure should hold only what backward reads: all that it holds stays in memory.
  void on_backward(std::function<void(Tape&)> step) {
    if (records_) steps_.push_back(std::move(step));
  }

  // For a kernel that adds the gradient so far as its residual.
  struct Accumulation {
    Tensor so_far, total;
  };
  Accumulation accumulate(const Gradient& gradient, const Shape& shape) const {
    if (!gradient) return {};
    Accumulation accumulation{*gradient, empty(shape)};
    *gradient = accumulation.total;
    return accumulation;
  }

  void add_gradient(const Gradient& gradient, const Tensor& term) const {
    if (gradient && !*gradient) {
      *gradient = term;
    } else if (gradient) {
      const auto [so_far, total] = accumulate(gradient, term.shape());
      device.call(ht_add, so_far.get(), term.get(), total.get());
    }
  }

  size_t length() const { return steps_.size(); }
  // Runs and drops the closures, last first, until `length` are left.
  void rewind_to(size_t length) {
    for (; steps_.size() > length; steps_.pop_back()) steps_.back()(*this);
  }

  const Parameters& parameters;
  Device& device;

 private:
  bool records_;
  std::vector<std::function<void(Tape&)>> steps_;
};

}  // namespace train
