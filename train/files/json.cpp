#include "train/files/json.hpp"

#include <yaml-cpp/yaml.h>

#include <nlohmann/json.hpp>
#include <set>

#include "train/base/error.hpp"
#include "train/files/encodings.hpp"

namespace train {
namespace {

[[noreturn]] void refuse_nesting(const std::string& source) {
  fail(source, " nests more than ", kMaxNesting, " levels deep, which is the limit");
}

class YamlConverter {
 public:
  explicit YamlConverter(std::string source) : source_(std::move(source)) {}

  Json convert(const YAML::Node& node, int depth = 0) {  // NOLINT(misc-no-recursion)
    // Aliases can make a small file stand for an enormous tree.
    constexpr int kMaxValues = 10'000;
    if (depth > kMaxNesting) refuse_nesting(source_);
    if (++values_ > kMaxValues) fail(source_, " has more than ", kMaxValues, " values, the limit");
    if (node.IsScalar()) return node.Scalar();
    if (!node.IsSequence() && !node.IsMap()) return nullptr;
    Json result = node.IsMap() ? Json::object() : Json::array();
    for (const auto& entry : node) {
      if (node.IsSequence()) {
        result.push_back(convert(entry, depth + 1));
        continue;
      }
      const std::string& key = entry.first.Scalar();
      if (result.contains(key))
        fail(source_, ", line ", entry.first.Mark().line + 1, ": ", key,
             " is given twice; keep one");
      result[key] = convert(entry.second, depth + 1);
    }
    return result;
  }

 private:
  std::string source_;
  int values_ = 0;
};

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Json parse_json(const std::string& text, const std::string& source) {
  std::vector<std::set<std::string>> keys(kMaxNesting + 2);
  std::vector<int> entries(kMaxNesting + 2);
  const auto inspect = [&](int depth, Json::parse_event_t event, const Json& value) {
    using Event = Json::parse_event_t;
    constexpr int kMostEntries = 20'000;  // the parser's time grows with their square
    if (depth > kMaxNesting) refuse_nesting(source);
    const bool opens = event == Event::object_start || event == Event::array_start;
    if (opens) entries[depth + 1] = 0;
    if ((opens || event == Event::value) && ++entries[depth] > kMostEntries)
      fail(source, " has a list or an object of over ", kMostEntries, " entries, the limit");
    if (event == Event::object_start) keys[depth + 1].clear();
    if (event == Event::key && !keys[depth].insert(value.get<std::string>()).second)
      fail(source, ": ", value.get<std::string>(), " is given twice; keep one");
    return true;
  };
  try {
    return Json::parse(text, inspect, true, true);
  } catch (const Json::exception& error) {
    const std::string message = error.what();
    fail(source, " is not valid JSON: ", message.substr(message.find("] ") + 2));
  }
}

std::string replace_non_finite(const std::string& text, const char* replacement) {
  std::string result;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (in_string || text.compare(at, word.size(), word) != 0) continue;
      result += replacement;
      at += word.size();
    }
    if (at == text.size()) break;
    result += text[at];
    if (text[at] == '"') in_string = !in_string;
    if (in_string && text[at] == '\\' && at + 1 < text.size()) result += text[++at];
  }
  return result;
}

Json parse_yaml(const std::string& text, const std::string& source) {
  try {
    const YAML::Node first = YAML::Load(text);
    Json result = YamlConverter(source).convert(first);
    if (first.IsMap()) {
      const std::vector<YAML::Node> documents = YAML::LoadAll(text);
      for (size_t i = 1; i < documents.size(); ++i)
        if (!documents[i].IsNull())
          fail(source, ", line ", documents[i].Mark().line + 1,
               ": a second YAML document starts here; remove the --- before it");
    }
    return result;
  } catch (const YAML::Exception& error) {
    fail(source, ", line ", error.mark.line + 1, ", column ", error.mark.column + 1,
         ": not valid YAML: ", error.msg,
         text.find("\n\t") != std::string::npos ? "; indent with spaces, not tabs" : "");
  }
}

Json read_json(const fs::path& path) {
  return parse_json(replace_non_finite(read_text(path), "\"not finite\""), path.string());
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, dump(value, 2) + "\n");
}

std::string json_line(const Json& value) { return dump(value, -1); }

}  // namespace train
