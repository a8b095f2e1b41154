#include "train/device/tensor.hpp"

#include <algorithm>

namespace train {

Tensor::Tensor(void* data, ht_device device, ht_dtype dtype, const Shape& shape,
               std::shared_ptr<void> owner)
    : raw_{.data = data, .device = device, .rank = static_cast<int>(shape.size()), .dtype = dtype},
      owner_(std::move(owner)) {
  int64_t stride = 1;
  for (int dim = raw_.rank - 1; dim >= 0; --dim) {
    shape_[dim] = shape[dim];
    strides_[dim] = stride;
    stride *= shape[dim];
  }
}

const ht_tensor* Tensor::get() const {
  raw_.shape = shape_;
  raw_.strides = strides_;
  return *this ? &raw_ : nullptr;
}

Tensor Tensor::slice(int dim, Span span) const {
  Tensor view = *this;
  view.raw_.byte_offset += span.first * strides_[dim] * dtype_bytes(raw_.dtype);
  view.shape_[dim] = span.count;
  return view;
}

Tensor Tensor::permute(std::initializer_list<int> order) const {
  Tensor view = *this;
  std::ranges::transform(order, view.shape_, [this](int dim) { return shape_[dim]; });
  std::ranges::transform(order, view.strides_, [this](int dim) { return strides_[dim]; });
  return view;
}

Tensor Tensor::reshape(Shape shape) const {
  if (const auto open = std::ranges::find(shape, -1); open != shape.end())
    *open = elements() / -element_count(shape);
  Tensor view = *this;
  view.raw_.rank = static_cast<int>(shape.size());

  // From the last dimension back, each new one is carved out of a run of evenly spaced elements.
  int source = raw_.rank;
  int64_t run = 1;
  int64_t stride = 1;
  for (int dim = view.raw_.rank - 1; dim >= 0; --dim) {
    while (run % shape[dim] != 0) {
      if (source == 0 ||
          (run > 1 && shape_[source - 1] > 1 && strides_[source - 1] != run * stride))
        throw std::logic_error("cannot view " + shape_text(this->shape()) + " as " +
                               shape_text(shape));
      if (run == 1) stride = strides_[source - 1];
      run *= shape_[--source];
    }
    view.shape_[dim] = shape[dim];
    view.strides_[dim] = stride;
    run /= shape[dim];
    stride *= shape[dim];
  }
  return view;
}

}  // namespace train
