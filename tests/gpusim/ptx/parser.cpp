#include <tuple>

#include "tests/gpusim/ptx/syntax.hpp"
#include "tests/gpusim/ptx/tokens.hpp"

namespace gpusim::ptx {
namespace {

bool is_space(std::string_view word) {
  return word == ".global" || word == ".const" || word == ".shared" || word == ".local" ||
         word == ".param";
}

// Of ".b8", ".f32" and so on; 0 for any other word.
int bits_of(std::string_view type) {
  const size_t digits = type.find_first_of("0123456789");
  return digits == std::string_view::npos ? 0 : std::stoi(std::string(type.substr(digits)));
}

// From the space on: .global .align 4 .b8 name[8] = {1, 2}
Variable parse_variable(Tokens& in) {
  Variable variable{.space = in.next()};
  uint64_t element = 0;
  while (in.peek().starts_with('.')) {
    const std::string_view word = in.next();
    // What follows .ptr describes the memory that a parameter points to.
    if (word == ".align" && element != 0) in.number();
    if (word == ".align" && element == 0) variable.alignment = in.number();
    if (element == 0) element = bits_of(word) / 8;
  }
  variable.name = in.next();
  variable.bytes = element;
  variable.alignment = std::max(variable.alignment, element);
  for (; in.accept("["); in.expect("]")) variable.bytes *= in.at_number() ? in.number() : 0;
  if (!in.accept("=")) return variable;
  while (in.peek() != ";") {
    if (in.peek().empty()) in.unexpected();
    if (in.at_number()) {
      const uint64_t value = in.number();
      for (uint64_t byte = 0; byte < element; ++byte) variable.initial.push_back(value >> 8 * byte);
    } else if (in.next().find_first_of("{,}") != 0) {
      variable.starts_as_address = true;
    }
  }
  return variable;
}

class KernelParser {
 public:
  explicit KernelParser(std::string_view source) : in_(source) {}

  Function parse() {
    function_.name = in_.next();
    in_.expect("(");
    for (; !in_.accept(")"); in_.accept(",")) function_.parameters.push_back(parse_variable(in_));
    while (in_.peek() != "{") {
      auto& values = function_.directives[in_.next()] = {1, 1, 1};
      for (int i = 0; in_.at_number(); in_.accept(",")) values.at(i++) = in_.number();
    }
    parse_scope();
    return std::move(function_);
  }

 private:
  struct Declaration {
    int first, count;  // a count of 0 is a plain name, and any other stands for name<count>
  };
  struct Scope {
    std::map<std::string_view, Declaration> registers;
    std::map<std::string_view, int> labels;
  };

  void parse_scope() {
    const size_t first = function_.statements.size();
    scopes_.emplace_back();
    for (in_.expect("{"); !in_.accept("}");) parse_item();
    // Inline assembly repeats its labels, each time in a scope of its own.
    const auto& labels = scopes_.back().labels;
    for (size_t i = first; i < function_.statements.size() && !labels.empty(); ++i) {
      Statement& statement = function_.statements[i];
      if (statement.target >= 0 || !statement.opcode.starts_with("bra")) continue;
      const auto label = labels.find(statement.operands.at(0).name);
      if (label != labels.end()) statement.target = label->second;
    }
    scopes_.pop_back();
  }

  void parse_item() {
    const std::string_view word = in_.peek();
    if (word == "{") return parse_scope();
    if (word.starts_with(".reg")) return parse_registers();
    if (in_.accept(".loc")) return parse_location();
    if (in_.accept(";")) return;
    if (is_space(word)) return function_.variables.push_back(parse_variable(in_));
    if (word == ".pragma") return in_.skip_line();
    if (word.empty() || word.starts_with('.')) in_.unexpected();
    parse_statement();
  }

  void parse_registers() {
    std::string_view type = in_.next();  // ".reg.b32" is also written
    if (type == ".reg") type = in_.next();
    if (in_.peek().starts_with('.')) in_.unexpected();
    do {
      Declaration& declared = scopes_.back().registers[in_.next()];
      declared = {static_cast<int>(function_.register_bits.size()), 0};
      if (in_.accept("<")) declared.count = static_cast<int>(in_.number()), in_.expect(">");
      function_.register_bits.resize(declared.first + std::max(declared.count, 1), bits_of(type));
    } while (in_.accept(","));
  }

