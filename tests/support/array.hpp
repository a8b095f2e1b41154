// Values on the host, in fp64: what tests write to tensors, read back and compute references on.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/support/dtype.hpp"

namespace ht::test {

using Shape = std::vector<int64_t>;

int64_t count_elements(const Shape& shape);
std::string to_string(const Shape& shape);

struct Array {
  Shape shape;
  std::vector<double> values;  // last dimension fastest
  ht_dtype dtype = 0;          // that the values are rounded to; 0 if none, or if absent

  Array() = default;
  explicit Array(Shape dims, double value = 0);
  Array(Shape dims, std::vector<double> elements);

  // A default-made array stands for an absent operand.
  explicit operator bool() const { return !shape.empty() || !values.empty(); }
  int64_t size() const { return static_cast<int64_t>(values.size()); }

  // Takes one index for each dimension.
  template <class... Index>
  double& operator()(Index... index) {
    return values[offset(index...)];
  }
  template <class... Index>
  const double& operator()(Index... index) const {
    return values[offset(index...)];
  }

  // These leave an absent array absent.
  Array rounded(ht_dtype to) const;
  Array sliced(int dim, int64_t first, int64_t count) const;
  Array broadcast_to(const Shape& target) const;
  Array mapped(const std::function<double(double)>& function) const;

  // Adds `part` to the slice of its size that starts at `first` along `dim`.
  void add(const Array& part, int dim = 0, int64_t first = 0);

 private:
  template <class... Index>
  int64_t offset(Index... index) const {
    int64_t flat = 0;
    size_t dim = 0;
    ((flat = flat * shape[dim++] + index), ...);
    return flat;
  }
};

// An op's outputs and gradients, by name.
using Results = std::map<std::string, Array>;

// The offset of each element of a strided view, in reading order.
std::vector<int64_t> element_offsets(const Shape& shape, const Shape& strides);
Shape dense_strides(const Shape& shape);

}  // namespace ht::test
