#include "train/device/routine.hpp"

namespace train {

Tensors Routine::run(const Tensors& inputs, int variant, const Body& body) {
  if (!device_.is_gpu() || device_.ranks() > 1) return body(inputs);
  const auto [entry, is_new] = recordings_.try_emplace({inputs.front().shape(), variant});
  // A short last microbatch fits in the memory of the whole ones.
  if (recordings_.begin()->first.first != recordings_.rbegin()->first.first)
    scratch_.pool.lend_larger();
  if (is_new) return run_in_scratch(inputs, body);
  Recording& recording = entry->second;
  if (!recording.graph) record(recording, inputs, body);
  for (size_t i = 0; i < inputs.size(); ++i)
    if (inputs[i]) device_.copy(inputs[i], recording.inputs[i]);
  check(ht_graph_launch(recording.graph.get(), device_.stream()));
  return recording.outputs;
}

Tensors Routine::run_in_scratch(const Tensors& inputs, const Body& body) {
  const auto restore = [](Device* device) { device->use_scratch(nullptr); };
  const std::unique_ptr<Device, decltype(restore)> switched(&device_);
  device_.use_scratch(&scratch_);
  return body(inputs);
}

void Routine::record(Recording& recording, const Tensors& inputs, const Body& body) {
  for (const Tensor& input : inputs)
    recording.inputs.push_back(input ? scratch_.pool.take(input.shape(), input.dtype()) : Tensor());
  ht_graph* graph = nullptr;
  check(ht_graph_begin(device_.stream()));
  try {
    recording.outputs = run_in_scratch(recording.inputs, body);
  } catch (...) {
    ht_graph_end(device_.stream(), &graph);
    ht_graph_destroy(graph);
    throw;
  }
  check(ht_graph_end(device_.stream(), &graph));
  recording.graph.reset(graph);
}

}  // namespace train
