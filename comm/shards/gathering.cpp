// How a unit's values become whole.
#include <numeric>

#include "comm/algorithms.hpp"
#include "comm/shards/shards.hpp"

namespace ht {

std::byte* Shards::staging() {
  if (staging_) return staging_.get();
  int64_t most = 0;
  for (const ShardLayout::Unit& unit : layout_.units)
    for (const Form form : {kComputed, kStored})
      if (!unit.is_plain(form)) most = std::max(most, unit.bytes[form][group_.rank()].count);
  staging_ = allocator_.allocate(most);
  return staging_.get();
}

void Shards::gather(int index, Form form, const std::vector<int>& askers, Stream& stream) {
  const ShardLayout::Unit& unit = layout_.units[index];
  const bool asks = std::ranges::binary_search(askers, group_.rank());
  Split split{DType::u8, asks ? destination_ : nullptr, values_->of_unit(index), unit.bytes[form]};
  if (!unit.is_plain(form)) split.part = asks ? split.place_of(group_.rank()).data() : staging();
  transfers_.wait(stream.record());
  if (!unit.is_plain(form)) values_->pack(index, form, split.part, transfers_);
  Signature signature{concat("the gather of unit ", index), add_to_digest(digest(), form)};
  last_gather_ = group_.enqueue(
      transfers_, std::move(signature),
      std::vector<Bytes>(asks ? 1 : 0, asks ? split.all() : Bytes()),
      [split, askers](Channel& channel) { gather_parts_at(channel, split, askers); });
}

Marker Shards::fetch(int unit, Form form, std::byte* to, Stream& stream) {
  destination_ = to;
  if (layout_.keeps_all()) {
    transfers_.wait(stream.record());
    values_->pack(unit, form, to, transfers_);
    last_gather_ = transfers_.record();
  } else if (agenda_) {
    agenda_->request({key_, digest(), unit, form}, stream);
  } else {
    std::vector<int> everyone(group_.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    gather(unit, form, everyone, stream);
  }
  return last_gather_;
}

void Shards::prefetch(int index, Stream& stream) {
  Unit& unit = checked_unit(index);
  if (unit.presence == Presence::expiring) unit.presence = Presence::prefetched;
  if (unit.presence != Presence::absent) return;
  if (layout_.is_in_place(index)) {
    unit.whole_values = values_->of_unit(index);
    unit.gathered = stream.record();
  } else {
    group_.check_usable(stream);
    const int64_t bytes = layout_.units[index].bytes[kComputed].total();
    unit.whole_values =
        is_lent() ? borrow(index, HT_SHARD_VALUE, bytes) : pool_of(unit).take(transfers_);
    unit.gathered = fetch(index, kComputed, unit.whole_values, stream);
  }
  unit.presence = Presence::prefetched;
}

void Shards::acquire(int index, Stream& stream) {
  prefetch(index, stream);
  stream.wait(units_[index].gathered);
  units_[index].presence = Presence::acquired;
}

void Shards::release(int index, Stream& stream) {
  Unit& unit = checked_unit(index);
  if (unit.presence != Presence::prefetched && unit.presence != Presence::acquired)
    refuse("unit ", index, " is neither prefetched nor acquired, so it cannot be released");
  // A prefetch that nobody used may still be reading the values that the stream will write next.
  if (unit.presence == Presence::prefetched) stream.wait(unit.gathered);
  if (!layout_.is_in_place(index)) unit.released = stream.record();
  unit.presence = Presence::expiring;
  if (!layout_.stays_whole(index)) drop_values(index);
}

void Shards::expire(Stream& stream) {
  for (int index = 0; index < std::ssize(units_); ++index) {
    if (units_[index].presence != Presence::expiring) continue;
    stream.wait(units_[index].released);
    drop_values(index);
  }
}

void Shards::drop_values(int index) {
  Unit& unit = units_[index];
  unit.presence = Presence::absent;
  if (layout_.is_in_place(index)) return;
  if (is_lent())
    lender_.take_back(lender_.context, index, HT_SHARD_VALUE);
  else
    pool_of(unit).give_back(unit.whole_values, unit.released);
}

void Shards::copy(int index, void* data, size_t bytes, Stream& stream) {
  checked_unit(index);
  const auto needed = static_cast<size_t>(layout_.units[index].bytes[kStored].total());
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (bytes < needed || (needed > 0 && data == nullptr) || address % kAlignment != 0)
    refuse("data has ", bytes, " bytes at address ", address, ", but unit ", index, " needs ",
           needed, ", aligned to ", kAlignment);
  group_.check_usable(stream);
  stream.wait(fetch(index, kStored, static_cast<std::byte*>(data), stream));
}

}  // namespace ht
