#include "comm/shards.hpp"

#include <utility>

#include "comm/algorithms.hpp"
#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"
#include "runtime/operands.hpp"

namespace ht {
namespace {

constexpr int kMaxStates = 8;
constexpr int64_t kFloatBytes = sizeof(float);

std::span<const ht_parameter_desc> parameters_of(const ht_shards_desc& desc) {
  require_range("parameter_count", desc.parameter_count, 1, INT32_MAX);
  require_range("states", desc.states, 0, kMaxStates);
  if (desc.parameters == nullptr) refuse("parameters is null, but it is required");
  return {desc.parameters, static_cast<size_t>(desc.parameter_count)};
}

int64_t largest(const ShardLayout& layout, Partition ShardLayout::Unit::*array) {
  int64_t most = 0;
  for (const ShardLayout::Unit& unit : layout.units) most = std::max(most, (unit.*array).total());
  return most;
}

// Transfers are copies and short sums: a team of threads would only take cores from the kernels.
ht_stream_desc single_threaded(ht_stream_desc desc) {
  desc.threads = 1;
  desc.cuda_stream = nullptr;
  desc.immediate = 0;
  return desc;
}

}  // namespace

Shards::Shards(const ht_shards_desc& desc, const Group& group, const Stream& stream)
    : group_(group),
      layout_(parameters_of(desc), group.size()),
      states_(desc.states),
      allocator_(stream.device(), desc.allocator),
      value_pool_(allocator_, largest(layout_, &ShardLayout::Unit::values)),
      gradient_pool_(allocator_, largest(layout_, &ShardLayout::Unit::gradients) * kFloatBytes),
      transfers_(single_threaded(stream.desc())) {
  group.check_usable(transfers_);
  const auto value_bytes = [&](int unit) { return layout_.units[unit].values[group.rank()].count; };
  const auto float_bytes = [&](int unit) {
    return local_float_count(unit) * (1 + states_) * kFloatBytes;
  };
  for (int unit = 0; unit < std::ssize(layout_.units); ++unit)
    units_.push_back(
        {allocator_.allocate(value_bytes(unit)), allocator_.allocate(float_bytes(unit))});
  lay_out_norm();
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    transfers_.clear(units_[unit].local_values.get(), value_bytes(unit));
    transfers_.clear(units_[unit].local_floats.get(), float_bytes(unit));
  }
  transfers_.record().sync();
}

Shards::~Shards() { last_norm_.sync_quietly(); }

int64_t Shards::local_float_count(int unit) const {
  return layout_.units[unit].gradients[group_.rank()].count;
}

const ShardLayout::Parameter& Shards::checked_parameter(int parameter, ht_shard_array array) const {
  require_range("parameter", parameter, 0, std::ssize(layout_.parameters) - 1);
  require_range("array", array, HT_SHARD_VALUE, HT_SHARD_GRADIENT + states_);
  if (array != HT_SHARD_VALUE && layout_.parameters[parameter].frozen)
    refuse("parameter ", parameter, " is frozen, so it has no gradient and no state");
  return layout_.parameters[parameter];
}

Shards::Unit& Shards::checked_unit(int unit) {
  require_range("unit", unit, 0, std::ssize(units_) - 1);
  return units_[unit];
}

Range Shards::range(int parameter, int rank) const {
  checked_parameter(parameter, HT_SHARD_VALUE);
  require_range("rank", rank, 0, group_.size() - 1);
  return layout_.owned(parameter, rank);
}

std::byte* Shards::local(int parameter, ht_shard_array array) const {
  const ShardLayout::Parameter& own = checked_parameter(parameter, array);
  const ShardLayout::Unit& cuts = layout_.units[own.unit];
  const auto within = [](int64_t offset, Range part) {
    return std::clamp<int64_t>(offset - part.first, 0, part.count);
  };
  if (array == HT_SHARD_VALUE)
    return units_[own.unit].local_values.get() +
           within(own.value_offset, cuts.values[group_.rank()]);
  const Range part = cuts.gradients[group_.rank()];
  const int64_t index =
      (array - HT_SHARD_GRADIENT) * part.count + within(own.gradient_offset, part);
  return units_[own.unit].local_floats.get() + index * kFloatBytes;
}

std::byte* Shards::whole(int parameter, ht_shard_array array) const {
  require_range("array", array, HT_SHARD_VALUE, HT_SHARD_GRADIENT);
  const ShardLayout::Parameter& own = checked_parameter(parameter, array);
  const Unit& unit = units_[own.unit];
  if (array == HT_SHARD_VALUE) {
    if (!unit.acquired)
      refuse("parameter ", parameter, " is not whole; acquire its unit, ", own.unit, ", first");
    return unit.whole_values + own.value_offset;
  }
  if (unit.whole_gradients == nullptr)
    refuse("parameter ", parameter, " has no whole gradient; begin those of its unit, ", own.unit,
           ", first");
  return unit.whole_gradients + own.gradient_offset * kFloatBytes;
}

void Shards::prefetch(int index, Stream& stream) {
  Unit& unit = checked_unit(index);
  if (unit.whole_values != nullptr) return;
  std::byte* part = unit.local_values.get();
  if (group_.size() == 1) {
    unit.whole_values = part;
    unit.gathered = stream.record();
    return;
  }
  group_.check_usable(stream);
  const Split split{DType::u8, value_pool_.take(transfers_), part, layout_.units[index].values};
  transfers_.wait(stream.record());
  unit.gathered =
      group_.enqueue(transfers_, Signature{concat("the gather of unit ", index), layout_.digest},
                     {split.all()}, [split](Channel& channel) {
                       gather_parts(channel, {&split, 1});
                     });
  unit.whole_values = split.whole;
}

