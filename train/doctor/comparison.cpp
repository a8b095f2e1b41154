#include "train/doctor/comparison.hpp"

#include <cmath>

namespace train {

Results download_all(Device& device, const Tensors& outputs) {
  Results all;
  all.reserve(outputs.size());
  for (const Tensor& output : outputs) all.push_back(device.download(output));
  return all;
}

double worst_error(const Results& found, const Results& expected, double floor) {
  double worst = 0;
  for (size_t output = 0; output < found.size(); ++output) {
    double error = 0, size = 0;
    for (size_t i = 0; i < found[output].size(); ++i) {
      error += std::pow(double{found[output][i]} - expected[output][i], 2);
      size += std::pow(expected[output][i], 2);
    }
    if (std::isnan(error)) return error;
    size = std::max(size, floor * floor * static_cast<double>(found[output].size()));
    worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

}  // namespace train
