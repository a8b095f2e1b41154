// A model's parameters as names and shapes, before any memory is taken.
#pragma once

#include <string>
#include <vector>

#include "train/base/shape.hpp"

namespace train {

using ParameterId = int;

struct ParameterSpec {
  // PyTorch's defaults: uniform within 1 / sqrt(fan_in), or standard normal for embeddings.
  enum class Start { zeros, ones, uniform, normal };

  std::string name;  // diffusers'
  Shape shape;       // channels-last
  Start start;
  int64_t fan_in = 1;
  int unit = 0;

  Shape shape_in_files() const {
    return shape.size() == 4 ? Shape{shape[0], shape[3], shape[1], shape[2]} : shape;
  }
};

class ParameterList {
 public:
  // Joins the unit that was begun last.
  ParameterId add(ParameterSpec spec) {
    spec.unit = units_ - 1;
    elements_ += element_count(spec.shape);
    specs_.push_back(std::move(spec));
    return size() - 1;
  }
  void begin_unit() { ++units_; }

  int size() const { return static_cast<int>(specs_.size()); }
  const ParameterSpec& operator[](ParameterId id) const { return specs_[id]; }
  auto begin() const { return specs_.begin(); }
  auto end() const { return specs_.end(); }

  int64_t elements() const { return elements_; }

 private:
  std::vector<ParameterSpec> specs_;
  int units_ = 0;
  int64_t elements_ = 0;
};

}  // namespace train
