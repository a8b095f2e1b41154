#include "runtime/view.hpp"

#include <algorithm>
#include <utility>

#include "runtime/error.hpp"

namespace ht {

View View::dense(void* data, DType dtype, Shape shape) {
  View view{.name = "scratch",
            .data = static_cast<std::byte*>(data),
            .dtype = dtype,
            .rank = static_cast<int>(shape.size())};
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.shape[dim] = shape[dim];
    view.strides[dim] = stride;
    stride *= shape[dim];
  }
  return view;
}

int64_t View::elements() const {
  int64_t count = 1;
  for (const int64_t size : dims()) count *= size;
  return count;
}

bool View::is_dense() const {
  int64_t stride = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != stride) return elements() == 0;
    stride *= shape[dim];
  }
  return true;
}

View View::sliced(int dim, int64_t first, int64_t count, int64_t step) const {
  View view = *this;
  if (data != nullptr && count > 0) view.data += first * strides[dim] * size_of(dtype);
  view.shape[dim] = count;
  view.strides[dim] *= step;
  return view;
}

View View::transposed(int dim_a, int dim_b) const {
  View view = *this;
  std::swap(view.shape[dim_a], view.shape[dim_b]);
  std::swap(view.strides[dim_a], view.strides[dim_b]);
  return view;
}

View View::widened(int dim) const {
  if (!*this) return *this;
  View view = *this;
  for (auto* array : {&view.shape, &view.strides})
    std::shift_right(array->begin() + dim, array->end(), 1);
  view.shape[dim] = 1;
  view.strides[dim] = 0;
  ++view.rank;
  return view;
}

View View::squeezed(int dim) const {
  if (!*this) return *this;
  View view = *this;
  for (auto* array : {&view.shape, &view.strides}) {
    std::shift_left(array->begin() + dim, array->end(), 1);
    array->back() = 0;
  }
  --view.rank;
  return view;
}

View View::split(int dim, int64_t outer) const {
  if (!*this) return *this;
  View view = widened(dim);
  view.shape[dim] = outer;
  view.shape[dim + 1] /= outer;
  view.strides[dim] = view.shape[dim + 1] * view.strides[dim + 1];
  return view;
}

View View::permuted(std::initializer_list<int> order) const {
  View view = *this;
  for (size_t place = 0; const int dim : order) {
    view.shape[place] = shape[dim];
    view.strides[place++] = strides[dim];
  }
  return view;
}

View View::broadcast_to(Shape target, const char* target_name) const {
  if (!*this) return *this;
  View view = *this;
  view.rank = static_cast<int>(target.size());
  bool fits = rank <= view.rank;
  for (int dim = 0; fits && dim < view.rank; ++dim) {
    const int own = dim - (view.rank - rank);
    const bool repeats = own < 0 || shape[own] == 1;
    fits = repeats || shape[own] == target[dim];
    view.shape[dim] = target[dim];
    view.strides[dim] = repeats ? 0 : strides[own];
  }
  if (!fits)
    refuse(name, " is ", dims(), ", which does not broadcast to ", target_name, ", ", target,
           "; counted from the last, each dimension must match or be 1");
  return view;
}

}  // namespace ht
