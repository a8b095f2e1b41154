#include "tests/gpusim/isa/bulk_copy.hpp"

#include <algorithm>
#include <utility>

#include "tests/gpusim/isa/mbarrier.hpp"
#include "tests/gpusim/isa/reduction.hpp"
#include "tests/gpusim/isa/tensor_map.hpp"

namespace gpusim {
namespace {

constexpr int kIllegalInstruction = 715, kMisalignedAddress = 716;
constexpr uint16_t kNanFill = 0x7ff7;

// The bytes that one thread's instruction names. Without a map, `global` may be a shared address.
struct Box {
  std::vector<BoxChunk> chunks;
  Type element;
  bool fills_nan = false;
};

struct BoxOperands {
  Address shared, other;
  Value bytes;  // without a map
  std::vector<Value> corner, tap;
  Type element{'b', 8};
  bool stores = false;

  Box of(Warp& warp, int lane) const {
    const uint64_t at = shared.of(warp, lane), from = other.of(warp, lane);
    if (!corner.empty()) return of_tensor(warp, lane, at, from);
    const uint32_t count = warp.read(bytes)[lane];
    if (count % 16 != 0)
      fault(lane, "misaligned: a bulk copy of ", count, " bytes, not 16 times n");
    Box box{.element = element};
    for (uint32_t i = 0; i < count; i += 16) box.chunks.push_back({at + i, from + i, 16});
    return box;
  }

  Box of_tensor(Warp& warp, int lane, uint64_t at, uint64_t map_address) const {
    Port port(warp, Space::generic);
    const std::byte* data = port.read_private(lane, map_address, sizeof(TensorMap), 0);
    if (data == nullptr) data = port.find(lane, map_address, sizeof(TensorMap), 64).data();
    const auto map = load<TensorMap>(data);
    const auto illegal = [&](const char* why) {
      throw Fault{text("illegal instruction: ", why), lane, kIllegalInstruction};
    };
    if (map.magic != TensorMap::kMagic || map.rank != corner.size() || map.im2col == tap.empty())
      illegal("this is no tensor map of the instruction's rank and mode");
    if (at % 128 != 0)
      throw Fault{"misaligned: a box must start at a multiple of 128 in shared memory", lane,
                  kMisalignedAddress};
    Coordinates start{}, offsets{};
    for (size_t d = 0; d < corner.size(); ++d)
      start[d] = static_cast<int32_t>(warp.get(corner[d], lane));
    for (size_t d = 0; d < tap.size(); ++d) {
      offsets[d] = static_cast<uint16_t>(warp.get(tap[d], lane));
      if (start[d + 1] < map.lower[d] || start[d + 1] > int64_t{map.last[d + 1]} + map.upper[d])
        illegal("an im2col copy starts outside the map's corners");
    }
    if (start[0] * map.element.bytes() % 16 != 0)
      illegal("the innermost coordinate is not a multiple of 16 bytes");
    if (stores && std::ranges::min(start) < 0) illegal("a box is stored at a negative coordinate");
    return {map.im2col ? im2col_chunks(map, start, offsets, at) : tiled_chunks(map, start, at),
            map.element, map.fills_nan};
  }
};

void count(const Warp& warp, const Box& box, Counters::Traffic& traffic) {
  if (!warp.grid.counts_accesses) return;
  uint64_t last_sector = 0;
  for (const BoxChunk& chunk : box.chunks) {
    if (chunk.inside == 0) continue;
    traffic.bytes += chunk.inside;
    const uint64_t sector = chunk.global / kSectorBytes;
    if (std::exchange(last_sector, sector) != sector) traffic.count_sector(sector);
  }
}

// `moved` is added to the shared addresses, to reach another block.
void load_box(Warp& warp, int lane, const Box& box, Space source, uint64_t mbarrier,
              uint64_t moved) {
  Delivery delivery(warp, lane, mbarrier + moved, true);
  Port port(warp, source);
  std::vector<std::pair<Place, uint32_t>> sources;
  for (const BoxChunk& chunk : box.chunks) {
    std::array<uint16_t, 8> data;
    data.fill(box.fills_nan ? kNanFill : 0);
    if (chunk.inside != 0) {
      const Place from = port.read(delivery.accessor(), chunk.global, chunk.inside);
      sources.emplace_back(from, chunk.inside);
      std::memcpy(data.data(), from.data(), chunk.inside);
    }
    for (uint32_t i = 0; box.element.format == kTf32 && i < chunk.inside / 2; i += 2)
      store(&data[i], encode(kTf32, load<float>(&data[i])));
    delivery.add(chunk.shared + moved, data.data(), 16);
  }
  std::move(delivery).send(std::move(sources));
}

void decode_load(Decoder& d, const BoxOperands& operands, size_t next) {
  const Address mbarrier = d.address(next, Space::cluster_shared);
  const bool multicasts = d.take("multicast::cluster");
  const Value targets = multicasts ? d.value(next + (operands.tap.empty() ? 1 : 2)) : Value{};
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const Box box = operands.of(warp, lane);
      const Space source = operands.other.space;
      if (source == Space::global) count(warp, box, warp.grid.counters.read);
      const uint64_t at = mbarrier.of(warp, lane);
      if (!multicasts) load_box(warp, lane, box, source, at, 0);
      for (const int rank : Lanes{multicasts ? warp.read(targets)[lane] & 0xffff : 0})
        load_box(warp, lane, box, source, at, (rank << kRankShift) - (at & ~kOffsetMask));
    }
  });
}

