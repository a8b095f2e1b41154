// cp.async. A copy claims its destination when it begins, and moves its bytes only when waited for.
#include <algorithm>

#include "tests/gpusim/isa/bulk_copy.hpp"
#include "tests/gpusim/isa/mbarrier.hpp"

namespace gpusim {
namespace {

using Entry = CopyGroups<SmallCopy>::Entry;

template <class IsDue>
void finish_copies(Warp& warp, const IsDue& is_due) {
  std::erase_if(warp.small_copies.entries, [&](const Entry& entry) {
    if (!is_due(entry)) return false;
    const SmallCopy& copy = entry.copy;
    const Access ended = warp.order.accessor(entry.lane, copy.statement).access;
    std::memset(copy.to.data(), 0, copy.bytes);
    copy.to.region->end(copy.to.offset, copy.bytes, ended);
    if (copy.source_bytes == 0) return true;
    std::memcpy(copy.to.data(), copy.from.data(), copy.source_bytes);
    copy.from.region->end(copy.from.offset, copy.source_bytes, ended);
    return true;
  });
}

void begin_copy(Decoder& d) {
  const bool has_policy = d.take("L2::cache_hint");
  d.ignore_cache_hints();
  const Address to = d.address(0, d.take_space()), from = d.address(1, d.take_space());
  const auto bytes = static_cast<uint32_t>(d.number(2));
  const bool has_size = d.count() > (has_policy ? 4 : 3);
  const Value size = has_size ? d.value(3) : d.constant(bytes);
  const bool skips = has_size && d.is_predicate(d.operand(3));
  d.emit([=](Warp& warp, Mask lanes) {
    Port shared(warp, to.space), global(warp, from.space);
    const Mask skipping = skips ? warp.true_lanes(size) : 0;
    Mask reading = 0;
    for (const int lane : Lanes{lanes}) {
      SmallCopy copy{.bytes = bytes, .statement = warp.statement, .serial = ++warp.copies_begun};
      copy.source_bytes = has(skipping, lane) ? 0 : skips ? bytes : warp.read(size)[lane];
      if (copy.source_bytes > bytes)
        fault(lane, "illegal instruction: a copy of ", bytes, " bytes reads ", copy.source_bytes);
      Accessor by = warp.accessor(lane);
      by.access.time = kInFlight;
      if (copy.source_bytes != 0) {
        global.find(lane, from.of(warp, lane), copy.source_bytes, bytes);
        copy.from = global.read(by, from.of(warp, lane), copy.source_bytes);
        reading |= 1U << lane;
      }
      copy.to = shared.write(by, to.of(warp, lane), bytes);
      warp.small_copies.add(lane, copy);
    }
    shared.count(to, lanes, bytes, true);
    global.count(from, reading, bytes, false);
  });
}

void arrive_when_done(Decoder& d) {
  d.require({"arrive", "b64"});
  const bool is_expected = d.take("noinc");
  const Address address = d.address(0, d.take_space());
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const MbarrierAt at = find_mbarrier(warp, lane, address.space, address.of(warp, lane));
      if (!is_expected) ++at.state->pending;
      const auto finish = [&warp, at, lane, last = warp.copies_begun] {
        finish_copies(warp,
                      [&](const Entry& e) { return e.lane == lane && e.copy.serial <= last; });
        warp.order.release(1U << lane, at.state->this_phase);
        at.count(1, 0);
      };
      warp.cluster.background.push_back({&warp, lane, warp.statement, finish});
    }
  });
}

void copy(Decoder& d) {
  d.require({"async"});
  if (d.take("bulk")) return decode_bulk_copy(d);
  if (d.take("mbarrier")) return arrive_when_done(d);
  if (d.take("commit_group"))
    return d.emit([](Warp& warp, Mask lanes) { warp.small_copies.commit(lanes); });
  const int wait = d.take_any({"wait_group", "wait_all"});
  if (wait < 0) return begin_copy(d);
  d.emit([wait, may_remain = wait == 0 ? d.number(0) : 0](Warp& warp, Mask lanes) {
    if (wait == 1) warp.small_copies.commit(lanes);
    finish_copies(warp,
                  [&](const Entry& e) { return warp.small_copies.is_due(e, lanes, may_remain); });
  });
}

}  // namespace

Opcodes copy_opcodes() { return {{"cp", copy}}; }

}  // namespace gpusim
