#include "train/data/metadata.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "train/base/error.hpp"
#include "train/base/text.hpp"
#include "train/files/encodings.hpp"
#include "train/files/json.hpp"

namespace train {
namespace {

// By name, in lower case.
using Fields = std::map<std::string, std::string>;

constexpr const char* kFileColumns[] = {"file_name", "filename", "file", "image"};
constexpr const char* kCaptionColumns[] = {"text", "caption", "prompt"};
constexpr const char* kLabelColumns[] = {"label"};

std::string as_lines(std::string bytes) {
  const std::string text = decode_typed_text(std::move(bytes));
  std::string lines;
  lines.reserve(text.size());
  for (size_t at = 0; at < text.size(); ++at)
    if (text[at] != '\r' || text[at + 1] != '\n') lines += text[at] == '\r' ? '\n' : text[at];
  return lines;
}

std::string column_name(const std::string& text) {
  std::string name = in_lower_case(trimmed(text));
  std::ranges::replace(name, ' ', '_');
  return name;
}

std::optional<std::string> first_of(const Fields& fields, std::span<const char* const> names) {
  for (const char* name : names)
    if (const auto found = fields.find(name); found != fields.end()) return trimmed(found->second);
  return std::nullopt;
}

Description description_in(const Fields& fields) {
  const auto label = first_of(fields, kLabelColumns);
  return {first_of(fields, kCaptionColumns), label == "" ? std::nullopt : label};
}

MetadataRow row_of(const Fields& fields, int64_t line) {
  std::string name = first_of(fields, kFileColumns).value_or("");
  if (name.empty()) fail("has no file_name on line ", line);
  std::ranges::replace(name, '\\', '/');
  return {line, name, description_in(fields)};
}

Fields fields_of(const std::string& text, const std::string& source) {
  const Json object = parse_json(replace_non_finite(text, "null"), source);
  if (!object.is_object()) fail(source, " is not a JSON object");
  Fields fields;
  for (const auto& [key, given] : object.items()) {
    // Of several captions, the first.
    const Json& value = given.is_array() && !given.empty() ? given.front() : given;
    if (value.is_string() || value.is_number())
      fields[column_name(key)] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return fields;
}

// RFC 4180's, where a quote inside a bare field is only a character.
class CsvRecords {
 public:
  CsvRecords(const std::string& text, char separator) : text_(text), separator_(separator) {}

  // Empty at the end.
  std::vector<std::string> next() {
    line = next_line_;
    std::vector<std::string> fields;
    for (bool goes_on = at_ < text_.size(); goes_on;) {
      std::string& field = fields.emplace_back();
      const size_t start = text_.find_first_not_of(' ', at_);
      if (start != std::string::npos && text_[start] == '"') field = quoted_from(start);
      const size_t end =
          std::min(text_.find_first_of(std::string{separator_, '\n'}, at_), text_.size());
      field += text_.substr(at_, end - at_);
      goes_on = text_[end] == separator_;
      at_ = end + 1;
    }
    ++next_line_;
    return fields;
  }

  int64_t line = 0;  // on which the last record began

 private:
  std::string quoted_from(size_t quote) {
    std::string field;
    for (;; field += '"') {
      const size_t end = text_.find('"', quote + 1);
      if (end == std::string::npos) fail("has a quote on line ", line, " that is never closed");
      field += text_.substr(quote + 1, end - quote - 1);
      at_ = quote = end + 1;
      if (text_[quote] != '"') break;
    }
    const auto lines = std::ranges::count(field, '\n');
    // Two captions with a stray quote each would swallow the rows between them.
    if (const size_t after = text_.find_first_not_of(' ', at_);
        lines > 0 && after != std::string::npos && text_[after] != separator_ &&
        text_[after] != '\n')
      fail("has a quote on line ", line, " that is never closed");
    next_line_ += lines;
    return field;
  }

  const std::string& text_;
  char separator_;
  size_t at_ = 0;
  int64_t next_line_ = 1;
};

bool is_blank(const std::string& field) { return trimmed(field).empty(); }

// Passes over what a spreadsheet may have above it.
std::vector<std::string> find_header(CsvRecords& records) {
  constexpr int kMostLines = 20;
  for (int line = 0; line < kMostLines; ++line) {
    std::vector<std::string> names = records.next();
    std::ranges::transform(names, names.begin(), column_name);
    if (names.size() > 1 && std::ranges::find_first_of(names, kFileColumns) != names.end())
      return names;
  }
  return {};
}

// Only those that are read, or each short row under a vast header would cost as much as the header.
std::map<std::string, size_t> known_columns(const std::vector<std::string>& header) {
  std::map<std::string, size_t> columns;
  using Names = std::span<const char* const>;
  for (const Names names : {Names(kFileColumns), Names(kCaptionColumns), Names(kLabelColumns)})
    for (const char* name : names)
      if (const auto found = std::ranges::find(header, name); found != header.end())
        columns[name] = found - header.begin();
  return columns;
}

std::vector<MetadataRow> read_rows(CsvRecords& records, const std::vector<std::string>& header) {
  const auto columns = known_columns(header);
  std::vector<MetadataRow> rows;
  for (auto record = records.next(); !record.empty(); record = records.next()) {
    while (!record.empty() && is_blank(record.back())) record.pop_back();
    if (record.empty()) continue;
    if (record.size() > header.size() || header[record.size() - 1].empty())
      fail("has more fields on line ", records.line,
           " than its header names; put quotes around a caption that holds the separator");
    Fields fields;
    for (const auto& [name, column] : columns)
      fields[name] = column < record.size() ? record[column] : "";
    rows.push_back(row_of(fields, records.line));
  }
  return rows;
}

}  // namespace

std::string read_caption(std::string bytes) { return trimmed(as_lines(std::move(bytes))); }

Description read_description(std::string bytes) {
  return description_in(fields_of(as_lines(std::move(bytes)), "holds what"));
}

std::vector<MetadataRow> read_jsonl(std::string bytes) {
  std::istringstream lines(as_lines(std::move(bytes)));
  std::vector<MetadataRow> rows;
  int64_t number = 1;
  for (std::string line; std::getline(lines, line); ++number)
    if (!is_blank(line))
      rows.push_back(row_of(fields_of(line, concat("has a line ", number, " that")), number));
  return rows;
}

std::vector<MetadataRow> read_csv(std::string bytes) {
  const std::string text = as_lines(std::move(bytes));
  // With the wrong separator, a caption may look like a header, but only below the true one.
  std::optional<std::pair<CsvRecords, std::vector<std::string>>> best;
  std::string problem = "has no header such as file_name,text";
  for (const char separator : {',', ';', '\t'}) {
    CsvRecords records(text, separator);
    try {
      if (auto header = find_header(records);
          !header.empty() && (!best || records.line < best->first.line))
        best.emplace(records, std::move(header));
    } catch (const Error& error) {
      problem = error.what();
    }
  }
  if (!best) fail(problem);
  return read_rows(best->first, best->second);
}

}  // namespace train
