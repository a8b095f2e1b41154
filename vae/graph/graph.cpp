#include "vae/graph/graph.hpp"

namespace ht::vae {

std::vector<Need> Graph::needs(Value value, Band band, const Stream& stream) const {
  const Node& node = nodes[value];
  if (node.op->reach) return node.op->reach(band, stream);
  std::vector<Need> all;
  all.reserve(node.inputs.size());
  for (const Value input : node.inputs)
    all.push_back({static_cast<int>(all.size()),
                   {band.frame, nodes[input].role == Role::pooled ? Range{0, 1} : band.rows}});
  return all;
}

Value Graph::anchor(Value effect) const {
  Value value = effect;
  while (!is_stored(nodes[value].role)) {
    if (nodes[value].inputs.empty()) return kNoValue;
    value = nodes[value].inputs.front();
  }
  return value;
}

}  // namespace ht::vae