// A store writes whole chunks, so it overruns a row that is not a multiple of 16 bytes.
void decode_store(Decoder& d, const BoxOperands& operands, bool adds) {
  d.emit([=](Warp& warp, Mask lanes) {
    std::vector<BoxChunk> last;
    for (const int lane : Lanes{lanes}) {
      const Box box = operands.of(warp, lane);
      // CUTLASS has a whole warp store one box, which is no race.
      if (std::exchange(last, box.chunks) == box.chunks && !adds) continue;
      count(warp, box, warp.grid.counters.written);
      Accessor by = warp.accessor(lane);
      by.access.time = kInFlight;
      by.access.async_proxy = true;
      Port shared(warp, Space::shared), global(warp, Space::global);
      BulkStore store{.statement = warp.statement};
      if (adds)
        store.combine = [add = Reduction{Reduction::kAdd, box.element}](std::byte* to,
                                                                        const std::byte* from) {
          for (uint32_t size = add.type.bytes(), i = 0; i < 16; i += size)
            store_element(to + i, size,
                          add(load_element(to + i, size), load_element(from + i, size)));
        };
      Accessor writer = by;
      if (adds) writer.access.atomicity = Atomicity::device;
      for (const BoxChunk& chunk : box.chunks) {
        if (chunk.inside == 0) continue;
        const Place from = shared.read(by, chunk.shared, 16, (1U << chunk.inside) - 1);
        if (adds)
          global.require_written(lane, chunk.global, global.find(lane, chunk.global, 16, 16),
                                 chunk.inside);
        store.chunks.push_back({global.write(writer, chunk.global, 16), from,
                                load<std::array<std::byte, 16>>(from.data())});
      }
      warp.bulk_stores.add(lane, std::move(store));
    }
  });
}

void decode_wait(Decoder& d) {
  d.emit([only_reads = d.take("read"), may_remain = d.number(0)](Warp& warp, Mask lanes) {
    CopyGroups<BulkStore>& stores = warp.bulk_stores;
    for (auto& entry : stores.entries) {
      if (!stores.is_due(entry, lanes, may_remain)) continue;
      BulkStore& store = entry.copy;
      Access ended = warp.order.accessor(entry.lane, store.statement).access;
      ended.async_proxy = true;
      if (!std::exchange(store.source_read, true))
        for (const auto& chunk : store.chunks) chunk.from.region->end(chunk.from.offset, 16, ended);
      if (only_reads) continue;
      store.write();
      if (store.combine) ended.atomicity = Atomicity::device;
      for (const auto& chunk : store.chunks) chunk.to.region->end(chunk.to.offset, 16, ended);
    }
    if (!only_reads)
      std::erase_if(stores.entries,
                    [&](const auto& e) { return stores.is_due(e, lanes, may_remain); });
  });
}

}  // namespace

void decode_bulk_copy(Decoder& d) {
  if (d.take("commit_group"))
    return d.emit([](Warp& warp, Mask lanes) { warp.bulk_stores.commit(lanes); });
  if (d.take("wait_group")) return decode_wait(d);
  const bool has_map = d.take("tensor"), im2col = d.take("im2col"), adds = d.take("reduce");
  d.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "L2::cache_hint"});
  const Space to = d.take_space(), from = d.take_space();
  const bool stores = to == Space::global;
  if ((stores && im2col) || (adds && !stores)) throw Unsupported{};
  d.require({stores ? "bulk_group" : "mbarrier::complete_tx::bytes"});
  if (adds) d.require({"add"});

  const size_t other = stores ? 0 : 1;
  BoxOperands operands{d.address(1 - other, stores ? from : to),
                       d.address(other, stores ? to : from)};
  operands.stores = stores;
  if (has_map) operands.corner = d.values(d.operand(other).parts.at(1));
  if (im2col) operands.tap = d.values(3);
  if (!has_map) operands.bytes = d.value(2);
  if (adds && !has_map) d.take("noftz"), operands.element = d.take_type();
  stores ? decode_store(d, operands, adds) : decode_load(d, operands, has_map ? 2 : 3);
}

}  // namespace gpusim
