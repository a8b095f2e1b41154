// A computation that is run many times. On a lone GPU, its second run with inputs of some size is
// recorded as a graph, and later ones cost the host one launch. The first lets libraries start up.
// With more ranks it holds collectives, which no graph can.
#pragma once

#include <functional>

#include "train/device/device.hpp"

namespace train {

class Routine {
 public:
  // Must not upload, download or sync. Any other tensor that it uses must keep its address.
  using Body = std::function<Tensors(const Tensors& inputs)>;

  explicit Routine(Device& device) : device_(device), scratch_(device.id()) {}
  ~Routine() { ht_stream_sync(device_.stream()); }
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;

  // The first input's shape and the variant must settle the work. The next run overwrites the
  // outputs.
  Tensors run(const Tensors& inputs, int variant, const Body& body);

 private:
  struct Recording {
    Tensors inputs, outputs;
    std::unique_ptr<ht_graph, decltype(&ht_graph_destroy)> graph{nullptr, ht_graph_destroy};
  };

  Tensors run_in_scratch(const Tensors& inputs, const Body& body);
  void record(Recording& recording, const Tensors& inputs, const Body& body);

  Device& device_;
  Scratch scratch_;  // apart from the device's, since a launch writes all of it
  std::map<std::pair<Shape, int>, Recording> recordings_;
};

}  // namespace train
