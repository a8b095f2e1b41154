// Lays out a kernel's variables, and decodes its statements.
#include <set>
#include <utility>

#include "tests/gpusim/isa/decoder.hpp"
#include "tests/gpusim/machine/report.hpp"

namespace gpusim {
namespace {

uint32_t place(const ptx::Variable& variable, uint32_t& end) {
  const auto start = static_cast<uint32_t>(round_up(end, variable.alignment));
  end = start + variable.bytes;
  return start;
}

void collect_names(const std::vector<ptx::Operand>& operands, std::set<std::string_view>& names) {
  for (const ptx::Operand& operand : operands) {
    if (operand.reg < 0) names.insert(operand.name);
    collect_names(operand.parts, names);
  }
}

Decoder::Names lay_out(Kernel& kernel, const Symbols& globals) {
  Decoder::Names names{.addresses = globals};
  for (const ptx::Variable& parameter : kernel.function.parameters)
    kernel.parameter_offsets.push_back(names.addresses[parameter.name] =
                                           place(parameter, kernel.parameter_bytes));
  std::set<std::string_view> used;
  for (const ptx::Statement& statement : kernel.function.statements)
    collect_names(statement.operands, used);

  std::vector<std::string_view> dynamic;
  uint64_t dynamic_alignment = 1;
  for (const auto* variables :
       {&kernel.module->variables, &std::as_const(kernel.function.variables)}) {
    for (const ptx::Variable& variable : *variables) {
      if (!used.contains(variable.name)) continue;
      if (variable.space == ".local")
        names.addresses[variable.name] = place(variable, kernel.local_bytes);
      if (variable.space != ".shared") continue;
      if (variable.external) {
        dynamic.push_back(variable.name);
        dynamic_alignment = std::max(dynamic_alignment, variable.alignment);
      } else {
        names.shared[variable.name] = kSharedStart + place(variable, kernel.static_shared_bytes);
      }
    }
  }
  kernel.dynamic_shared_start = round_up(kernel.static_shared_bytes, dynamic_alignment);
  for (const std::string_view name : dynamic)
    names.shared[name] = kSharedStart + kernel.dynamic_shared_start;
  return names;
}

const std::vector<Opcodes>& families() {
  static const auto* const all =
      new std::vector{integer_opcodes(), float_opcodes(), convert_opcodes(), move_opcodes(),
                      memory_opcodes(),  warp_opcodes(),  barrier_opcodes(), mbarrier_opcodes(),
                      copy_opcodes(),    mma_opcodes(),   wgmma_opcodes()};
  return *all;
}

std::string why_unsupported(const Kernel& kernel, uint32_t index) {
  const std::vector<ptx::Statement>& statements = kernel.function.statements;
  const std::string_view opcode = statements[index].opcode;
  // A call begins with the stores of its arguments.
  const bool calls = opcode.starts_with("call") || opcode.starts_with("st.param");
  for (size_t i = index; calls && i < statements.size(); ++i)
    for (const ptx::Operand& operand : statements[i].operands)
      if (statements[i].opcode.starts_with("call") && operand.kind == ptx::Operand::kName)
        return text("unsupported: a call of the device function ", demangle(operand.name));
  std::set<std::string_view> used;
  collect_names(statements[index].operands, used);
  for (const ptx::Variable& variable : kernel.module->variables)
    if (variable.starts_as_address && used.contains(variable.name))
      return describe_unsupported(variable);
  return text("unsupported: the simulator lacks the instruction ", opcode, " in this form");
}

// Code that never runs may hold anything, such as the call behind an assertion.
void decode_statement(Kernel& kernel, const ptx::Flow& flow, const Decoder::Names& names,
                      uint32_t index) {
  for (const Opcodes& family : families()) {
    Decoder decoder(kernel, flow, names, index);
    const auto found = family.find(decoder.opcode);
    if (found == family.end()) continue;
    try {
      found->second(decoder);
      if (!decoder.has_leftovers()) return;
    } catch (const Unsupported&) {
      continue;
    }
  }
  kernel.code[index] = {.run = [](Warp& warp, Mask) {
    fault(-1, why_unsupported(warp.grid.kernel, warp.statement));
  }};
}

void list_slots(const ptx::Statement& statement, const ptx::Flow& flow, Instruction& instruction) {
  if (statement.opcode.starts_with("wgmma")) return;  // it watches its own
  const ptx::Uses uses = ptx::uses_of(statement);
  for (const int reg : uses.read) instruction.slots_read.push_back(flow.slot[reg]);
  for (const int reg : uses.written) instruction.slots_written.push_back(flow.slot[reg]);
  instruction.copies_register = statement.opcode.starts_with("mov.") && statement.guard < 0 &&
                                uses.read.size() == 1 && uses.written.size() == 1;
}

}  // namespace

std::unique_ptr<Kernel> decode_kernel(const ptx::Module& module, std::string_view name,
                                      const Symbols& globals) {
  auto kernel =
      std::make_unique<Kernel>(Kernel{&module, ptx::parse_kernel(module.kernels.at(name))});
  const std::vector<ptx::Statement>& statements = kernel->function.statements;
  const ptx::Flow flow = ptx::analyse(kernel->function);
  const Decoder::Names names = lay_out(*kernel, globals);
  kernel->slots = flow.slots;
  kernel->code.resize(statements.size() + 1);
  kernel->code.back().kind = Instruction::kExit;
  for (uint32_t i = 0; i < statements.size(); ++i) decode_statement(*kernel, flow, names, i);
  for (uint32_t i = 0; i < kernel->code.size(); ++i) {
    Instruction& instruction = kernel->code[i];
    instruction.rank = flow.rank[i];
    if (i == statements.size()) break;
    if (statements[i].guard >= 0)
      instruction.guard = {.slot = flow.slot[statements[i].guard],
                           .negated = statements[i].guard_negated};
    if (kernel->has_wgmma) list_slots(statements[i], flow, instruction);
  }
  return kernel;
}

}  // namespace gpusim
