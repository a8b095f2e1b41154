#include "tests/support/array.hpp"

#include <stdexcept>

namespace ht::test {
namespace {

Array gathered(const Array& from, int64_t start, const Shape& shape, const Shape& strides) {
  Array result(shape);
  result.dtype = from.dtype;
  auto next = result.values.begin();
  for (const int64_t offset : element_offsets(shape, strides))
    *next++ = from.values.at(start + offset);
  return result;
}

}  // namespace

int64_t count_elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (size_t dim = 0; dim < shape.size(); ++dim)
    text.append(dim > 0 ? "," : "").append(std::to_string(shape[dim]));
  return text + "]";
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim)
    strides[dim - 2] = strides[dim - 1] * shape[dim - 1];
  return strides;
}

std::vector<int64_t> element_offsets(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> offsets(count_elements(shape));
  if (offsets.empty()) return offsets;
  int64_t known = 1;
  for (size_t dim = shape.size(); dim-- > 0; known *= shape[dim])
    for (int64_t i = known; i < known * shape[dim]; ++i)
      offsets[i] = offsets[i - known] + strides[dim];
  return offsets;
}

Array::Array(Shape dims, double value)
    : shape(std::move(dims)), values(count_elements(shape), value) {}

Array::Array(Shape dims, std::vector<double> elements)
    : shape(std::move(dims)), values(std::move(elements)) {
  if (size() != count_elements(shape))
    throw std::logic_error("the values do not fill " + to_string(shape));
}

Array Array::rounded(ht_dtype to) const {
  Array result = *this;
  for (double& value : result.values) value = decode(encode(value, to), to);
  result.dtype = to;
  return result;
}

Array Array::sliced(int dim, int64_t first, int64_t count) const {
  if (!*this) return {};
  const Shape strides = dense_strides(shape);
  Shape smaller = shape;
  smaller[dim] = count;
  return gathered(*this, first * strides[dim], smaller, strides);
}

Array Array::broadcast_to(const Shape& target) const {
  if (!*this) return {};
  Shape strides = dense_strides(shape);
  for (size_t dim = 0; dim < shape.size(); ++dim)
    if (shape[dim] == 1) strides[dim] = 0;
  strides.insert(strides.begin(), target.size() - shape.size(), 0);
  return gathered(*this, 0, target, strides);
}

Array Array::mapped(const std::function<double(double)>& function) const {
  Array result = *this;
  for (double& value : result.values) value = function(value);
  result.dtype = 0;
  return result;
}

void Array::add(const Array& part, int dim, int64_t first) {
  const Shape strides = dense_strides(shape);
  const int64_t start = first == 0 ? 0 : first * strides[dim];
  auto next = part.values.begin();
  for (const int64_t offset : element_offsets(part.shape, strides))
    values.at(start + offset) += *next++;
}

}  // namespace ht::test
