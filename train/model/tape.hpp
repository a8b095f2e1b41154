// Just enough automatic differentiation: each layer's forward leaves a closure for its backward.
#pragma once

#include <functional>
#include <memory>
#include <utility>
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
  // A rehearsal takes the kernels of a recording, and keeps nothing.
  enum class Mode { prediction, rehearsal, recording };

  Tape(const Parameters& parameters, Mode mode)
      : parameters(parameters), device(parameters.device()), mode_(mode) {}

  bool records() const { return mode_ == Mode::recording; }
  // Only training may take a vendor's kernels, whose bits depend on the rest of the batch.
  bool trains() const { return mode_ != Mode::prediction; }
  // In the precision of activations.
  Tensor empty(const Shape& shape) const { return device.empty(shape, parameters.dtype()); }
  Value new_value(const Shape& shape) const {
    return {empty(shape), records() ? std::make_shared<Tensor>() : nullptr};
  }

  // The closure should hold only what backward reads: all that it holds stays in memory.
  void on_backward(std::function<void(Tape&)> step) {
    if (records()) steps_.push_back(std::move(step));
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

  // Gradient checkpointing: keeps only what `part` holds, and runs it again just before its
  // backward. That adds the same terms in the same order, so it changes no bit.
  Value recomputed(const std::function<Value(Tape&)>& part) {
    if (!records()) return part(*this);
    Tape rehearsal(parameters, Mode::rehearsal);
    Value result{part(rehearsal).data, std::make_shared<Tensor>()};
    on_backward([part, gradient = result.gradient](Tape& outer) {
      Tape inner(outer.parameters, Mode::recording);
      *part(inner).gradient = std::exchange(*gradient, {});
      inner.rewind_to(0);
    });
    return result;
  }

  size_t length() const { return steps_.size(); }
  // Runs and drops the closures, last first, until `length` are left.
  void rewind_to(size_t length) {
    for (; steps_.size() > length; steps_.pop_back()) steps_.back()(*this);
  }

  const Parameters& parameters;
  Device& device;

 private:
  Mode mode_;
  std::vector<std::function<void(Tape&)>> steps_;
};

}  // namespace train
