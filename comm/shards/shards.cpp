#include "comm/shards/shards.hpp"

#include <sys/mman.h>

#include "runtime/error.hpp"

namespace ht {
namespace {

// Transfers are copies and short sums: a team of threads would only take cores from the kernels.
ht_stream_desc single_threaded(ht_stream_desc desc) {
  desc.threads = 1;
  desc.cuda_stream = nullptr;
  desc.immediate = 0;
  return desc;
}

ht_lender checked_lender(const ht_lender* lender) {
  if (lender == nullptr) return {};
  if (lender->lend == nullptr || lender->take_back == nullptr)
    refuse("lender lacks a callback; set both lend and take_back, or pass no lender");
  return *lender;
}

// Lent memory is fresh each time, and small pages would cost more to fault in than to fill.
void prefer_huge_pages(std::byte* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  if (const int64_t pages = (bytes - skipped) / kHugePage; pages > 0)
    madvise(data + skipped, pages * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

Shards::Shards(const ht_shards_desc& desc, const Group& group, std::shared_ptr<Agenda> agenda,
               const Stream& stream)
    : group_(group),
      layout_(desc, group.size()),
      allocator_(stream.device(), desc.allocator),
      lender_(checked_lender(desc.lender)),
      agenda_(std::move(agenda)),
      key_(desc.key),
      units_(layout_.units.size()),
      is_used_(layout_.parameters.size()),
      value_pool_(allocator_, layout_.largest(kComputed)),
      gradient_pool_(allocator_, layout_.largest(kGradients)),
      norm_(layout_, group_, allocator_),
      transfers_(single_threaded(stream.desc())) {
  group.check_usable(transfers_);
  if (agenda_ &&
      (&agenda_->group().job() != &group.job() || agenda_->group().party().id != group.party().id))
    refuse("agenda is another group's; make one for this group");
  values_.emplace(layout_, group.rank(), desc.allocator, transfers_);
  for (int index = 0; index < std::ssize(units_); ++index) {
    Unit& unit = units_[index];
    const auto zeros = [this](int64_t bytes) {
      Allocator::Buffer buffer = allocator_.allocate(bytes);
      transfers_.clear(buffer.get(), bytes);
      return buffer;
    };
    if (!is_lent()) unit.own_sums = zeros(sum_bytes(index));
    unit.sums = unit.own_sums.get();
    if (layout_.states > 0) unit.states = zeros(layout_.states * sum_bytes(index));
    if (layout_.stays_whole(index))
      unit.own_pool.emplace(allocator_, layout_.units[index].bytes[kComputed].total(), 1);
  }
  transfers_.record().sync();
  if (agenda_) agenda_->admit(key_, *this);
}

Shards::~Shards() {
  if (agenda_) agenda_->dismiss(key_);
}

void Shards::require_own_device(const Stream& stream) const {
  const auto name_of = [](const Stream& on) {
    return on.is_gpu() ? concat("GPU ", on.device().index) : "the CPU";
  };
  if (stream.is_gpu() != transfers_.is_gpu() || stream.device().index != transfers_.device().index)
    refuse("the stream is on ", name_of(stream), ", but the shards are on ", name_of(transfers_),
           "; pass a stream of their device");
}

int64_t Shards::sum_bytes(int unit) const {
  return layout_.kept_bytes(unit, kGradients, group_.rank()).count;
}

std::byte* Shards::borrow(int unit, ht_shard_array array, int64_t bytes) const {
  auto* data = static_cast<std::byte*>(
      lender_.lend(lender_.context, unit, array, std::max<int64_t>(bytes, 1)));
  if (data == nullptr) fail(HT_OUT_OF_MEMORY, "the lender refused ", bytes, " bytes");
  if (reinterpret_cast<uintptr_t>(data) % kAlignment != 0) {
    lender_.take_back(lender_.context, unit, array);
    refuse("the lender returned memory that is not aligned to ", kAlignment, " bytes");
  }
  if (!transfers_.is_gpu()) prefer_huge_pages(data, bytes);
  return data;
}

const ShardLayout::Parameter& Shards::checked_parameter(int parameter, ht_shard_array array) const {
  require_range("parameter", parameter, 0, std::ssize(layout_.parameters) - 1);
  require_range("array", array, HT_SHARD_VALUE, HT_SHARD_GRADIENT + layout_.states);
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
  return layout_.kept(parameter, rank);
}

std::byte* Shards::local(int parameter, ht_shard_array array) const {
  const int index = checked_parameter(parameter, array).unit;
  if (array == HT_SHARD_VALUE) return values_->of_parameter(parameter);
  const Unit& unit = units_[index];
  const int64_t offset = layout_.kept_offset(parameter, kGradients, group_.rank());
  if (array != HT_SHARD_GRADIENT)
    return unit.states.get() + (array - HT_SHARD_STATE) * sum_bytes(index) + offset;
  if (unit.sums == nullptr)
    refuse("parameter ", parameter, " has no local gradient; the lender has that memory");
  return unit.sums + offset;
}

std::byte* Shards::whole(int parameter, ht_shard_array array) const {
  require_range("array", array, HT_SHARD_VALUE, HT_SHARD_GRADIENT);
  const ShardLayout::Parameter& own = checked_parameter(parameter, array);
  const Unit& unit = units_[own.unit];
  if (array == HT_SHARD_VALUE) {
    if (unit.presence != Presence::acquired)
      refuse("parameter ", parameter, " is not whole; acquire its unit, ", own.unit, ", first");
    return unit.whole_values + own.offsets[kComputed];
  }
  if (unit.whole_gradients == nullptr)
    refuse("parameter ", parameter, " has no whole gradient; begin those of its unit, ", own.unit,
           ", first");
  return unit.whole_gradients + own.offsets[kGradients];
}

ht_parameter_place Shards::place(int parameter) const {
  const ShardLayout::Parameter& own = checked_parameter(parameter, HT_SHARD_VALUE);
  return {.struct_size = sizeof(ht_parameter_place),
          .is_in_place = layout_.is_in_place(own.unit) ? 1 : 0,
          .whole_value = own.offsets[kComputed],
          .whole_gradient = own.offsets[kGradients],
          .local_gradient = layout_.kept_offset(parameter, kGradients, group_.rank()),
          .copy = own.offsets[kStored],
          .copy_bytes = layout_.units[own.unit].bytes[kStored].total()};
}

void Shards::wait_for_transfers(Stream& stream) {
  stream.wait(last_gather_);
  stream.wait(last_reduction_);
}

}  // namespace ht
