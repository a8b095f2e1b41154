#include "tests/gpusim/isa/mbarrier.hpp"

#include "tests/gpusim/isa/reduction.hpp"

namespace gpusim {
namespace {

constexpr int64_t kLargestCount = (1 << 20) - 1;
constexpr uint32_t kMostAgents = 1 << 14;

void init(Decoder& d, const Address& address) {
  d.emit([=, count = d.value(1)](Warp& warp, Mask lanes) {
    Port port(warp, address.space);
    for (const int lane : Lanes{lanes}) {
      const int64_t arrivals = warp.read(count)[lane];
      if (arrivals < 1 || arrivals > kLargestCount)
        fault(lane, "illegal instruction: an mbarrier for ", arrivals, " arrivals");
      if (warp.cluster.next_agent == kMostAgents)
        fault(lane, "unsupported: this many mbarrier.init in one cluster");
      const Accessor by = warp.accessor(lane);
      const Place place = port.write(by, address.of(warp, lane), 8);
      if (port.block() == nullptr) fault(lane, "out of range: an mbarrier outside shared memory");
      const Knowledge nothing(warp.cluster.number);
      port.block()->mbarriers[place.offset] = {.expected = arrivals,
                                               .pending = arrivals,
                                               .agent = warp.cluster.next_agent++,
                                               .init = by.access,
                                               .this_phase = nothing,
                                               .past_phases = nothing};
    }
  });
}

void invalidate(Decoder& d, const Address& address) {
  d.emit([=](Warp& warp, Mask lanes) {
    Port port(warp, address.space);
    for (const int lane : Lanes{lanes}) {
      const Place place = port.write(warp.accessor(lane), address.of(warp, lane), 8);
      warp.block.mbarriers.erase(place.offset);
    }
  });
}

void arrive(Decoder& d, Space space, bool drops) {
  const bool expects = d.take("expect_tx"), relaxed = d.take("relaxed");
  const Address address = d.address(1, space);
  const Value to = d.value(0), amount = d.count() > 2 ? d.value(2) : d.constant(1);
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const MbarrierAt at = find_mbarrier(warp, lane, space, address.of(warp, lane));
      const int64_t arrivals = expects ? 1 : warp.read(amount)[lane];
      const int64_t bytes = expects ? warp.read(amount)[lane] : 0;
      if (relaxed)
        warp.order.release_last_fence(lane, at.state->this_phase, Atomicity::cluster);
      else
        warp.order.release(1U << lane, at.state->this_phase);
      warp.set(to, lane, at.state->phase);
      if (drops) at.state->expected -= arrivals;
      at.count(arrivals, bytes);
    }
  });
}

void count_bytes(Decoder& d, const Address& address, int sign) {
  d.take("relaxed");
  d.emit([=, bytes = d.value(1)](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes})
      find_mbarrier(warp, lane, address.space, address.of(warp, lane))
          .count(0, sign * int64_t{warp.read(bytes)[lane]});
  });
}

// The operand is a parity, or the phase that an arrival returned.
void wait(Decoder& d, Space space) {
  d.take("parity");
  const Address address = d.address(1, space);
  d.emit([=, to = d.value(0), phase = d.value(2)](Warp& warp, Mask lanes) {
    while (lanes != 0) {
      const int first = first_lane(lanes);
      const uint64_t at = address.of(warp, first);
      const uint32_t parity = warp.read(phase)[first] % 2;
      Mask alike = 0;
      for (const int lane : Lanes{lanes})
        if (address.of(warp, lane) == at && warp.read(phase)[lane] % 2 == parity)
          alike |= 1U << lane;
      // The last lane is the least likely to have run the init itself.
      const Mbarrier& state = *find_mbarrier(warp, std::bit_width(alike) - 1, space, at).state;
      const bool over = state.phase % 2 != parity;
      for (const int lane : Lanes{alike}) warp.set(to, lane, over ? 1 : 0);
      over ? warp.order.acquire(alike, state.past_phases) : warp.poll(at);
      lanes &= ~alike;
    }
  });
}

void mbarrier(Decoder& d) {
  const int operation = d.require_any({"init", "inval", "expect_tx", "complete_tx", "arrive",
                                       "arrive_drop", "test_wait", "try_wait"});
  const Space space = d.take_space();
  d.ignore({"b64", "cta", "cluster", "release", "acquire"});
  if (operation == 0) return init(d, d.address(0, space));
  if (operation == 1) return invalidate(d, d.address(0, space));
  if (operation <= 3) return count_bytes(d, d.address(0, space), operation == 2 ? 1 : -1);
  operation <= 5 ? arrive(d, space, operation == 5) : wait(d, space);
}

}  // namespace

