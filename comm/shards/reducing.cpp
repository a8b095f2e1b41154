// How a unit's whole gradients come to be added to their owners' sums.
#include <numeric>
#include <utility>

#include "comm/algorithms.hpp"
#include "comm/shards/shards.hpp"

namespace ht {
namespace {

Partition in_floats(const Partition& bytes) {
  Partition floats;
  for (int rank = 0; rank < bytes.size(); ++rank) floats.add_part(bytes[rank].count / kFloatBytes);
  return floats;
}

}  // namespace

Shards::Unit& Shards::unit_without_gradients(int index) {
  Unit& unit = checked_unit(index);
  if (unit.whole_gradients != nullptr)
    refuse("unit ", index, " already has whole gradients; reduce them first");
  return unit;
}

void Shards::begin_gradients(int index, Stream& stream) {
  Unit& unit = unit_without_gradients(index);
  if (agenda_) agenda_->make_room(stream);
  unit.whole_gradients = gradient_pool_.take(stream);
  stream.clear(unit.whole_gradients, layout_.units[index].bytes[kGradients].total());
}

void Shards::overwrite_gradients(int index, bool is_first, Stream& stream) {
  if (agenda_ || is_lent())
    refuse("these shards have an agenda or a lender; call ht_shards_begin_gradients");
  Unit& unit = unit_without_gradients(index);
  if (is_first && group_.size() == 1 && sum_bytes(index) > 0) {
    stream.wait(last_reduction_);
    unit.whole_gradients = unit.sums;
    return;
  }
  unit.whole_gradients = gradient_pool_.take(stream);
  // The gaps between parameters travel too. Any value will do there, but not unwritten memory.
  if (written_buffers_.insert(unit.whole_gradients).second)
    stream.clear(unit.whole_gradients, layout_.largest(kGradients));
  unit.replaces_sums = is_first;
}

Shards::Unit& Shards::unit_with_gradients(int index) {
  Unit& unit = checked_unit(index);
  if (unit.whole_gradients == nullptr)
    refuse("unit ", index, " has no whole gradients; begin them first");
  return unit;
}

void Shards::reduce_gradients(int index, int contributors, Stream& stream) {
  if (agenda_) refuse("these shards have an agenda; call ht_shards_offer_gradients");
  require_range("contributors", contributors, 1, group_.size());
  Unit& unit = unit_with_gradients(index);
  group_.check_usable(stream);
  if (unit.whole_gradients == unit.sums && sum_bytes(index) > 0) {
    unit.whole_gradients = nullptr;
    last_reduction_ = stream.record();
    return mark_used(index, {});
  }
  std::vector<int> ranks(contributors);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (group_.rank() < contributors)
    unit.offered.push_back(std::exchange(unit.whole_gradients, nullptr));
  else
    gradient_pool_.give_back(std::exchange(unit.whole_gradients, nullptr), stream.record());
  reduce(index, ranks, {}, stream);
}

void Shards::offer_gradients(int index, const uint8_t* used, Stream& stream) {
  if (!agenda_) refuse("these shards have no agenda; call ht_shards_reduce_gradients");
  Unit& unit = unit_with_gradients(index);
  group_.check_usable(stream);
  Motion offer{key_, digest(), index, kGradients};
  const std::vector<int>& members = layout_.units[index].parameters;
  for (int64_t place = 0; used != nullptr && place < std::ssize(members); ++place)
    if (used[place] == 0 && !layout_.parameters[members[place]].frozen)
      offer.unused.push_back(place);
  unit.offered.push_back(std::exchange(unit.whole_gradients, nullptr));
  // The vote that takes the offer may be called on another stream.
  transfers_.wait(stream.record());
  const bool gather_follows = !layout_.keeps_all() && !layout_.stays_whole(index);
  agenda_->offer(std::move(offer), !gather_follows, stream);
}

void Shards::mark_used(int index, const std::vector<int64_t>& unused) {
  const std::vector<int>& members = layout_.units[index].parameters;
  units_[index].has_new_sums = true;
  for (int64_t place = 0; place < std::ssize(members); ++place)
    if (!layout_.parameters[members[place]].frozen)
      is_used_[members[place]] |= std::ranges::binary_search(unused, place) ? 0 : 1;
}

void Shards::reduce(int index, const std::vector<int>& contributors,
                    const std::vector<int64_t>& unused, Stream& stream) {
  Unit& unit = units_[index];
  const ShardLayout::Unit& cuts = layout_.units[index];
  const int rank = group_.rank();
  if (unit.sums == nullptr) unit.sums = borrow(index, HT_SHARD_GRADIENT, sum_bytes(index));
  mark_used(index, unused);
  const bool adds = !std::exchange(unit.replaces_sums, false);

  const bool contributes = std::ranges::binary_search(contributors, rank);
  const int64_t owned_offset =
      cuts.bytes[kGradients][rank].first - layout_.kept_bytes(index, kGradients, rank).first;
  const Split split{DType::f32, contributes ? unit.offered.front() : nullptr,
                    unit.sums + owned_offset, in_floats(cuts.bytes[kGradients])};
  // One GPU adds on the caller's stream, so that a whole step can be one graph.
  const bool is_lone_gpu = group_.size() == 1 && stream.is_gpu();
  Stream& adder = is_lone_gpu ? stream : transfers_;
  adder.wait(is_lone_gpu ? last_reduction_ : stream.record());
  last_reduction_ = group_.enqueue(
      adder,
      Signature{concat(adds ? "the" : "the first", " reduction of unit ", index, " from ",
                       contributors.size(), " ranks"),
                digest()},
      {split.own(rank)}, [split, contributors, adds](Channel& channel) {
        reduce_to_owners(channel, {&split, 1},
                         {.kind = HT_REDUCE_SUM, .accumulates = adds, .only = contributors});
      });
  if (!contributes) return;
  gradient_pool_.give_back(split.whole, last_reduction_);
  unit.offered.pop_front();
}

void Shards::share_sums(Stream& stream) {
  std::vector<Split> splits;
  std::vector<Bytes> outputs;
  for (size_t index = 0; index < units_.size(); ++index) {
    if (!units_[index].has_new_sums) continue;
    splits.push_back(Split::in_place(DType::u8, units_[index].sums,
                                     layout_.units[index].bytes[kGradients], group_.rank()));
    outputs.push_back(splits.back().all());
  }
  if (splits.empty()) return;
  last_reduction_ = group_.enqueue(stream, Signature{"the sharing of the gradients", digest()},
                                   std::move(outputs),
                                   [splits](Channel& channel) { gather_parts(channel, splits); });
}

void Shards::finish_gradients(uint8_t* used, Stream& stream) {
  for (size_t index = 0; index < units_.size(); ++index)
    if (!units_[index].offered.empty())
      refuse("the gradients of unit ", index, " are not added yet; settle the agenda first");
  group_.check_usable(stream);
  stream.wait(last_reduction_);
  if (layout_.keeps_all() && group_.size() > 1) share_sums(stream);
  if (used != nullptr) std::ranges::copy(is_used_, used);
  std::ranges::fill(is_used_, 0);
  for (int index = 0; index < std::ssize(units_); ++index) {
    units_[index].has_new_sums = false;
    if (is_lent() && std::exchange(units_[index].sums, nullptr) != nullptr)
      lender_.take_back(lender_.context, index, HT_SHARD_GRADIENT);
  }
  if (is_lent()) gradient_pool_.trim();
}

void Shards::zero_gradients(Stream& stream) {
  stream.wait(last_reduction_);
  for (int unit = 0; unit < std::ssize(units_); ++unit)
    if (units_[unit].sums != nullptr) stream.clear(units_[unit].sums, sum_bytes(unit));
}

void Shards::gradient_norm(const ht_tensor* scale, const ht_tensor* norm, Stream& stream) {
  if (is_lent()) refuse("these shards have a lender, which has the gradients; call ht_shards_norm");
  std::vector<const void*> arrays(layout_.parameters.size());
  for (int index = 0; index < std::ssize(arrays); ++index)
    if (!layout_.parameters[index].frozen) arrays[index] = local(index, HT_SHARD_GRADIENT);
  stream.wait(last_reduction_);
  norm_.take(arrays, scale, norm, stream);
}

void Shards::norm_of(const void* const* arrays, const ht_tensor* norm, Stream& stream) {
  if (arrays == nullptr) refuse("arrays is null, but it is required");
  norm_.take({arrays, layout_.parameters.size()}, nullptr, norm, stream);
}

}  // namespace ht
