// Linear attention sees the rest of the image only through its state, which is each row's, added up
// in row order. To the kernel, a row is a sample.
#include "kernels/linear_attention/linear_attention.hpp"

#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

using Sides = LinearAttention::Sides;

struct Heads {
  int64_t count, dim;
  float eps;

  // [1,rows,W,C] as [rows,heads,W,C/heads].
  View of(const View& band) const { return band.squeezed(0).split(2, count).transposed(1, 2); }
  View third(const View& qkv, int which) const { return of(qkv).sliced(3, which * dim, dim); }

  // One for each row, or one for all of them.
  View state(const View& flat, int64_t rows) const {
    const View states = of(flat).squeezed(2).split(2, dim);
    return states.shape[0] == rows ? states : states.sliced(0, 0, rows, 0);
  }

  LinearAttention side(Sides sides, const View& qkv, const View& flat_state) const {
    return {.eps = eps,
            .q = third(qkv, 0),
            .k = third(qkv, 1),
            .v = third(qkv, 2),
            .state = state(flat_state, qkv.shape[1]),
            .sides = sides};
  }

  // Inputs are dout, qkv and the state.
  LinearAttention queries_backward(Task& task) const {
    const View dout = task.read(0), qkv = task.read(1);
    LinearAttention op = side(Sides::queries, qkv, task.read(2));
    op.dout = of(dout);
    return op;
  }
};

void add_backward(Builder& b, const Heads& heads, const Extent& states, std::vector<Value> inputs) {
  const Value qkv = inputs[1];
  const Value rows = b.add(Role::tiled, states, inputs, {[=](Task& task, const View& y) {
                             LinearAttention op = heads.queries_backward(task);
                             op.dq = task.scratch(op.q.dtype, op.q.dims());
                             op.dstate = heads.state(y, y.shape[1]);
                             task.launch(op);
                           }});
  inputs.push_back(total_of_rows(b, rows));
  b.add_gradient(qkv, b.add(Role::tiled, b.extent(qkv), inputs, {[=](Task& task, const View& y) {
                              LinearAttention op = heads.queries_backward(task);
                              op.dq = heads.third(y, 0);
                              op.dk = heads.third(y, 1);
                              op.dv = heads.third(y, 2);
                              op.dstate = task.scratch(DType::f32, op.state.dims());
                              task.launch(op);
                              op.sides = Sides::keys;
                              op.dstate = heads.state(task.read(3), y.shape[1]);
                              task.launch(op);
                            }}));
}

}  // namespace

Value linear_attention(Builder& b, Value qkv, int64_t head_dim, float eps) {
  const Extent in = b.extent(qkv);
  const Heads heads{in.channels / 3 / head_dim, head_dim, eps};
  const int64_t size = heads.count * head_dim * (head_dim + 1);
  const Extent states{in.frames, in.rows, 1, size, DType::f32};
  const auto sum_keys = [=](Task& task, const View& y) {
    task.launch(heads.side(Sides::keys, task.read(0), y));
  };
  const auto answer = [=](Task& task, const View& y) {
    const View input = task.read(0);
    LinearAttention op = heads.side(Sides::queries, input, task.read(1));
    op.out = heads.of(y);
    task.launch(op);
  };
  const Value state = total_of_rows(b, b.add(Role::tiled, states, {qkv}, {sum_keys}));
  const Value y = b.add(Role::tiled, in.with_channels(in.channels / 3), {qkv, state},
                        {.run = answer, .multiply_adds = static_cast<double>(2 * size)});
  b.on_backward(y, {}, [=, &b](Value dy) { add_backward(b, heads, states, {dy, qkv, state}); });
  return y;
}

}  // namespace ht::vae
