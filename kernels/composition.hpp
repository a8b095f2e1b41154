// A plan that is made of other plans, and passes tensors between them in its workspace.
#pragma once

#include "kernels/dispatch.hpp"
#include "kernels/elementwise/elementwise.hpp"

namespace ht {

class Composition {
 public:
  // Calls `build` now, to measure the workspace, and again once that has an address.
  static Plan plan(const Stream& stream, std::function<void(Composition&)> build);

  const Stream& stream() const { return stream_; }
  View scratch(DType dtype, Shape shape) { return layout_.reserve_view(workspace_, dtype, shape); }
  View scratch(DType dtype, std::initializer_list<int64_t> shape) {
    return scratch(dtype, Shape(shape.begin(), shape.size()));
  }

  void then(Plan next) { steps_.then(std::move(next)); }
  void map(Formula formula, std::vector<View> inputs, const View& output) {
    then(plan_on(stream_, Elementwise{formula, std::move(inputs), output}));
  }
  void copy(const View& from, const View& to) { map(Formula::copy, {from}, to); }
  void clear(const View& view) { map(Formula::fill, {}, view); }

 private:
  Composition(const Stream& stream, std::byte* workspace)
      : stream_(stream), workspace_(workspace) {}

  const Stream& stream_;
  std::byte* workspace_;
  WorkspaceLayout layout_;
  Plan steps_;
};

}  // namespace ht
