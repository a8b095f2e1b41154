#include "train/device/routine.hpp"

namespace train {

Tensors Routine::run(const Tensors& inputs, const Body& body) {
  if (!device_.is_gpu()) return body(inputs);
  Recording& recording =
      recordings_.try_emplace(inputs.front().shape(), device_.id()).first->second;
  if (!recording.graph) record(recording, inputs, body);
  for (size_t i = 0; i < inputs.size(); ++i)
    if (inputs[i]) device_.copy(inputs[i], recording.inputs[i]);
  check(ht_graph_launch(recording.graph.get(), device_.stream()));
  return recording.outputs;
}

void Routine::record(Recording& recording, const Tensors& inputs, const Body& body) {
  for (const Tensor& input : inputs)
    recording.inputs.push_back(input ? recording.scratch.pool.take(input.shape(), input.dtype())
                                     : Tensor());
  ht_graph* graph = nullptr;
  check(ht_graph_begin(device_.stream()));
  device_.use_scratch(&recording.scratch);
  try {
    recording.outputs = body(recording.inputs);
  } catch (...) {
    device_.use_scratch(nullptr);
    ht_graph_end(device_.stream(), &graph);
    ht_graph_destroy(graph);
    throw;
  }
  device_.use_scratch(nullptr);
  check(ht_graph_end(device_.stream(), &graph));
  recording.graph.reset(graph);
}

}  // namespace train
