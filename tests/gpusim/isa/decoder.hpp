// Turns statements into instructions. Each family of opcodes has a table of decoding functions,
// which take the modifiers that they understand; one that is left over makes it unsupported.
#pragma once

#include <initializer_list>

#include "tests/gpusim/base/formats.hpp"
#include "tests/gpusim/machine/port.hpp"

namespace gpusim {

using Symbols = std::map<std::string_view, uint64_t>;

// `globals` has the addresses of the module's variables on the device.
std::unique_ptr<Kernel> decode_kernel(const ptx::Module& module, std::string_view name,
                                      const Symbols& globals);

struct Type {
  char kind;  // b, u, s, f, or p for a predicate
  int bits;
  Format format = kF32;  // of a float under 64 bits
  bool pair = false;     // two 16-bit floats

  bool is_float() const { return kind == 'f'; }
  uint32_t bytes() const { return bits / 8; }
  // The low `bits` bits, extended as the kind says.
  uint64_t extend(uint64_t raw) const {
    const int spare = 64 - bits;
    return kind == 's' ? static_cast<int64_t>(raw << spare) >> spare : raw << spare >> spare;
  }
};

struct Unsupported {};

class Decoder {
 public:
  struct Names {
    Symbols addresses, shared;
  };
  Decoder(Kernel& kernel, const ptx::Flow& flow, const Names& names, uint32_t index);

  // Modifiers.
  bool take(std::string_view modifier);
  // The position of the first choice that is there, or -1.
  int take_any(std::initializer_list<std::string_view> choices);
  int require_any(std::initializer_list<std::string_view> choices);
  void require(std::initializer_list<std::string_view> modifiers);
  void ignore(std::initializer_list<std::string_view> modifiers);
  // The rest of a modifier that starts so.
  std::string_view take_suffix(std::string_view prefix);
  Type take_type();
  Space take_space();
  Atomicity take_scope(Atomicity otherwise);
  void ignore_cache_hints();
  bool has_leftovers() const { return !modifiers_.empty(); }

  // Operands.
  size_t count() const { return statement.operands.size(); }
  const ptx::Operand& operand(size_t index) const;
  Value value(const ptx::Operand& operand);
  Value value(size_t index) { return value(operand(index)); }
  // The parts of a list or pair, or one value by itself.
  std::vector<Value> values(const ptx::Operand& operand);
  std::vector<Value> values(size_t index) { return values(operand(index)); }
  uint64_t number(size_t index) const;
  Address address(size_t index, Space space);
  Value constant(uint64_t bits);
  bool is_shared_variable(const ptx::Operand& operand) const;
  bool is_predicate(const ptx::Operand& operand) const;
  bool is_ever_read(const ptx::Operand& operand) const;

  void emit(std::function<void(Warp&, Mask)> run) { instruction.run = std::move(run); }
  void needs_whole_warp() { instruction.members = constant(kAllLanes); }

  Kernel& kernel;
  const ptx::Statement& statement;
  Instruction& instruction;
  std::string_view opcode;  // up to the first dot

 private:
  const ptx::Flow& flow_;
  const Names& names_;
  std::vector<std::string_view> modifiers_;
};

using Opcodes = std::map<std::string_view, void (*)(Decoder&)>;

// An opcode that serves both integers and floats is in both tables.
Opcodes integer_opcodes();
Opcodes float_opcodes();
Opcodes convert_opcodes();
Opcodes move_opcodes();
Opcodes memory_opcodes();
Opcodes warp_opcodes();
Opcodes barrier_opcodes();
Opcodes mbarrier_opcodes();
Opcodes copy_opcodes();
Opcodes mma_opcodes();
Opcodes wgmma_opcodes();

}  // namespace gpusim
