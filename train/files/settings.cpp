#include "train/files/settings.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

#include "train/base/error.hpp"
#include "train/base/text.hpp"
#include "train/files/encodings.hpp"

namespace train {
namespace {

// Takes 1_000, +5 and 1e-4, as people type them.
template <class Number>
std::optional<Number> parse_number(std::string text) {
  text = trimmed(text);
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<bool> parse_flag(const std::string& text) {
  const std::string word = in_lower_case(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

// Python's None counts, since model configs get pasted from there.
bool means_null(const Json& value) { return value.is_null() || value == "None"; }

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j)
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
  }
  return row.back();
}

// How far `key` is from `known`. Other trainers' names mostly hold ours (batch_size, num_steps), or
// spell out its initials (learning_rate).
double unlikeness(const std::string& key, const std::string& known) {
  std::string initials;
  for (size_t i = 0; i < key.size(); ++i)
    if (i == 0 || key[i - 1] == '_') initials += key[i];
  const double distance = static_cast<double>(edit_distance(key, known)) /
                          static_cast<double>(std::max(key.size(), known.size()));
  const bool holds = key.find(known) != std::string::npos || known.find(key) != std::string::npos;
  return initials == known ? 0 : holds ? distance / 2 : distance;
}

std::string apply_override(Json& root, const std::string& argument) {
  const size_t equals = argument.find('=');
  if (equals == std::string::npos || equals == 0)
    fail("the argument '", argument, "' is not of the form key=value, such as steps=100");
  std::string name = trimmed(argument.substr(0, equals));
  const std::string value = trimmed(argument.substr(equals + 1));
  if (value.empty()) fail(name, " has no value on the command line; write ", name, "=VALUE");

  Json* object = &root;
  std::string key = name;
  if (const size_t dot = name.find('.'); dot != std::string::npos) {
    object = &root[name.substr(0, dot)];
    key = name.substr(dot + 1);
    if (!object->is_object())
      fail(name, " cannot be set, because ", name.substr(0, dot),
           " is not a section of the config");
  }
  const bool is_yaml = value == "null" || (value.starts_with('[') && value.ends_with(']'));
  (*object)[key] = is_yaml ? parse_yaml(value, "the value of " + name) : Json(value);
  return name;
}

}  // namespace

Settings::Settings(const Json& object, std::string source)
    : object_(std::make_shared<Json>(object)), source_(std::move(source)) {
  if (!object.is_object())
    fail(source_,
         " must hold keys with values, such as 'steps: 100', with a space after the colon");
}

Settings Settings::from_json_file(const fs::path& path) { return {read_json(path), path.string()}; }

Settings Settings::from_yaml_file(const fs::path& path, const Names& overrides) {
  Json root = parse_yaml(read_text(path), path.string());
  if (root.is_null()) root = Json::object();
  Names overridden;
  if (root.is_object())
    for (const std::string& argument : overrides)
      overridden.push_back(apply_override(root, argument));
  Settings settings(root, path.string());
  settings.overridden_ = std::move(overridden);
  return settings;
}

const Json* Settings::find(const std::string& key) {
  known_.push_back(key);
  const auto found = object_->find(key);
  return found == object_->end() || means_null(*found) ? nullptr : &*found;
}

std::string Settings::origin(const std::string& key) const {
  return std::ranges::count(overridden_, prefix_ + key) > 0 ? "the command line" : source_;
}

void Settings::refuse(const std::string& key, const std::string& complaint) const {
  constexpr size_t kLongest = 120;
  const auto found = object_->find(key);
  std::string shown = found == object_->end() ? "not set" : json_line(*found);
  if (shown.size() > kLongest) shown = shown.substr(0, kLongest) + "...";
  fail(origin(key), ": ", prefix_, key, " is ", shown, ", but ", complaint);
}

std::string Settings::scalar(const std::string& key, const Json& value) const {
  if (value.is_structured()) refuse(key, "must be a single value");
  return value.is_string() ? value.get<std::string>() : value.dump();
}

const Json& Settings::list(const std::string& key, const Json& value) const {
  const bool lacks_brackets =
      value.is_string() && scalar(key, value).find(',') != std::string::npos;
  if (value.is_object() || lacks_brackets) refuse(key, "must be a list in brackets, as in [a, b]");
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): it lies in object_
}

int64_t Settings::to_integer(const std::string& key, const Json& value, int64_t low,
                             int64_t high) const {
  const std::string given = scalar(key, value);
  std::optional<int64_t> result = parse_number<int64_t>(given);
  if (const auto real = parse_number<double>(given);
      !result && real && *real == std::floor(*real) && std::abs(*real) < 0x1p53)
    result = static_cast<int64_t>(*real);
  if (!result || *result < low || *result > high)
    refuse(key, concat("must be a whole number from ", low, " to ", high));
  return *result;
}

