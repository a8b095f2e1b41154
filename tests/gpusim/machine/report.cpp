#include "tests/gpusim/machine/report.hpp"

#include <cxxabi.h>

#include <algorithm>

namespace gpusim {
namespace {

std::string spell(Dim3 at) { return text("(", at.x, ",", at.y, ",", at.z, ")"); }

std::string where(const Kernel& kernel, uint32_t statement) {
  constexpr size_t kLongest = 110;
  if (statement >= kernel.function.statements.size()) return " at the kernel's end";
  std::string code(kernel.function.statements[statement].text);
  std::ranges::replace(code, '\t', ' ');
  if (code.size() > kLongest) code = code.substr(0, kLongest) + "...";
  return text(" at ", source_line(kernel, statement), "\n    ", code);
}

std::string thread_of(const Warp& warp, int lane) {
  return text("block ", spell(warp.block.index), ", thread ",
              spell(warp.grid.launch.block.position(warp.index * kLanes + lane)));
}

std::string who(const Grid& grid, const Access& access) {
  const Launch& launch = grid.launch;
  const uint32_t warps = grid.warps_per_block();
  const uint32_t warp = access.agent / kAgentsPerWarp, lane = access.agent % kAgentsPerWarp;
  const bool is_thread = warp / warps < launch.cluster.count();
  const Dim3 at = launch.clusters().position(grid.started[access.cluster - 1]);
  const Dim3 size = launch.cluster, in = size.position(is_thread ? warp / warps : 0);
  const Dim3 block{at.x * size.x + in.x, at.y * size.y + in.y, at.z * size.z + in.z};
  const std::string agent =
      !is_thread ? "asynchronously"
      : lane == kLanes
          ? text("warp ", warp % warps)
          : text("thread ", spell(launch.block.position(warp % warps * kLanes + lane)));
  return text("block ", spell(block), ", ", agent, access.time == kInFlight ? ", in flight," : "");
}

}  // namespace

std::string demangle(std::string_view symbol) {
  const std::string mangled(symbol);
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), std::free);
  return plain && mangled.starts_with("_Z") ? plain.get() : mangled;
}

std::string kernel_name(const Kernel& kernel) { return demangle(kernel.function.name); }

std::string source_line(const Kernel& kernel, uint32_t statement) {
  const int location = kernel.function.statements.at(statement).location;
  return ptx::describe_location(*kernel.module, kernel.function, location);
}

std::string describe(const Grid& grid, const Fault& fault) {
  constexpr size_t kLongestName = 200;
  const Warp& warp = *grid.current;
  const int lane = fault.lane >= 0 && fault.lane < kLanes ? fault.lane : first_lane(warp.active);
  return text(fault.message, "\n  in kernel ", kernel_name(grid.kernel).substr(0, kLongestName),
              "\n  by ", thread_of(warp, lane), where(grid.kernel, warp.statement));
}

std::string describe(const Grid& grid, const Race& race) {
  const bool shared = race.region->is_shared();
  const std::string what =
      text(race.now_writes ? "a write" : "a read", " of byte ", race.offset, " of ",
           shared ? "shared memory" : text("an allocation of ", race.region->size(), " bytes"));
  const char* earlier = race.earlier_wrote ? "write" : "read";
  const std::string message =
      race.kind == Race::kUnfenced
          ? text("missing proxy fence: ", what, " has no fence.proxy.async after the last write")
          : text("race in ", shared ? "shared" : "global", " memory: ", what,
                 " is not ordered after another ", earlier);
  return text(describe(grid, Fault{message, race.lane}), "\n  that ", earlier, " was by ",
              who(grid, race.earlier), where(grid.kernel, race.earlier.statement));
}

std::string describe_unsupported(const ptx::Variable& variable) {
  return text("unsupported: the variable ", demangle(variable.name),
              ", whose initial value holds an address");
}

std::string describe_stuck(const Grid& grid, const std::vector<std::unique_ptr<Cluster>>& resident,
                           uint64_t unstarted_clusters) {
  const uint64_t size = grid.launch.cluster.count();
  std::string report;
  if (unstarted_clusters > 0)
    report += text("\n  ", resident.size() * size, " blocks fill the device, so the other ",
                   unstarted_clusters * size, " cannot start");
  report += text("\n  in kernel ", kernel_name(grid.kernel));
  std::map<uint32_t, std::vector<const Warp*>> waiting;
  for (const auto& cluster : resident)
    for (const Warp* warp : cluster->running) waiting[warp->statement].push_back(warp);
  for (const auto& [statement, warps] : waiting)
    report += text("\n  ", warps.size(), " warp(s), first ",
                   thread_of(*warps[0], first_lane(warps[0]->active)), ", wait",
                   where(grid.kernel, statement));
  return report;
}

}  // namespace gpusim
