#include "tests/support/compare.hpp"

#include <cmath>

namespace ht::test {
namespace {

template <class Agree>
testing::AssertionResult all_agree(const Array& actual, const Array& expected, const Agree& agree) {
  if (actual.shape != expected.shape || actual.size() != expected.size())
    return testing::AssertionFailure()
           << "the shape is " << to_string(actual.shape) << ", not " << to_string(expected.shape);
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < actual.size(); ++i)
    if (!agree(actual.values[i], expected.values[i]) && wrong++ == 0) first = i;
  if (wrong == 0) return testing::AssertionSuccess();

  Shape index = dense_strides(actual.shape);
  for (size_t dim = 0; dim < index.size(); ++dim)
    index[dim] = first / index[dim] % actual.shape[dim];
  return testing::AssertionFailure() << wrong << " elements of " << to_string(actual.shape)
                                     << " are wrong; " << to_string(index) << " is "
                                     << actual.values[first] << ", not " << expected.values[first];
}

}  // namespace

testing::AssertionResult is_close(const Array& actual, const Array& expected, double limit) {
  double error = 0;
  double norm = 0;
  const auto comparable = all_agree(actual, expected, [&](double got, double wanted) {
    if (!std::isfinite(got) || !std::isfinite(wanted)) return got == wanted;
    error += (got - wanted) * (got - wanted);
    norm += wanted * wanted;
    return true;
  });
  if (!comparable || error <= limit * limit * norm) return comparable;
  return testing::AssertionFailure() << "the relative L2 error over " << to_string(actual.shape)
                                     << " is " << std::sqrt(error / norm) << ", above " << limit;
}

testing::AssertionResult is_within(const Array& actual, const Array& expected, double limit) {
  return all_agree(actual, expected, [limit](double got, double wanted) {
    return got == wanted || std::abs(got - wanted) <= limit;
  });
}

testing::AssertionResult has_same_bits(const Array& actual, const Array& expected) {
  return all_agree(actual, expected, [](double got, double wanted) {
    return got == wanted && std::signbit(got) == std::signbit(wanted);
  });
}

}  // namespace ht::test
