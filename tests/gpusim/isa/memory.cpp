// Loads, stores, atomics and fences.
#include <algorithm>

#include "tests/gpusim/isa/lanewise.hpp"
#include "tests/gpusim/isa/mbarrier.hpp"
#include "tests/gpusim/isa/reduction.hpp"

namespace gpusim {
namespace {

struct Ordering {
  Ordering(Decoder& d, bool always_atomic) {
    const int order = d.take_any({"relaxed", "volatile", "acquire", "release", "acq_rel"});
    d.take("weak");
    if (order >= 0 || always_atomic) scope = d.take_scope(Atomicity::device);
    acquires = order == 2 || order == 4;
    releases = order >= 3;
  }

  bool is_atomic() const { return scope != Atomicity::none; }

  Accessor accessor(const Warp& warp, int lane) const {
    Accessor by = warp.accessor(lane);
    by.access.atomicity = scope;
    return by;
  }

  void after_read(Warp& warp, int lane, Place place) const {
    if (!acquires && !warp.grid.kernel.has_fence) return;
    const auto found = warp.grid.released.find(place.data());
    if (found != warp.grid.released.end())
      warp.order.read_atomically(lane, found->second, scope, acquires);
  }

  // A read-modify-write passes on what was released before it, and a plain store does not.
  void after_write(Warp& warp, int lane, Place place, bool changed, bool passes_on) const {
    if (changed) ++(place.region->is_shared() ? warp.cluster.own_writes : warp.grid.global_writes);
    if (!passes_on) warp.grid.released.erase(place.data());
    if (releases || warp.order.has_fenced())
      warp.order.write_atomically(lane, warp.grid.released[place.data()], scope, releases);
  }

