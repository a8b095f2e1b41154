#include "comm/shards/values.hpp"

#include <cstring>

#include "kernels/dispatch.hpp"
#include "kernels/elementwise/elementwise.hpp"

namespace ht {

LocalValues::LocalValues(const ShardLayout& layout, int rank, const ht_allocator* allocator,
                         Stream& stream)
    : layout_(layout), rank_(rank), addresses_(layout.parameters.size()) {
  const ht_device host{stream.is_gpu() ? HT_DEVICE_CUDA_HOST : HT_DEVICE_CPU,
                       stream.device().index};
  std::vector<Bytes> on_device;
  for (const ShardLayout::Unit& unit : layout.units) {
    for (const bool offloaded : {false, true}) {
      std::vector<std::pair<int, int64_t>> offsets;
      int64_t bytes = 0;
      for (const int member : unit.parameters) {
        if (layout.parameters[member].offloaded != offloaded) continue;
        offsets.emplace_back(member, bytes);
        bytes += layout.parameters[member].bytes(kStored, layout.kept(member, rank).count);
      }
      if (offsets.empty()) continue;
      const Allocator source(offloaded ? host : stream.device(), allocator);
      std::byte* block = blocks_.emplace_back(source.allocate(bytes)).get();
      for (const auto& [member, offset] : offsets) addresses_[member] = block + offset;
      if (offloaded)
        std::memset(block, 0, bytes);
      else
        on_device.emplace_back(block, bytes);
    }
  }
  // Only now, since a refused allocation frees the others.
  for (const Bytes block : on_device) stream.clear(block.data(), block.size());
}

void LocalValues::pack(int unit, Form form, std::byte* to, Stream& stream) const {
  for (const int member : layout_.units[unit].parameters) {
    const ShardLayout::Parameter& parameter = layout_.parameters[member];
    const int64_t count = layout_.kept(member, rank_).count;
    if (count == 0) continue;
    std::byte *from = addresses_[member], *place = to + layout_.kept_offset(member, form, rank_);
    const DType dtype = parameter.dtype(form);
    const int64_t padded = parameter.bytes(form, count), bare = count * size_of(dtype);
    if (dtype != parameter.stored) {
      // A kernel reads pinned memory where it lies.
      const Elementwise convert{Formula::copy,
                                {View::dense(from, parameter.stored, {count})},
                                View::dense(place, dtype, {count})};
      launch_on(stream, convert);
      if (padded > bare) stream.clear(place + bare, padded - bare);
    } else {
      stream.copy(place, from, padded);
    }
  }
}

}  // namespace ht
