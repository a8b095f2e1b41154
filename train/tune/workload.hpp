// A logged call, made again on random values.
#pragma once

#include <functional>

#include "train/device/device.hpp"
#include "train/tune/calls.hpp"

namespace train {

struct Workload {
  std::function<void()> queue;
  Tensors outputs;
  ht_dtype dtype;
};

Workload make_workload(Device& device, const Call& call);

}  // namespace train
