#include "vae/run/arguments.hpp"

#include "vae/layers/ends.hpp"

namespace ht::vae {
namespace {

class Ends {
 public:
  Ends(const Program& program, const Stream& stream)
      : program_(program), is_gpu_(stream.is_gpu()), on_device_(stream.device()) {}

  End take(const ht_tensor* tensor, const char* name, const Extent& extent, bool is_output) {
    const bool is_away = is_gpu_ && is_on_host(tensor);
    Operands& operands = is_away ? on_host_ : on_device_;
    View view = is_output ? operands.output(tensor, name) : operands.input(tensor, name);
    require_float(view);
    const std::vector<int64_t> shape = program_.model->shape_of(program_.pass.samples, extent);
    if (!std::ranges::equal(view.dims(), shape))
      refuse(name, " is ", view.dims(), ", but the plan needs ", shape, " (",
             program_.model->layout(), ")");
    view = (view.rank == 4 ? view.widened(2) : view).permuted({0, 2, 3, 4, 1});
    if (is_away && !has_dense_rows(view))
      refuse(name, " is on the CPU, but its rows are not dense; make it contiguous");
    return {view, is_away};
  }

  void check_memory() const {
    on_device_.check_memory();
    on_host_.check_memory();
  }

 private:
  const Program& program_;
  bool is_gpu_;
  Operands on_device_, on_host_{{HT_DEVICE_CPU, 0}};
};

Shape without_trailing_ones(Shape shape) {
  while (shape.size() > 1 && shape.back() == 1) shape = shape.first(shape.size() - 1);
  return shape;
}

// In the listed shape, or flat if it is a vector.
View like_weight(const ht_tensor& tensor, const WeightSpec& spec, const Stream& stream,
                 bool is_output) {
  Operands operands(stream.device());
  const char* name = spec.name.c_str();
  View view = is_output ? operands.output(&tensor, name) : operands.input(&tensor, name);
  operands.check_memory();
  require_float(view);
  if (!std::ranges::equal(without_trailing_ones(view.dims()), without_trailing_ones(spec.shape)))
    refuse(name, " is ", view.dims(), ", but the model needs ", spec.shape,
           "; do the weights belong to this config?");
  const int rank = spec.is_vector ? 1 : static_cast<int>(spec.shape.size());
  while (view.rank > rank) view = view.squeezed(view.rank - 1);
  while (view.rank < rank) view = view.widened(view.rank);
  return view;
}

bool has_no_gaps(View view) {
  for (int dim = 0; dim < view.rank; ++dim)
    for (int later = dim + 1; later < view.rank; ++later)
      if (view.strides[later] > view.strides[dim]) view = view.transposed(dim, later);
  return view.is_dense();
}

View gradient_of(const ht_tensor& tensor, const WeightSpec& spec, const Stream& stream) {
  try {
    const View view = like_weight(tensor, spec, stream, true);
    require_dtype(view, DType::f32);
    if (!has_no_gaps(view)) refuse(spec.name, " has gaps or negative strides; make it dense");
    return view;
  } catch (const Error& error) {
    fail(error.status(), "in gradients, ", error.what());
  }
}

}  // namespace

Bindings bind_arguments(const Program& program, const ht_vae_args& args, const Stream& stream,
                        bool is_backward) {
  const Pass& pass = program.pass;
  if (is_backward && !pass.graph.has_backward())
    refuse("the plan has no backward; make one with input_gradient or weight_gradients");
  Bindings bindings;
  Ends ends(program, stream);
  bindings.x = ends.take(args.x, "x", pass.input, false);
  if (is_backward) bindings.dy = ends.take(args.dy, "dy", pass.output, false);
  if (program.gets_results() && !is_backward)
    bindings.y = ends.take(args.y, "y", pass.output, true);
  if (program.gets_results() && is_backward && pass.gives_input_gradient)
    bindings.dx = ends.take(args.dx, "dx", pass.input, true);
  ends.check_memory();

  if (args.weights == nullptr) refuse("weights is null, but it is required");
  const std::vector<WeightSpec>& specs = program.model->weights();
  bindings.weights.resize(specs.size());
  bindings.gradients.resize(specs.size());
  for (size_t index = 0; index < specs.size(); ++index) {
    if (specs[index].encodes != pass.encodes) continue;
    bindings.weights[index] = like_weight(args.weights[index], specs[index], stream, false);
    if (!is_backward || !pass.trained[index]) continue;
    if (args.gradients == nullptr)
      refuse("gradients is null, but the plan asked for weight_gradients");
    bindings.gradients[index] = gradient_of(args.gradients[index], specs[index], stream);
  }
  return bindings;
}

}  // namespace ht::vae
