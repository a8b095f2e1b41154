#include "tests/gpusim/machine/records.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/machine/report.hpp"
#include "tests/gpusim/memory/allocations.hpp"

namespace gpusim {
namespace {

// One write, since several ranks may share the file.
void append_line(const std::string& path, const nlohmann::ordered_json& line) {
  std::ofstream file(path, std::ios::app);
  file << line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n" << std::flush;
  if (!file) stop(text("cannot write ", path));
}

}  // namespace

void write_counters(const Grid& grid) {
  const Counters& counted = grid.counters;
  const Launch& launch = grid.launch;
  uint64_t conflicts = 0;
  std::map<std::string, uint64_t> by_line;
  for (const auto& [statement, count] : counted.bank_conflicts) {
    conflicts += count;
    by_line[source_line(grid.kernel, statement)] += count;
  }
  const nlohmann::ordered_json line{
      {"kernel", kernel_name(grid.kernel)},
      {"symbol", grid.kernel.function.name},
      {"device", launch.device},
      {"grid", {launch.grid.x, launch.grid.y, launch.grid.z}},
      {"block", {launch.block.x, launch.block.y, launch.block.z}},
      {"shared_bytes", grid.kernel.static_shared_bytes + launch.dynamic_shared_bytes},
      {"registers", launch.registers},
      {"allocated_bytes", allocations().used(launch.device)},
      {"blocks_run", counted.blocks},
      {"instructions", counted.instructions},
      {"matrix_instructions", counted.matrix_instructions},
      {"multiply_adds", counted.multiply_adds},
      {"global_bytes_read", counted.read.bytes},
      {"global_bytes_written", counted.written.bytes},
      {"global_sectors_read", counted.read.sectors},
      {"global_sectors_written", counted.written.sectors},
      {"global_sectors_missed", counted.read.missed + counted.written.missed},
      {"bank_conflicts", conflicts},
      {"bank_conflicts_by_line", by_line}};
  append_line(settings().counters_file, line);
}

void write_timeline(const std::string& what, uint64_t bytes,
                    const std::vector<NamedRange>& ranges) {
  auto listed = nlohmann::ordered_json::array();
  for (const auto& [number, name] : ranges) listed.push_back({{"number", number}, {"name", name}});
  append_line(settings().timeline_file, {{"what", what}, {"bytes", bytes}, {"ranges", listed}});
}

void write_coverage(const Kernel& kernel) {
  nlohmann::ordered_json statements;
  for (uint32_t i = 0; i < kernel.function.statements.size(); ++i) {
    if (kernel.code[i].coverage != Instruction::Coverage::run) continue;
    kernel.code[i].coverage = Instruction::Coverage::written;
    const std::string_view code = kernel.function.statements[i].text;
    statements.push_back({{"offset", code.data() - kernel.function.name.data()},
                          {"code", code},
                          {"line", source_line(kernel, i)}});
  }
  if (!statements.empty())
    append_line(settings().coverage_file,
                {{"symbol", kernel.function.name}, {"statements", statements}});
}

}  // namespace gpusim
