#include "comm/shards/norm.hpp"

#include "comm/algorithms.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/reduce/reduce.hpp"

namespace ht {

ShardedNorm::ShardedNorm(const ShardLayout& layout, const Group& group, const Allocator& allocator)
    : layout_(layout), group_(group) {
  std::vector<Partition> by_unit;
  for (const ShardLayout::Unit& unit : layout.units) {
    Partition& by_rank = by_unit.emplace_back();
    for (int rank = 0; rank < group.size(); ++rank) {
      int64_t blocks = 0;
      for (const int parameter : unit.parameters) blocks += layout.owned_blocks(parameter, rank);
      by_rank.add_part(blocks);
    }
    block_count_ += by_rank.total();
  }
  block_sums_ = allocator.allocate(block_count_ * kFloatBytes);
  std::byte* next = block_sums_.get();
  for (const Partition& by_rank : by_unit) {
    sums_by_unit_.push_back(Split::in_place(DType::f32, next, by_rank, group.rank()));
    next += by_rank.total() * kFloatBytes;
  }
}

void ShardedNorm::take(std::span<const void* const> arrays, const ht_tensor* given_scale,
                       const ht_tensor* given_norm, Stream& stream) {
  Operands operands(stream.device());
  const View scale = operands.optional_input(given_scale, "scale");
  const View norm = operands.output(given_norm, "norm");
  require_scalar(scale, DType::f32);
  require_scalar(norm, DType::f32);
  operands.check_memory();
  group_.check_usable(stream);

  const int rank = group_.rank();
  BlockSquares own{{}, kShardBlock};
  for (size_t unit = 0; unit < sums_by_unit_.size(); ++unit) {
    auto* sums = reinterpret_cast<float*>(sums_by_unit_[unit].part);
    for (const int parameter : layout_.units[unit].parameters) {
      const int64_t blocks = layout_.owned_blocks(parameter, rank);
      const Range owned = layout_.owned(parameter, rank);
      if (const auto* kept = static_cast<const float*>(arrays[parameter]); kept && blocks > 0)
        own.arrays.push_back(
            {kept + owned.first - layout_.kept(parameter, rank).first, owned.count, sums});
      sums += blocks;
    }
  }
  const Bytes all = bytes_of(block_sums_.get(), DType::f32, {0, block_count_});
  stream.wait(last_);
  stream.clear(all.data(), all.size());
  launch_on(stream, std::move(own));
  group_.enqueue(stream, Signature{"the gradient norm", layout_.digest}, {all},
                 [this](Channel& channel) { gather_parts(channel, sums_by_unit_); });
  launch_on(stream, Root{reinterpret_cast<float*>(all.data()), block_count_, scale, norm});
  last_ = stream.record();
}

}  // namespace ht
