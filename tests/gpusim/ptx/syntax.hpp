// PTX as written. Every string points into the program's own text.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gpusim::ptx {

struct Operand {
  enum Kind : uint8_t {
    kName,
    kNumber,
    kList,     // {a, b} or (a, b)
    kPair,     // a|b
    kAddress,  // [a + number], or [a, {b, c}]
  };
  Kind kind = kName;
  bool negated = false;
  int reg = -1;  // of a name, its index among the function's registers
  std::string_view name;
  uint64_t number = 0;  // a value's bits, or what is added to a name
  std::vector<Operand> parts;
};

struct Statement {
  std::string_view text, opcode;
  std::vector<Operand> operands;
  int guard = -1;
  bool guard_negated = false;
  int target = -1;    // of a branch
  int location = -1;  // in the function's locations
};

struct Location {
  int file, line;
  int caller;  // the location that this was inlined at, or -1
};

struct Variable {
  std::string_view space, name;
  uint64_t bytes = 0, alignment = 1;
  bool external = false;
  bool starts_as_address = false;  // which is unsupported, so it gets no memory
  std::vector<uint8_t> initial;
};

struct Function {
  std::string_view name;
  std::vector<Variable> parameters, variables;
  std::map<std::string_view, std::array<uint32_t, 3>> directives;  // .maxntid and the like
  std::vector<Statement> statements;
  std::vector<int> register_bits;  // 0 for a predicate
  std::vector<Location> locations;
};

struct Module {
  std::vector<Variable> variables;
  std::map<std::string_view, std::string_view> kernels;  // their text, parsed on first use
  std::map<int, std::string_view> files;
};

Module parse_module(std::string_view source);
Function parse_kernel(std::string_view source);

// "a.cuh:12, from b.cu:80", or a hint at how to get that.
std::string describe_location(const Module& module, const Function& function, int location);

}  // namespace gpusim::ptx
