// What the lanes of a warp do together. None of these orders memory.
#include "tests/gpusim/isa/lanewise.hpp"
#include "tests/gpusim/isa/reduction.hpp"

namespace gpusim {
namespace {

// `result(warp, lane, members)` gives a lane's first result, and its second in the high word.
template <class Result>
void emit_collective(Decoder& d, Result result) {
  d.require({"sync"});
  const Value members = d.value(d.count() - 1);
  const std::vector<Value> to = d.values(0);
  d.instruction.members = members;
  d.emit([=](Warp& warp, Mask lanes) {
    std::array<uint64_t, kLanes> results;
    for (const int lane : Lanes{lanes})
      results[lane] = result(warp, lane, warp.read(members)[lane] & lanes);
    for (size_t i = 0; i < to.size(); ++i)
      for (const int lane : Lanes{lanes}) warp.write(to[i])[lane] = results[lane] >> 32 * i;
  });
}

void shuffle(Decoder& d) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  const int mode = d.require_any({"up", "down", "bfly", "idx"});
  d.require({"b32"});
  emit_collective(d,
                  [mode, a = d.value(1), b = d.value(2), c = d.value(3)](const Warp& warp, int lane,
                                                                         Mask) -> uint64_t {
                    const int step = static_cast<int>(warp.read(b)[lane] % kLanes);
                    const int fixed = static_cast<int>(warp.read(c)[lane] >> 8) & 31;
                    const auto in_segment = [&](int other) {
                      return (lane & fixed) | (other & 31 & ~fixed);
                    };
                    const int edge = in_segment(static_cast<int>(warp.read(c)[lane] % kLanes));
                    const int source = mode == kUp          ? lane - step
                                       : mode == kDown      ? lane + step
                                       : mode == kButterfly ? lane ^ step
                                                            : in_segment(step);
                    const bool inside = mode == kUp ? source >= edge : source <= edge;
                    // What a lane that takes no part would give is undefined, so let it be a NaN.
                    if (inside && !has(warp.active, source)) return ~0ULL;
                    return warp.read(a)[inside ? source : lane] | uint64_t{inside} << 32;
                  });
}

void vote(Decoder& d) {
  const int mode = d.require_any({"ballot", "all", "any", "uni"});
  d.take_type();
  emit_collective(d, [mode, a = d.value(1)](const Warp& warp, int, Mask members) -> uint64_t {
    const Mask yes = warp.true_lanes(a) & members;
    return std::array<Mask, 4>{yes, yes == members, yes != 0, yes == 0 || yes == members}[mode];
  });
}

void match(Decoder& d) {
  d.require({"any"});
  const Type type = d.take_type();
  emit_collective(d, [type, a = d.value(1)](const Warp& warp, int lane, Mask members) -> uint64_t {
    Mask alike = 0;
    for (const int other : Lanes{members})
      if (type.extend(warp.get(a, other) ^ warp.get(a, lane)) == 0) alike |= 1U << other;
    return alike;
  });
}

void reduce(Decoder& d) {
  const Reduction reduction = Reduction::take(d);
  emit_collective(d, [reduction, a = d.value(1)](const Warp& warp, int, Mask members) -> uint64_t {
    uint64_t total = warp.get(a, first_lane(members));
    for (const int other : Lanes{members & (members - 1)})
      total = reduction(total, warp.get(a, other));
    return total;
  });
}

void elect(Decoder& d) {
  emit_collective(d, [](const Warp&, int lane, Mask members) {
    return first_lane(members) | uint64_t{lane == first_lane(members)} << 32;
  });
}

void active_mask(Decoder& d) {
  d.require({"b32"});
  d.emit([to = d.value(0)](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) warp.set(to, lane, lanes);
  });
}

// A warp may grow only by what others in its block have given up.
void set_register_count(Decoder& d) {
  const bool grows = d.require_any({"dec", "inc"}) == 1;
  d.require({"sync", "aligned", "u32"});
  d.needs_whole_warp();
  d.emit([grows, count = static_cast<int>(d.number(0))](Warp& warp, Mask) {
    const int more = count - warp.register_count;
    if (grows ? more < 0 : more > 0)
      fault(-1, "illegal instruction: setmaxnreg.", grows ? "inc" : "dec", " from ",
            warp.register_count, " registers to ", count);
    if (more > warp.block.free_registers) return warp.block_here();
    warp.block.free_registers -= more;
    warp.register_count = count;
    ++warp.cluster.own_changes;
  });
}

}  // namespace

Opcodes warp_opcodes() {
  return {{"shfl", shuffle},
          {"vote", vote},
          {"match", match},
          {"redux", reduce},
          {"elect", elect},
          {"activemask", active_mask},
          {"setmaxnreg", set_register_count}};
}

}  // namespace gpusim