std::string Settings::to_choice(const std::string& key, const Json& value,
                                const Names& choices) const {
  for (const std::string& choice : choices)
    if (in_lower_case(trimmed(scalar(key, value))) == in_lower_case(choice)) return choice;
  const std::string others = join(Names(choices.begin(), choices.end() - 1));
  refuse(key, concat("must be ", others, others.empty() ? "" : " or ", choices.back()));
}

int64_t Settings::integer(const std::string& key, int64_t fallback, int64_t low, int64_t high) {
  const Json* value = find(key);
  return value != nullptr ? to_integer(key, *value, low, high) : fallback;
}

double Settings::number(const std::string& key, double fallback, double low, double high) {
  const Json* value = find(key);
  return value != nullptr ? to_number(key, *value, low, high) : fallback;
}

double Settings::to_number(const std::string& key, const Json& value, double low,
                           double high) const {
  const auto result = parse_number<double>(scalar(key, value));
  if (!result || !(*result >= low && *result <= high))
    refuse(key, concat("must be a number from ", low, " to ", high,
                       result ? "" : ", such as 0.5 or 1e-4"));
  return *result;
}

bool Settings::flag(const std::string& key, bool fallback) {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  const auto result = parse_flag(scalar(key, *value));
  if (!result) refuse(key, "must be true or false");
  return *result;
}

std::string Settings::text(const std::string& key, const std::string& fallback) {
  const Json* value = find(key);
  return value != nullptr ? scalar(key, *value) : fallback;
}

fs::path Settings::path(const std::string& key) {
  const std::string given = text(key, "");
  const char* home = std::getenv("HOME");
  return given.starts_with("~/") && home != nullptr ? home + given.substr(1) : given;
}

std::string Settings::choice(const std::string& key, const Names& choices) {
  const Json* value = find(key);
  return value != nullptr ? to_choice(key, *value, choices) : choices.front();
}

std::vector<int64_t> Settings::integers(const std::string& key, std::vector<int64_t> fallback,
                                        int64_t low, int64_t high) {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  std::vector<int64_t> result;
  for (const Json& item : list(key, *value)) result.push_back(to_integer(key, item, low, high));
  return result;
}

std::vector<double> Settings::numbers(const std::string& key, std::vector<double> fallback,
                                      double low, double high) {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  std::vector<double> result;
  for (const Json& item : list(key, *value)) result.push_back(to_number(key, item, low, high));
  return result;
}

Settings::Names Settings::texts(const std::string& key) {
  const Json* value = find(key);
  if (value == nullptr) return {};
  Names result;
  for (const Json& item : *value) {
    if (value->is_object() || item.is_structured() || item.is_null())
      refuse(key, "must be a list of texts; put one that has a colon or brackets in quotes");
    result.push_back(scalar(key, item));
  }
  return result;
}

Settings::Names Settings::choices(const std::string& key, Names fallback, const Names& choices) {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  Names result;
  for (const Json& item : list(key, *value)) result.push_back(to_choice(key, item, choices));
  return result;
}

bool Settings::has(const std::string& key) const { return object_->contains(key); }

bool Settings::is_null(const std::string& key) {
  return find(key) == nullptr && object_->contains(key);
}

bool Settings::is_section(const std::string& key) {
  const Json* value = find(key);
  return value != nullptr && value->is_object();
}

Settings Settings::section(const std::string& key) {
  Settings inner(*find(key), source_);
  inner.prefix_ = prefix_ + key + ".";
  inner.overridden_ = overridden_;
  return inner;
}

void Settings::require_default(const std::string& key, const std::string& supported) {
  const Json* value = find(key);
  if (value == nullptr) return;
  const auto wanted_number = parse_number<double>(supported);
  const auto wanted_flag = parse_flag(supported);
  // A list has an entry for each block.
  const bool matches =
      !value->empty() && std::all_of(value->begin(), value->end(), [&](const Json& item) {
        const std::string given = item.is_structured() ? item.dump() : scalar(key, item);
        return wanted_number ? parse_number<double>(given) == wanted_number
               : wanted_flag ? parse_flag(given) == wanted_flag
                             : given == supported;
      });
  if (!matches) refuse(key, "halotile implements only " + (supported.empty() ? "null" : supported));
}

void Settings::ignore(const Names& keys) { known_.insert(known_.end(), keys.begin(), keys.end()); }

void Settings::refuse_unknown_keys() const {
  for (const auto& [key, value] : object_->items()) {
    if (key.starts_with('_') || std::ranges::count(known_, key) > 0) continue;
    const std::string shown = key.substr(0, 64);
    for (const auto& [name, inner] : object_->items())
      if (inner.is_object() && inner.contains(key) && std::ranges::count(known_, name) > 0)
        fail(origin(key), ": there is no key '", shown, "'; did you mean '", name, ".", shown,
             "'?");
    const auto distance = [&](const std::string& known) {
      return unlikeness(in_lower_case(shown), known);
    };
    fail(origin(key), ": there is no key '", prefix_, shown, "'; did you mean '", prefix_,
         *std::ranges::min_element(known_, {}, distance), "'?");
  }
}

}  // namespace train