void Shards::acquire(int index, Stream& stream) {
  prefetch(index, stream);
  stream.wait(units_[index].gathered);
  units_[index].acquired = true;
}

void Shards::release(int index, Stream& stream) {
  Unit& unit = checked_unit(index);
  if (unit.whole_values == nullptr)
    refuse("unit ", index, " is neither prefetched nor acquired, so it cannot be released");
  // A prefetch that nobody used may still be reading the values that the stream will write next.
  if (!unit.acquired) stream.wait(unit.gathered);
  if (group_.size() > 1) value_pool_.give_back(unit.whole_values, stream.record());
  unit.whole_values = nullptr;
  unit.acquired = false;
}

void Shards::begin_gradients(int index, Stream& stream) {
  Unit& unit = checked_unit(index);
  if (unit.whole_gradients != nullptr)
    refuse("unit ", index, " already has whole gradients; reduce them first");
  unit.whole_gradients = gradient_pool_.take(stream);
  const int64_t bytes = layout_.units[index].gradients.total() * kFloatBytes;
  stream.clear(unit.whole_gradients, bytes);
}

void Shards::reduce_gradients(int index, int contributors, Stream& stream) {
  Unit& unit = checked_unit(index);
  require_range("contributors", contributors, 1, group_.size());
  if (unit.whole_gradients == nullptr)
    refuse("unit ", index, " has no whole gradients; begin them first");
  group_.check_usable(stream);
  const Split split{DType::f32, unit.whole_gradients, unit.local_floats.get(),
                    layout_.units[index].gradients};
  // One GPU adds on the caller's stream, so that a whole step can be one graph.
  const bool is_lone_gpu = group_.size() == 1 && stream.is_gpu();
  is_lone_gpu ? stream.wait(last_reduction_) : transfers_.wait(stream.record());
  last_reduction_ = group_.enqueue(
      is_lone_gpu ? stream : transfers_,
      Signature{concat("the reduction of unit ", index, " from ", contributors, " ranks"),
                layout_.digest},
      {split.own(group_.rank())}, [split, contributors](Channel& channel) {
        reduce_to_owners(channel, {&split, 1}, {HT_SUM, contributors, true});
      });
  gradient_pool_.give_back(std::exchange(unit.whole_gradients, nullptr), last_reduction_);
}

void Shards::zero_gradients(Stream& stream) {
  stream.wait(last_reduction_);
  for (int unit = 0; unit < std::ssize(units_); ++unit)
    stream.clear(units_[unit].local_floats.get(), local_float_count(unit) * kFloatBytes);
}

void Shards::lay_out_norm() {
  const auto blocks_of = [this](int parameter, int rank) {
    if (layout_.parameters[parameter].frozen) return int64_t{0};
    return divide_up(layout_.owned(parameter, rank).count, kShardBlock);
  };
  std::vector<Partition> by_unit;
  for (const ShardLayout::Unit& unit : layout_.units) {
    Partition& by_rank = by_unit.emplace_back();
    for (int rank = 0; rank < group_.size(); ++rank) {
      int64_t blocks = 0;
      for (const int parameter : unit.parameters) blocks += blocks_of(parameter, rank);
      by_rank.add_part(blocks);
    }
    block_count_ += by_rank.total();
  }
  block_sums_ = allocator_.allocate(block_count_ * kFloatBytes);

  std::byte* unit_sums = block_sums_.get();
  for (size_t unit = 0; unit < by_unit.size(); ++unit) {
    const Split& split = sums_by_unit_.emplace_back(
        Split::in_place(DType::f32, unit_sums, by_unit[unit], group_.rank()));
    unit_sums += split.all().size();
    auto* sums = reinterpret_cast<float*>(split.part);
    for (const int parameter : layout_.units[unit].parameters) {
      if (blocks_of(parameter, group_.rank()) == 0) continue;
      own_blocks_.arrays.push_back({reinterpret_cast<float*>(local(parameter, HT_SHARD_GRADIENT)),
                                    layout_.owned(parameter, group_.rank()).count, sums});
      sums += blocks_of(parameter, group_.rank());
    }
  }
}

void Shards::gradient_norm(const ht_tensor* given_scale, const ht_tensor* given_norm,
                           Stream& stream) {
  Operands operands(stream.device());
  const View scale = operands.optional_input(given_scale, "scale");
  const View norm = operands.output(given_norm, "norm");
  require_scalar(scale, DType::f32);
  require_scalar(norm, DType::f32);
  operands.check_memory();
  group_.check_usable(stream);
  const auto queue = [&stream](auto op) {
    stream.launch([plan = plan_on(stream, std::move(op))] { plan.run(nullptr); });
  };
  stream.wait(last_reduction_);
  stream.wait(last_norm_);
  queue(own_blocks_);
  group_.enqueue(stream, Signature{"the gradient norm", layout_.digest},
                 {bytes_of(block_sums_.get(), DType::f32, {0, block_count_})},
                 [this](Channel& channel) { gather_parts(channel, sums_by_unit_); });
  queue(Root{reinterpret_cast<float*>(block_sums_.get()), block_count_, scale, norm});
  last_norm_ = stream.record();
}

}  // namespace ht
