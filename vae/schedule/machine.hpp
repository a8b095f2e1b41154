// Rough speeds, which only have to rank schedules. They change no bit of a forward result.
#pragma once

#include "vae/graph/graph.hpp"

namespace ht::vae {

// Each is a second's worth.
struct Machine {
  double multiply_adds, bytes, weights, spilled_bytes, ops;
  double winograd_gain;
  int64_t largest_band;  // in bytes; larger ones run no faster

  static Machine cpu(int64_t threads) {
    const auto cores = static_cast<double>(threads);
    return {40e9 * cores, 5e9 * cores, 0.25e9 * cores, 3e9, 50e3, 3, threads << 25};
  }
  static Machine gpu(DType dtype) {
    return {dtype == DType::f32 ? 15e12 : 100e12, 1e12, 100e9, 20e9, 100e3, 1, int64_t{1} << 29};
  }

  double seconds_a_row(const Node& node) const {
    const Op& op = *node.op;
    return op.multiply_adds * static_cast<double>(node.extent.columns) /
               (multiply_adds * (op.suits_winograd ? winograd_gain : 1)) +
           2 * static_cast<double>(node.extent.row_bytes()) / bytes;
  }
  double seconds(const Node& node, int64_t rows) const {
    return static_cast<double>(rows) * seconds_a_row(node) +
           static_cast<double>(node.op->weights) / weights + 1 / ops;
  }
};

}  // namespace ht::vae