  Atomicity scope = Atomicity::none;
  bool acquires, releases;
};

bool becomes_global_address(const ptx::Function& function, int reg) {
  return std::ranges::any_of(function.statements, [&](const ptx::Statement& statement) {
    return statement.opcode == "cvta.to.global.u64" && statement.operands.at(1).reg == reg;
  });
}

void load_parameters(Decoder& d, Type type, const Address& address) {
  const std::vector<Value> to = d.values(0);
  const uint32_t start = address.base.constant[0];
  if (start + to.size() * type.bytes() > d.kernel.parameter_bytes) throw Unsupported{};
  for (uint32_t i = 0; i < to.size() && type.bits == 64; ++i) {
    const int reg = (to.size() == 1 ? d.operand(0) : d.operand(0).parts[i]).reg;
    d.kernel.wide_parameter_loads[start + 8 * i] |= becomes_global_address(d.kernel.function, reg);
  }
  d.emit([=](Warp& warp, Mask lanes) {
    const std::byte* from = &warp.grid.launch.parameters[start];
    for (size_t i = 0; i < to.size(); ++i) {
      const uint64_t bits = type.extend(load_element(from + i * type.bytes(), type.bytes()));
      for (int half = 0; half < (to[i].wide ? 2 : 1); ++half) {
        std::array<uint32_t, kLanes> words;
        words.fill(bits >> 32 * half);
        copy_lanes(warp.write(to[i]) + half * kLanes, words.data(), lanes);
      }
    }
  });
}

void load_values(Decoder& d) {
  const Ordering ordering(d, false);
  d.ignore_cache_hints();
  d.ignore({"v2", "v4"});
  const Type type = d.take_type();
  const Address address = d.address(1, d.take_space());
  if (address.space == Space::parameter && address.base.constant != nullptr)
    return load_parameters(d, type, address);
  const std::vector<Value> to = d.values(0);
  const uint32_t size = type.bytes(), bytes = size * to.size();
  if (bytes > 16) throw Unsupported{};
  // A wide load may pass over bytes that nothing wrote, if it does not use them.
  uint32_t needed = 0;
  for (size_t i = 0; i < to.size(); ++i)
    if (d.operand(0).parts.empty() || d.is_ever_read(d.operand(0).parts[i]))
      needed |= ((1U << size) - 1) << i * size;

  d.emit([=](Warp& warp, Mask lanes) {
    Port port(warp, address.space);
    port.count(address, lanes, bytes, false);
    uint64_t polled = 0;
    for (const int lane : Lanes{lanes}) {
      const uint64_t at = address.of(warp, lane);
      const std::byte* from = port.read_private(lane, at, bytes, needed);
      if (from == nullptr) {
        const Place place = port.read(ordering.accessor(warp, lane), at, bytes, needed);
        from = place.data();
        if (ordering.is_atomic()) {
          ordering.after_read(warp, lane, place);
          polled = polled * 31 + at + load_element(from, size);
        }
      }
      for (const Value& value : to)
        warp.set(value, lane, type.extend(load_element(from, size))), from += size;
    }
    if (ordering.is_atomic()) warp.poll(polled);
  });
}

bool is_uniform(const Warp& warp, const Value& value, Mask lanes) {
  const uint64_t first = warp.get(value, first_lane(lanes));
  for (const int lane : Lanes{lanes})
    if (warp.get(value, lane) != first) return false;
  return true;
}

void store_values(Decoder& d) {
  if (d.take("async")) return decode_async_store(d);
  const Ordering ordering(d, false);
  d.ignore_cache_hints();
  d.ignore({"v2", "v4"});
  const uint32_t size = d.take_type().bytes();
  const Address address = d.address(0, d.take_space());
  const std::vector<Value> from = d.values(1);
  const uint32_t bytes = size * from.size();
  if (bytes > 16 || address.space == Space::parameter) throw Unsupported{};

  d.emit([=](Warp& warp, Mask lanes) {
    Port port(warp, address.space);
    port.count(address, lanes, bytes, true);
    // Lanes that store one value at one address make one store, and no race.
    const auto uniform = [&](const Value& value) { return is_uniform(warp, value, lanes); };
    const bool as_one =
        !std::has_single_bit(lanes) && uniform(address.base) && std::ranges::all_of(from, uniform);
    for (const int lane : Lanes{lanes}) {
      const uint64_t at = address.of(warp, lane);
      std::byte* to = port.write_private(lane, at, bytes);
      if (to == nullptr) {
        Accessor by = ordering.accessor(warp, lane);
        if (as_one) by.access.agent = by.warp_agent;
        const Place place = port.write(by, at, bytes);
        to = place.data();
        if (ordering.is_atomic()) ordering.after_write(warp, lane, place, true, false);
      }
      for (const Value& value : from) store_element(to, size, warp.get(value, lane)), to += size;
    }
  });
}

void update_atomically(Decoder& d) {
  const Ordering ordering(d, true);
  const Reduction reduction = Reduction::take(d);
  d.ignore_cache_hints();
  const bool returns = d.opcode == "atom";
  const size_t first = returns ? 1 : 0;
  const Value to = returns ? d.value(0) : Value{}, b = d.value(first + 1);
  const Value c = reduction.operation == Reduction::kCompareAndSwap ? d.value(first + 2) : b;
  const Address address = d.address(first, d.take_space());
  const Type type = reduction.type;
  const bool is_used = returns && d.is_ever_read(d.operand(0));
  const uint32_t needed = reduction.operation == Reduction::kExchange && !is_used ? 0 : ~0U;

  d.emit([=](Warp& warp, Mask lanes) {
    Port port(warp, address.space);
    port.count(address, lanes, type.bytes(), true);
    uint64_t polled = 0;
    for (const int lane : Lanes{lanes}) {
      const uint64_t at = address.of(warp, lane);
      Accessor by = ordering.accessor(warp, lane);
      by.access.fetches = is_used;
      port.require_written(lane, at, port.find(lane, at, type.bytes(), type.bytes()), type.bytes(),
                           needed);
      const Place place = port.write(by, at, type.bytes());
      const uint64_t old = load_element(place.data(), type.bytes());
      const bool flushes = type.format == kF32 && !place.region->is_shared();
      const uint64_t updated = reduction(old, warp.get(b, lane), warp.get(c, lane), flushes);
      store_element(place.data(), type.bytes(), updated);
      warp.set(to, lane, old);
      if (returns) ordering.after_read(warp, lane, place);
      ordering.after_write(warp, lane, place, type.extend(updated ^ old) != 0, true);
      polled = polled * 31 + at + old;
    }
    if (is_used) warp.poll(polled);
  });
}

void fence_proxy(Decoder& d) {
  d.require({"async"});
  const Space space = d.take_space();
  d.emit([=](Warp& warp, Mask lanes) {
    if (space != Space::global) warp.order.fence_proxy(lanes, true);
    if (space <= Space::global) warp.order.fence_proxy(lanes, false);
  });
}

void fence(Decoder& d) {
  if (d.take("proxy")) return fence_proxy(d);
  const bool publishes_mbarriers = d.take("mbarrier_init");
  d.ignore({"sc", "acq_rel", "release"});
  const Atomicity scope = d.take_scope(Atomicity::device);
  d.kernel.has_fence = true;
  d.emit([=](Warp& warp, Mask lanes) {
    if (publishes_mbarriers) publish_mbarriers(warp, lanes);
    warp.order.fence(lanes, scope);
  });
}

}  // namespace

Opcodes memory_opcodes() {
  return {{"ld", load_values},        {"st", store_values}, {"atom", update_atomically},
          {"red", update_atomically}, {"fence", fence},     {"membar", fence}};
}

}  // namespace gpusim
