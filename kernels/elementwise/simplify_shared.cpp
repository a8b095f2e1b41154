#include <cstdlib>

#include "kernels/elementwise/elementwise.hpp"

namespace ht {

void Elementwise::simplify() {
  constexpr int kLast = HT_MAX_RANK - 1;
  const auto for_each_view = [this](const auto& action) {
    for (View& input : inputs) action(input);
    action(output);
  };
  for_each_view([](View& view) {
    for (; view.rank < HT_MAX_RANK; ++view.rank) view.shape[view.rank] = 1;
  });
  const auto key = [&](int dim) {
    return output.shape[dim] == 1 ? INT64_MAX : std::abs(output.strides[dim]);
  };
  const auto sort = [&] {
    for (int dim = 1; dim <= kLast; ++dim)
      for (int at = dim; at > 0 && key(at - 1) < key(at); --at)
        for_each_view([at](View& view) { view = view.transposed(at - 1, at); });
  };
  sort();
  for (int outer = 0; outer < kLast; ++outer) {
    const int inner = outer + 1;
    bool merges = true;
    for_each_view([&](const View& view) {
      merges = merges && view.strides[outer] == view.strides[inner] * view.shape[inner];
    });
    if (merges)
      for_each_view([&](View& view) {
        view.shape[inner] *= view.shape[outer];
        view.shape[outer] = 1;
      });
  }
  sort();
}

}  // namespace ht
