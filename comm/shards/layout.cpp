#include "comm/shards/layout.hpp"

#include "runtime/error.hpp"
#include "runtime/memory.hpp"

namespace ht {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 44;  // in all
constexpr int kMaxStates = 8;
constexpr Form kForms[] = {kComputed, kStored, kGradients};

DType checked_float(ht_dtype given, const std::string& name) {
  const auto dtype = static_cast<DType>(given);
  if (!is_float(dtype))
    refuse(name, " is ", given, ", but must be HT_FLOAT32, HT_BFLOAT16 or HT_FLOAT16");
  return dtype;
}

// The boundary between blocks that is nearest to the unit's element `index`.
int64_t cut_near(const ShardLayout& layout, const ShardLayout::Unit& unit, int64_t index) {
  for (const int member : unit.parameters) {
    const ShardLayout::Parameter& parameter = layout.parameters[member];
    const int64_t within = index - parameter.position;
    if (within >= parameter.elements) continue;
    const Range block = Blocks{parameter.elements, kShardBlock}[within / kShardBlock];
    return parameter.position +
           (within - block.first < block.end() - within ? block.first : block.end());
  }
  return index;
}

void lay_out(ShardLayout& layout, ShardLayout::Unit& unit) {
  std::array<int64_t, kFormCount> next{};
  int64_t elements = 0;
  for (const int member : unit.parameters) {
    ShardLayout::Parameter& parameter = layout.parameters[member];
    parameter.position = elements;
    parameter.offsets = next;
    for (const Form form : kForms) next[form] += parameter.bytes(form, parameter.elements);
    elements += parameter.elements;
    unit.converts |= parameter.computed != parameter.stored;
    unit.offloads |= parameter.offloaded;
  }
  for (int rank = 0; rank < layout.ranks; ++rank) {
    unit.elements.add_part(cut_near(layout, unit, elements * (rank + 1) / layout.ranks) -
                           unit.elements.total());
    for (const Form form : kForms) {
      int64_t bytes = 0;
      for (const int member : unit.parameters)
        bytes += layout.parameters[member].bytes(form, layout.owned(member, rank).count);
      unit.bytes[form].add_part(bytes);
    }
  }
}

}  // namespace

int64_t ShardLayout::Parameter::bytes(Form form, int64_t count) const {
  if (form == kGradients && frozen) return 0;
  return round_up(count * size_of(dtype(form)), static_cast<int64_t>(kAlignment));
}

ShardLayout::ShardLayout(const ht_shards_desc& desc, int rank_count)
    : ranks(rank_count), states(desc.states), strategy(desc.strategy) {
  require_range("ranks", ranks, 1, HT_MAX_GROUP_SIZE);
  require_range("parameter_count", desc.parameter_count, 1, INT32_MAX);
  require_range("states", states, 0, kMaxStates);
  require_range("strategy", strategy, HT_STRATEGY_ALL, HT_STRATEGY_NOTHING);
  if (desc.parameters == nullptr) refuse("parameters is null, but it is required");
  digest = add_to_digest(digest, strategy);
  int64_t room = kMaxElements;
  for (const ht_parameter_desc& given : std::span(desc.parameters, desc.parameter_count)) {
    const auto index = static_cast<int>(parameters.size());
    const std::string name = concat("parameters[", index, "]");
    require_range(name + ".elements", given.elements, 0, room);
    require_range(name + ".unit", given.unit, 0, desc.parameter_count - 1);
    require_range(name + ".reserved", given.reserved, 0, 0);
    const DType stored = checked_float(given.dtype, name + ".dtype");
    const DType computed = given.compute_dtype == 0
                               ? stored
                               : checked_float(given.compute_dtype, name + ".compute_dtype");
    if (given.offloaded != 0 && given.frozen == 0)
      refuse(name, " is offloaded but not frozen; only a frozen parameter can stay on the host");
    room -= given.elements;
    parameters.push_back(
        {given.elements, stored, computed, given.unit, given.frozen != 0, given.offloaded != 0});
    units.resize(std::max<size_t>(units.size(), given.unit + 1));
    units[given.unit].parameters.push_back(index);
    for (const int64_t field :
         {given.elements, static_cast<int64_t>(stored), static_cast<int64_t>(computed),
          int64_t{given.unit}, int64_t{given.frozen != 0 ? 1 : 0} + (given.offloaded != 0 ? 1 : 0)})
      digest = add_to_digest(digest, field);
  }
  for (size_t index = 0; index < units.size(); ++index) {
    if (units[index].parameters.empty())
      refuse("unit ", index, " has no parameters; number the units from 0, with no gaps");
    lay_out(*this, units[index]);
  }
}

bool ShardLayout::stays_whole(int unit) const {
  return strategy == HT_STRATEGY_GRADIENTS && !keeps_all() && !units[unit].offloads;
}

int64_t ShardLayout::largest(Form form) const {
  int64_t most = 0;
  for (int unit = 0; unit < std::ssize(units); ++unit)
    if (form != kComputed || !(is_in_place(unit) || stays_whole(unit)))
      most = std::max(most, units[unit].bytes[form].total());
  return most;
}

Range ShardLayout::owned(int parameter, int rank) const {
  const Parameter& own = parameters[parameter];
  const Range part = units[own.unit].elements[rank];
  const auto within = [&](int64_t index) {
    return std::clamp<int64_t>(index - own.position, 0, own.elements);
  };
  return {within(part.first), within(part.end()) - within(part.first)};
}

Range ShardLayout::kept(int parameter, int rank) const {
  return keeps_all() ? Range{0, parameters[parameter].elements} : owned(parameter, rank);
}

Range ShardLayout::kept_bytes(int unit, Form form, int rank) const {
  const Partition& bytes = units[unit].bytes[form];
  return keeps_all() ? Range{0, bytes.total()} : bytes[rank];
}

int64_t ShardLayout::kept_offset(int parameter, Form form, int rank) const {
  const Range part = kept_bytes(parameters[parameter].unit, form, rank);
  return std::clamp<int64_t>(parameters[parameter].offsets[form] - part.first, 0, part.count);
}

int64_t ShardLayout::owned_blocks(int parameter, int rank) const {
  return parameters[parameter].frozen ? 0 : divide_up(owned(parameter, rank).count, kShardBlock);
}

ht_shards_needs ShardLayout::needs() const {
  ht_shards_needs most{.struct_size = sizeof most,
                       .whole_values = 2 * largest(kComputed),
                       .whole_gradients = 2 * largest(kGradients)};
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t values = 0, offloaded = 0, gradients = 0;
    for (int index = 0; index < std::ssize(parameters); ++index) {
      const Parameter& parameter = parameters[index];
      const int64_t count = kept(index, rank).count;
      (parameter.offloaded ? offloaded : values) += parameter.bytes(kStored, count);
      gradients += parameter.bytes(kGradients, count);
      most.scratch += owned_blocks(index, rank) * kFloatBytes;
    }
    most.values = std::max(most.values, values);
    most.offloaded = std::max(most.offloaded, offloaded);
    most.gradients = std::max(most.gradients, gradients);
  }
  most.states = states * most.gradients;
  const auto from_others = [this](const Partition& bytes) {
    return bytes.total() - bytes.total() / ranks;
  };
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    if (stays_whole(unit)) most.whole_values += units[unit].bytes[kComputed].total();
    if (!keeps_all()) most.gathered += from_others(units[unit].bytes[kComputed]);
    most.reduced += from_others(units[unit].bytes[kGradients]);
  }
  return most;
}

}  // namespace ht
