#include "tests/gpusim/isa/decoder.hpp"

#include <algorithm>

namespace gpusim {

Decoder::Decoder(Kernel& kernel, const ptx::Flow& flow, const Names& names, uint32_t index)
    : kernel(kernel),
      statement(kernel.function.statements[index]),
      instruction(kernel.code[index]),
      flow_(flow),
      names_(names) {
  std::string_view rest = statement.opcode;
  for (size_t dot = 0; (dot = rest.rfind('.')) != std::string_view::npos;
       rest = rest.substr(0, dot))
    modifiers_.insert(modifiers_.begin(), rest.substr(dot + 1));
  opcode = rest;
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_any(std::initializer_list<std::string_view> choices) {
  for (const std::string_view modifier : modifiers_) {
    const auto* found = std::ranges::find(choices, modifier);
    if (found != choices.end() && take(modifier)) return static_cast<int>(found - choices.begin());
  }
  return -1;
}

int Decoder::require_any(std::initializer_list<std::string_view> choices) {
  const int found = take_any(choices);
  if (found < 0) throw Unsupported{};
  return found;
}

void Decoder::require(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) require_any({modifier});
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

std::string_view Decoder::take_suffix(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_)
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  throw Unsupported{};
}

Type Decoder::take_type() {
  static const std::map<std::string_view, Type> kTypes{
      {"b8", {'b', 8}},           {"b16", {'b', 16}},
      {"b32", {'b', 32}},         {"b64", {'b', 64}},
      {"u8", {'u', 8}},           {"u16", {'u', 16}},
      {"u32", {'u', 32}},         {"u64", {'u', 64}},
      {"s8", {'s', 8}},           {"s16", {'s', 16}},
      {"s32", {'s', 32}},         {"s64", {'s', 64}},
      {"f32", {'f', 32}},         {"f64", {'f', 64}},
      {"f16", {'f', 16, kF16}},   {"f16x2", {'f', 32, kF16, true}},
      {"bf16", {'f', 16, kBf16}}, {"bf16x2", {'f', 32, kBf16, true}},
      {"tf32", {'f', 32, kTf32}}, {"pred", {'p', 32}}};
  for (const std::string_view modifier : modifiers_)
    if (kTypes.contains(modifier) && take(modifier)) return kTypes.at(modifier);
  throw Unsupported{};
}

Space Decoder::take_space() {
  constexpr Space kSpaces[] = {Space::generic, Space::global,   Space::global,
                               Space::shared,  Space::shared,   Space::cluster_shared,
                               Space::local,   Space::parameter};
  return kSpaces[1 + take_any({"global", "const", "shared", "shared::cta", "shared::cluster",
                               "local", "param"})];
}

Atomicity Decoder::take_scope(Atomicity otherwise) {
  const int scope = take_any({"cta", "cluster", "gpu", "gl", "sys"});
  return scope < 0 ? otherwise : scope < 2 ? Atomicity::cluster : Atomicity::device;
}

void Decoder::ignore_cache_hints() {
  ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"});
  std::erase_if(modifiers_, [](std::string_view modifier) {
    return modifier.starts_with("L1::") || modifier.starts_with("L2::");
  });
}

const ptx::Operand& Decoder::operand(size_t index) const {
  if (index >= count()) throw Unsupported{};
  return statement.operands[index];
}

Value Decoder::constant(uint64_t bits) {
  auto& words = kernel.constants[bits];
  std::fill_n(words.begin(), kLanes, static_cast<uint32_t>(bits));
  std::fill_n(words.begin() + kLanes, kLanes, static_cast<uint32_t>(bits >> 32));
  return {.constant = words.data(), .wide = true};
}

Value Decoder::value(const ptx::Operand& operand) {
  if (operand.kind == ptx::Operand::kNumber) return constant(operand.number);
  if (operand.kind != ptx::Operand::kName) throw Unsupported{};
  if (operand.reg >= 0)
    return {nullptr, flow_.slot[operand.reg], kernel.function.register_bits[operand.reg] == 64,
            operand.negated};
  if (operand.name == "_") return {};
  if (operand.name == "WARP_SZ") return constant(kLanes);
  for (const Symbols* symbols : {&names_.addresses, &names_.shared})
    if (symbols->contains(operand.name))
      return constant(symbols->at(operand.name) + operand.number);
  throw Unsupported{};
}

std::vector<Value> Decoder::values(const ptx::Operand& operand) {
  if (operand.parts.empty()) return {value(operand)};
  std::vector<Value> all;
  all.reserve(operand.parts.size());
  for (const ptx::Operand& part : operand.parts) all.push_back(value(part));
  return all;
}

uint64_t Decoder::number(size_t index) const {
  if (operand(index).kind != ptx::Operand::kNumber) throw Unsupported{};
  return operand(index).number;
}

Address Decoder::address(size_t index, Space space) {
  if (operand(index).kind != ptx::Operand::kAddress) throw Unsupported{};
  const ptx::Operand& base = operand(index).parts.at(0);
  const auto offset = static_cast<int64_t>(base.reg >= 0 ? base.number : 0);
  return {space, value(base), offset, is_shared_variable(base)};
}

bool Decoder::is_shared_variable(const ptx::Operand& operand) const {
  return operand.reg < 0 && names_.shared.contains(operand.name);
}

bool Decoder::is_predicate(const ptx::Operand& operand) const {
  return operand.reg >= 0 && kernel.function.register_bits[operand.reg] == 0;
}

bool Decoder::is_ever_read(const ptx::Operand& operand) const {
  return operand.reg >= 0 && flow_.ever_read[operand.reg];
}

}  // namespace gpusim
