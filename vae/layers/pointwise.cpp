// Activations and sums.
#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

Value activation(Builder& b, Value x, Formula forward, Formula backward, float low, float high) {
  const Value y = b.add(Role::inlined, b.extent(x), {x}, {[=](Task& task, const View& out) {
                          task.map(forward, {task.read(0, out)}, out, low, high);
                        }});
  b.on_backward(y, {}, [=, &b](Value dy) {
    b.add_gradient(x, b.add(Role::inlined, b.extent(x), {dy, x}, {[=](Task& task, const View& dx) {
                              task.map(backward, {task.read(1), task.read(0, dx)}, dx, low, high);
                            }}));
  });
  return y;
}

View half(const View& view, int which) {
  return view.sliced(3, which * view.shape[3] / 2, view.shape[3] / 2);
}

}  // namespace

Value silu(Builder& b, Value x) {
  return activation(b, x, Formula::silu, Formula::silu_backward, 0, 0);
}

Value clamp(Builder& b, Value x, float low, float high) {
  return activation(b, x, Formula::clamp, Formula::clamp_backward, low, high);
}

Value swiglu(Builder& b, Value x) {
  const Extent in = b.extent(x);
  const Value y = b.add(Role::inlined, in.with_channels(in.channels / 2), {x},
                        {[](Task& task, const View& out) {
                          const View both = task.read(0);
                          task.map(Formula::swiglu, {half(both, 0), half(both, 1)}, out);
                        }});
  b.on_backward(y, {}, [=, &b](Value dy) {
    b.add_gradient(x, b.add(Role::inlined, in, {dy, x}, {[](Task& task, const View& dx) {
                              const View both = task.read(1);
                              task.map(Formula::swiglu_backward,
                                       {half(both, 0), half(both, 1), task.read(0), half(dx, 1)},
                                       half(dx, 0));
                            }}));
  });
  return y;
}

Value sum(Builder& b, Value first, Value second) {
  const Value y =
      b.add(Role::tiled, b.extent(first), {first, second}, {[](Task& task, const View& out) {
              task.map(Formula::sum, {task.read(0, out), task.read(1)}, out);
            }});
  b.on_backward(y, {}, [=, &b](Value dy) {
    b.add_gradient(first, dy);
    b.add_gradient(second, dy);
  });
  return y;
}

}  // namespace ht::vae
