#include "comm/shard_layout.hpp"

#include "runtime/error.hpp"
#include "runtime/memory.hpp"

namespace ht {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 44;  // in all
constexpr auto kPadding = static_cast<int64_t>(kAlignment);

struct Offsets {
  int64_t value = 0, gradient = 0;
};

// Where element `index` of the parameter lies; for its end, where the next parameter starts.
Offsets offsets_at(const ShardLayout::Parameter& parameter, int64_t index) {
  return {parameter.value_offset + round_up(index * size_of(parameter.dtype), kPadding),
          parameter.gradient_offset + (parameter.frozen ? 0 : round_up(index, kPadding / 4))};
}

// The boundary between blocks that is nearest to the unit's element `index`.
Offsets cut_near(const ShardLayout& layout, const ShardLayout::Unit& unit, int64_t index) {
  Offsets cut;
  for (const int member : unit.parameters) {
    const ShardLayout::Parameter& parameter = layout.parameters[member];
    if (index < parameter.elements) {
      const Range block = Blocks{parameter.elements, kShardBlock}[index / kShardBlock];
      return offsets_at(parameter,
                        index - block.first < block.end() - index ? block.first : block.end());
    }
    index -= parameter.elements;
    cut = offsets_at(parameter, parameter.elements);
  }
  return cut;
}

void lay_out(ShardLayout& layout, ShardLayout::Unit& unit, int ranks) {
  Offsets next;
  int64_t elements = 0;
  for (const int member : unit.parameters) {
    ShardLayout::Parameter& parameter = layout.parameters[member];
    parameter.value_offset = next.value;
    parameter.gradient_offset = next.gradient;
    next = offsets_at(parameter, parameter.elements);
    elements += parameter.elements;
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const Offsets end = cut_near(layout, unit, elements * (rank + 1) / ranks);
    unit.values.add_part(end.value - unit.values.total());
    unit.gradients.add_part(end.gradient - unit.gradients.total());
  }
}

}  // namespace

ShardLayout::ShardLayout(std::span<const ht_parameter_desc> descs, int ranks) {
  int64_t room = kMaxElements;
  for (const ht_parameter_desc& desc : descs) {
    const auto index = static_cast<int>(parameters.size());
    const std::string name = concat("parameters[", index, "]");
    const auto dtype = static_cast<DType>(desc.dtype);
    require_range(name + ".elements", desc.elements, 0, room);
    require_range(name + ".unit", desc.unit, 0, static_cast<int64_t>(descs.size()) - 1);
    require_range(name + ".reserved", desc.reserved, 0, 0);
    if (!is_float(dtype))
      refuse(name, ".dtype is ", desc.dtype, ", but must be HT_FLOAT32, HT_BFLOAT16 or HT_FLOAT16");
    room -= desc.elements;
    parameters.push_back({desc.elements, dtype, desc.unit, desc.frozen != 0});
    units.resize(std::max<size_t>(units.size(), desc.unit + 1));
    units[desc.unit].parameters.push_back(index);
    for (const int64_t field : {desc.elements, int64_t{desc.dtype}, int64_t{desc.unit},
                                int64_t{desc.frozen != 0 ? 1 : 0}})
      digest = add_to_digest(digest, field);
  }
  for (size_t index = 0; index < units.size(); ++index) {
    if (units[index].parameters.empty())
      refuse("unit ", index, " has no parameters; number the units from 0, with no gaps");
    lay_out(*this, units[index], ranks);
  }
}

Range ShardLayout::owned(int parameter, int rank) const {
  const Parameter& own = parameters[parameter];
  const Range bytes = units[own.unit].values[rank];
  const auto element_at = [&](int64_t byte) {
    return std::clamp<int64_t>((byte - own.value_offset) / size_of(own.dtype), 0, own.elements);
  };
  return {element_at(bytes.first), element_at(bytes.end()) - element_at(bytes.first)};
}

}  // namespace ht
