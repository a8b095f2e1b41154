// A computation that is run many times. On a GPU it is recorded as a graph, once for each size of
// its inputs, and then costs the host one launch.
#pragma once

#include <functional>

#include "train/device/device.hpp"

namespace train {

class Routine {
 public:
  // Must not upload, download or sync. Any other tensor that it uses must keep its address.
  using Body = std::function<Tensors(const Tensors& inputs)>;

  explicit Routine(Device& device) : device_(device) {}
  ~Routine() { ht_stream_sync(device_.stream()); }
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;

  // The first input's shape must settle the work. The next run overwrites the outputs.
  Tensors run(const Tensors& inputs, const Body& body);

 private:
  struct Recording {
    explicit Recording(ht_device device) : scratch(device) {}
    Scratch scratch;  // its own, since every launch writes all of it
    Tensors inputs, outputs;
    std::unique_ptr<ht_graph, decltype(&ht_graph_destroy)> graph{nullptr, ht_graph_destroy};
  };

  void record(Recording& recording, const Tensors& inputs, const Body& body);

  Device& device_;
  std::map<Shape, Recording> recordings_;
};

}  // namespace train