void MbarrierAt::count(int64_t arrivals, int64_t bytes) const {
  if (block->alive_warps == 0)
    fault(-1, "copy in flight: the block exited without waiting for this copy's mbarrier");
  if (arrivals > state->pending)
    fault(-1, "divergent barrier: an mbarrier gets more arrivals in one phase than it expects");
  state->pending -= arrivals;
  state->bytes += bytes;
  if (std::abs(state->bytes) > kLargestCount)
    fault(-1, "illegal instruction: an mbarrier's count of bytes reaches ", state->bytes);
  ++block->cluster.own_writes;
  if (state->pending != 0 || state->bytes != 0) return;
  state->pending = state->expected;
  ++state->phase;
  state->past_phases = state->this_phase;
}

MbarrierAt find_mbarrier(Warp& warp, int lane, Space space, uint64_t address) {
  Port port(warp, space);
  Accessor by = warp.accessor(lane);
  by.access.atomicity = Atomicity::cluster;
  const Place place = port.read(by, address, 8);
  if (port.block() == nullptr || !port.block()->mbarriers.contains(place.offset))
    fault(lane, "unwritten memory: no mbarrier.init made an mbarrier at ", Hex{address});
  return {port.block(), &port.block()->mbarriers[place.offset]};
}

void publish_mbarriers(Warp& warp, Mask lanes) {
  for (auto& [offset, state] : warp.block.mbarriers)
    for (const int lane : Lanes{lanes})
      state.init_fenced |= warp.accessor(lane).follows(state.init);
}

Delivery::Delivery(Warp& warp, int lane, uint64_t mbarrier_address, bool async_proxy)
    : warp_(warp),
      mbarrier_(find_mbarrier(warp, lane, Space::cluster_shared, mbarrier_address)),
      by_(warp.accessor(lane)),
      port_(warp, Space::cluster_shared) {
  const Mbarrier& state = *mbarrier_.state;
  if (!state.init_fenced && !by_.follows(state.init, by_.knows->proxied[1]))
    fault(lane, "missing proxy fence: this copy's mbarrier has had no fence.proxy.async or ",
          "fence.mbarrier_init since its init");
  by_.access.agent = state.agent;
  by_.access.time = kInFlight;
  by_.access.async_proxy = async_proxy;
}

void Delivery::add(uint64_t address, const void* data, uint32_t bytes) {
  Piece& piece = pieces_.emplace_back(Piece{port_.write(by_, address, bytes), bytes});
  if (port_.block() != mbarrier_.block)
    fault(by_.lane(), "illegal instruction: a copy and its mbarrier are in different blocks");
  std::memcpy(piece.data.data(), data, bytes);
}

void Delivery::send(std::vector<std::pair<Place, uint32_t>> sources) && {
  auto finish = [at = mbarrier_, ended = by_.access, pieces = std::move(pieces_),
                 sources = std::move(sources)]() mutable {
    ended.time = ++at.state->copies;
    int64_t bytes = 0;
    for (const Piece& piece : pieces) {
      std::memcpy(piece.to.data(), piece.data.data(), piece.bytes);
      piece.to.region->end(piece.to.offset, piece.bytes, ended);
      bytes += piece.bytes;
    }
    for (const auto& [place, size] : sources) place.region->end(place.offset, size, ended);
    at.state->this_phase.seen.advance(ended.agent, 1, ended.time);
    at.count(0, -bytes);
  };
  warp_.cluster.background.push_back({&warp_, by_.lane(), warp_.statement, std::move(finish)});
}

void decode_async_store(Decoder& d) {
  d.require({"mbarrier::complete_tx::bytes", "shared::cluster"});
  d.ignore({"weak", "v2", "v4"});
  const uint32_t size = d.take_type().bytes();
  const Address to = d.address(0, Space::cluster_shared), counter = d.address(2, to.space);
  d.emit([=, from = d.values(1)](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      std::array<std::byte, 32> data;
      for (size_t i = 0; i < from.size(); ++i)
        store_element(&data[i * size], size, warp.get(from[i], lane));
      Delivery delivery(warp, lane, counter.of(warp, lane), false);
      delivery.add(to.of(warp, lane), data.data(), size * from.size());
      std::move(delivery).send();
    }
  });
}

Opcodes mbarrier_opcodes() { return {{"mbarrier", mbarrier}}; }

}  // namespace gpusim