  int find_register(std::string_view name) const {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    // NOLINTNEXTLINE(modernize-loop-convert): older Clang cannot compile views::reverse
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      auto found = scope->registers.find(name);
      if (found != scope->registers.end() && found->second.count == 0) return found->second.first;
      found = scope->registers.find(stem);
      if (found == scope->registers.end() || stem == name) continue;
      const int index = std::stoi(std::string(name.substr(stem.size())));
      if (index < found->second.count) return found->second.first + index;
    }
    return -1;
  }

  // .loc 1 60 3, function_name $L__info_string1, inlined_at 1 98 7
  void parse_location() {
    const auto position = [&] { return Position{in_.number(), in_.number(), in_.number()}; };
    const Position here = position();
    int caller = -1;
    while (in_.accept(",")) {
      if (in_.accept("inlined_at")) {
        const auto found = latest_.find(position());
        if (found != latest_.end()) caller = found->second;
      } else {
        in_.expect("function_name");
        parse_operand();
      }
    }
    latest_[here] = static_cast<int>(function_.locations.size());
    function_.locations.push_back({static_cast<int>(here[0]), static_cast<int>(here[1]), caller});
  }

  void parse_statement() {
    Statement statement{.location = static_cast<int>(function_.locations.size()) - 1};
    const char* start = in_.peek().data();
    if (in_.accept("@")) {
      statement.guard_negated = in_.accept("!");
      statement.guard = find_register(in_.next());
    }
    statement.opcode = in_.next();
    if (in_.accept(":")) {
      scopes_.back().labels[statement.opcode] = static_cast<int>(function_.statements.size());
      return;
    }
    for (; in_.peek() != ";"; in_.accept(",")) statement.operands.push_back(parse_operand());
    statement.text = {start, std::to_address(in_.peek().begin())};
    function_.statements.push_back(std::move(statement));
  }

  Operand parse_group(Operand::Kind kind, std::string_view close) {
    Operand group{.kind = kind};
    for (; !in_.accept(close); in_.accept(",")) group.parts.push_back(parse_operand());
    return group;
  }

  Operand parse_operand() {
    if (in_.accept("{")) return parse_group(Operand::kList, "}");
    if (in_.accept("(")) return parse_group(Operand::kList, ")");
    if (in_.accept("[")) return parse_group(Operand::kAddress, "]");
    if (in_.peek().empty()) in_.unexpected();
    Operand operand{.kind = in_.at_number() ? Operand::kNumber : Operand::kName};
    if (operand.kind == Operand::kNumber) {
      operand.name = in_.peek();
      operand.number = in_.number();
    } else {
      operand.negated = in_.accept("!");
      operand.name = in_.next();
      operand.reg = find_register(operand.name);
    }
    if (in_.accept("+") || in_.peek() == "-") operand.number += in_.number();
    if (!in_.accept("|")) return operand;
    return {.kind = Operand::kPair, .parts = {operand, parse_operand()}};
  }

  using Position = std::array<uint64_t, 3>;
  Tokens in_;
  Function function_;
  std::vector<Scope> scopes_;
  std::map<Position, int> latest_;
};

}  // namespace

Function parse_kernel(std::string_view source) { return KernelParser(source).parse(); }

Module parse_module(std::string_view source) {
  Module module;
  for (Tokens in(source); !in.peek().empty();) {
    const bool external = in.accept(".extern");
    const std::string_view word = in.peek();
    if (is_space(word)) {
      module.variables.push_back(parse_variable(in));
      module.variables.back().external = external;
    } else if (in.accept(".entry")) {
      const std::string_view name = in.peek();
      module.kernels[name] = in.skip_definition();
    } else if (in.accept(".file")) {
      const auto index = static_cast<int>(in.number());
      module.files[index] = in.peek().substr(1, in.peek().size() - 2);
      in.skip_line();
    } else if (word == ".func" || word == ".section") {
      in.skip_definition();
    } else if (word == ".version" || word == ".target" || word == ".address_size") {
      in.skip_line();
    } else if (!in.accept(".visible") && !in.accept(".weak") && !in.accept(";")) {
      in.unexpected();
    }
  }
  return module;
}

std::string describe_location(const Module& module, const Function& function, int location) {
  if (location < 0) return "an unknown line (compile with -lineinfo)";
  const auto [file, line, caller] = function.locations[location];
  const std::string_view path = module.files.at(file);
  const std::string here = text(path.substr(path.rfind('/') + 1), ":", line);
  return caller < 0 ? here : text(here, ", from ", describe_location(module, function, caller));
}

}  // namespace gpusim::ptx
