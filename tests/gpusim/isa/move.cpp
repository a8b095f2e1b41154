// Moves, special registers, address conversions and control flow.
#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/isa/lanewise.hpp"

namespace gpusim {
namespace {

constexpr int kLaunchFailure = 719;

using Special = uint64_t (*)(const Warp& warp, int lane, int axis);
#define SPECIAL(name, expression)                                        \
  {                                                                      \
    name,                                                                \
        []([[maybe_unused]] const Warp& warp, [[maybe_unused]] int lane, \
           [[maybe_unused]] int axis) -> uint64_t { return expression; } \
  }

// Time is a count of instructions, so that a seed gives the same run every time.
const std::map<std::string_view, Special>& specials() {
  static const auto* const all = new std::map<std::string_view, Special>{
      SPECIAL("%tid", warp.grid.launch.block.position(warp.index * kLanes + lane)[axis]),
      SPECIAL("%ntid", warp.grid.launch.block[axis]),
      SPECIAL("%ctaid", warp.block.index[axis]),
      SPECIAL("%nctaid", warp.grid.launch.grid[axis]),
      SPECIAL("%laneid", lane),
      SPECIAL("%warpid", warp.index),
      SPECIAL("%lanemask_eq", 1U << lane),
      SPECIAL("%lanemask_lt", (1U << lane) - 1),
      SPECIAL("%lanemask_le", (2U << lane) - 1),
      SPECIAL("%lanemask_gt", -(2U << lane)),
      SPECIAL("%lanemask_ge", -(1U << lane)),
      SPECIAL("%smid", warp.cluster.index % settings().arch.multiprocessors),
      SPECIAL("%nsmid", settings().arch.multiprocessors),
      SPECIAL("%clock", warp.grid.counters.instructions),
      SPECIAL("%clock64", warp.grid.counters.instructions),
      SPECIAL("%globaltimer", warp.grid.counters.instructions),
      SPECIAL("%dynamic_smem_size", warp.grid.launch.dynamic_shared_bytes),
      SPECIAL("%cluster_ctarank", warp.block.rank),
      SPECIAL("%cluster_nctarank", warp.grid.launch.cluster.count()),
      SPECIAL("%cluster_ctaid", warp.grid.launch.cluster.position(warp.block.rank)[axis]),
      SPECIAL("%cluster_nctaid", warp.grid.launch.cluster[axis]),
      SPECIAL("%clusterid", warp.grid.launch.clusters().position(warp.cluster.index)[axis]),
      SPECIAL("%nclusterid", warp.grid.launch.clusters()[axis])};
  return *all;
}

void move_special(Decoder& d, std::string_view name) {
  const auto found = specials().find(name.substr(0, name.find('.')));
  if (found == specials().end()) throw Unsupported{};
  const int axis = name.ends_with(".y") ? 1 : name.ends_with(".z") ? 2 : 0;
  const bool varies = name.starts_with("%tid") || name.starts_with("%lane");
  d.emit([=, to = d.value(0), special = found->second](Warp& warp, Mask lanes) {
    const uint64_t first = special(warp, 0, axis);
    for (const int lane : Lanes{lanes})
      warp.set(to, lane, varies ? special(warp, lane, axis) : first);
  });
}

// mov.b64 %rd, {%r1, %r2}, and the other way round.
void repack(Decoder& d, Type type) {
  const std::vector<Value> to = d.values(0), from = d.values(1);
  const Type part{'b', type.bits / static_cast<int>(from.size())};
  const int result_bits = type.bits / static_cast<int>(to.size());
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      uint64_t whole = 0;
      for (size_t i = 0; i < from.size(); ++i)
        whole |= part.extend(warp.get(from[i], lane)) << i * part.bits;
      for (size_t i = 0; i < to.size(); ++i) warp.set(to[i], lane, whole >> i * result_bits);
    }
  });
}

void add_to_address(Decoder& d, uint64_t amount) {
  const bool needs_rank = d.is_shared_variable(d.operand(1));
  const Value to = d.value(0), from = d.value(1);
  d.emit([=](Warp& warp, Mask lanes) {
    const uint64_t total = amount + (needs_rank ? warp.block.rank << kRankShift : 0);
    for (const int lane : Lanes{lanes}) warp.set(to, lane, warp.get(from, lane) + total);
  });
}

void move(Decoder& d) {
  const Type type = d.take_type();
  const ptx::Operand& from = d.operand(1);
  if (!from.parts.empty() || !d.operand(0).parts.empty()) return repack(d, type);
  if (from.reg < 0 && from.name.starts_with('%')) return move_special(d, from.name);
  if (d.is_shared_variable(from)) return add_to_address(d, 0);
  with_unsigned({'b', type.bits}, [&]<class T>(T) { vectorise(d, [](T a) { return a; }); });
}

void convert_address(Decoder& d) {
  const bool from_generic = d.take("to");
  const uint64_t start = window(d.take_space());
  d.require({"u64"});
  if (start == 0) return vectorise(d, [](uint64_t a) { return a; });
  add_to_address(d, from_generic ? -start : start);
}

void is_in_space(Decoder& d) {
  const uint64_t start = window(d.take_space());
  vectorise(d, [=](uint64_t a) -> uint32_t { return a >> kWindowShift == start >> kWindowShift; });
}

void map_to_block(Decoder& d) {
  d.take_space();
  with_unsigned(d.take_type(), [&]<class T>(T) {
    vectorise(d, [](T a, uint32_t rank) -> T {
      return (a & ~(T{0xff} << kRankShift)) | rank << kRankShift;
    });
  });
}

void branch(Decoder& d) {
  d.take("uni");
  if (d.statement.target < 0) throw Unsupported{};
  d.instruction.kind = Instruction::kBranch;
  d.instruction.target = d.statement.target;
}

void end_thread(Decoder& d) { d.instruction.kind = Instruction::kExit; }

void trap(Decoder& d) {
  d.emit([](Warp&, Mask) { throw Fault{"trap: the kernel gave up", -1, kLaunchFailure}; });
}

// Kernels never overlap here, so griddepcontrol has nothing to wait for.
void hint(Decoder& d) {
  d.take_space();
  d.ignore_cache_hints();
  d.ignore({"tensormap", "L1", "L2", "u32", "wait", "launch_dependents"});
  d.emit([](Warp&, Mask) {});
}

}  // namespace

Opcodes move_opcodes() {
  return {{"mov", move},
          {"cvta", convert_address},
          {"isspacep", is_in_space},
          {"mapa", map_to_block},
          {"bra", branch},
          {"ret", end_thread},
          {"exit", end_thread},
          {"trap", trap},
          {"prefetch", hint},
          {"nanosleep", hint},
          {"griddepcontrol", hint}};
}

}  // namespace gpusim
