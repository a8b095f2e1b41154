#include "vae/families/config.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "runtime/error.hpp"

namespace ht::vae {
namespace {

constexpr int64_t kMostItems = 4096;

std::string shown(std::string_view text) {
  constexpr size_t kLongest = 60;
  return concat(text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

std::string shown(const ht_vae_config& value) {
  return value.text != nullptr ? shown(value.text) : value.items != nullptr ? "a list" : "null";
}

[[noreturn]] void wrong(const char* key, const ht_vae_config& value, std::string_view needed) {
  refuse("the config's ", key, " has ", shown(value), ", but needs ", needed);
}

std::span<const ht_vae_config> items_of(const char* key, const ht_vae_config& value) {
  if (value.items == nullptr) wrong(key, value, "a list");
  require_range(concat("the length of the config's ", key), value.count, 0, kMostItems);
  return {value.items, static_cast<size_t>(value.count)};
}

double to_number(const char* key, const ht_vae_config& value) {
  double number = 0;
  const char* end = value.text != nullptr ? value.text + std::strlen(value.text) : nullptr;
  const auto parsed = std::from_chars(value.text, end, number);
  if (parsed.ec != std::errc{} || parsed.ptr != end) wrong(key, value, "a number");
  return number;
}

int64_t to_integer(const char* key, const ht_vae_config& value, int64_t low, int64_t high) {
  const double number = to_number(key, value);
  if (number != std::floor(number) || number < static_cast<double>(low) ||
      number > static_cast<double>(high))
    wrong(key, value, concat("a whole number from ", low, " to ", high));
  return static_cast<int64_t>(number);
}

bool to_flag(const char* key, const ht_vae_config& value) {
  const std::string text = shown(value);
  if (text != "true" && text != "false" && text != "1" && text != "0")
    wrong(key, value, "true or false");
  return text == "true" || text == "1";
}

Config::Integers to_integers(const char* key, const ht_vae_config& list, int64_t low,
                             int64_t high) {
  Config::Integers all;
  for (const ht_vae_config& item : items_of(key, list))
    all.push_back(to_integer(key, item, low, high));
  return all;
}

std::string to_choice(const char* key, const ht_vae_config& value,
                      const Config::Names& implemented) {
  if (value.text != nullptr && std::ranges::count(implemented, value.text) > 0) return value.text;
  std::string names;
  for (const std::string& name : implemented) names += concat(names.empty() ? "" : ", ", name);
  fail(HT_UNSUPPORTED, "the config's ", key, " has ", shown(value),
       ", which halotile does not implement; it implements ", names);
}

}  // namespace

Config::Config(const ht_vae_config& object) : object_(object) {
  if (object.items == nullptr) refuse("the config is ", shown(object), ", but must be an object");
  require_range("the config's number of keys", object.count, 0, kMostItems);
  for (const ht_vae_config& item : std::span(object.items, object.count))
    if (item.key == nullptr) refuse("an item of the config has no key, but it must be an object");
}

const ht_vae_config* Config::find(const char* key) {
  known_.insert(key);
  for (const ht_vae_config& item : std::span(object_.items, object_.count))
    if (std::strcmp(item.key, key) == 0 && (item.text != nullptr || item.items != nullptr))
      return &item;
  return nullptr;
}

int64_t Config::integer(const char* key, int64_t fallback, int64_t low, int64_t high) {
  const ht_vae_config* value = find(key);
  return value != nullptr ? to_integer(key, *value, low, high) : fallback;
}

bool Config::flag(const char* key, bool fallback) {
  const ht_vae_config* value = find(key);
  return value != nullptr ? to_flag(key, *value) : fallback;
}

Config::Integers Config::integers(const char* key, Integers fallback, int64_t low, int64_t high) {
  const ht_vae_config* value = find(key);
  return value != nullptr ? to_integers(key, *value, low, high) : std::move(fallback);
}

std::vector<Config::Integers> Config::lists(const char* key, std::vector<Integers> fallback,
                                            int64_t low, int64_t high) {
  const ht_vae_config* value = find(key);
  if (value == nullptr) return fallback;
  std::vector<Integers> all;
  for (const ht_vae_config& item : items_of(key, *value))
    all.push_back(to_integers(key, item, low, high));
  return all;
}

std::vector<bool> Config::flags(const char* key, std::vector<bool> fallback) {
  const ht_vae_config* value = find(key);
  if (value == nullptr) return fallback;
  std::vector<bool> all;
  for (const ht_vae_config& item : items_of(key, *value)) all.push_back(to_flag(key, item));
  return all;
}

std::vector<double> Config::numbers(const char* key) {
  const ht_vae_config* value = find(key);
  if (value == nullptr) return {};
  if (value->text != nullptr) return {to_number(key, *value)};
  std::vector<double> all;
  for (const ht_vae_config& item : items_of(key, *value)) all.push_back(to_number(key, item));
  return all;
}

std::string Config::choice(const char* key, const char* fallback, const Names& implemented) {
  const ht_vae_config* value = find(key);
  if (value == nullptr && fallback == nullptr)
    refuse("the config has no ", key, "; add it, such as \"", implemented.front(), "\"");
  return value != nullptr ? to_choice(key, *value, implemented) : fallback;
}

Config::Names Config::choices(const char* key, const char* fallback, size_t levels,
                              const Names& implemented) {
  const ht_vae_config* value = find(key);
  Names all;
  if (value == nullptr || value->text != nullptr) {
    all.assign(levels, choice(key, fallback, implemented));
    return all;
  }
  for (const ht_vae_config& item : items_of(key, *value))
    all.push_back(to_choice(key, item, implemented));
  require_length(key, all.size(), levels, levels);
  return all;
}

void Config::refuse_unknown_keys() const {
  for (const ht_vae_config& item : std::span(object_.items, object_.count))
    if (item.key[0] != '_' && !known_.contains(item.key))
      fail(HT_UNSUPPORTED, "the config sets ", shown(item.key),
           ", which halotile does not implement; remove it if it changes nothing");
}

void Config::require_length(const char* key, size_t length, size_t low, size_t high) {
  if (length < low || length > high)
    refuse("the config's ", key, " has ", length, " entries, but needs ",
           low == high ? concat(low) : concat("from ", low, " to ", high));
}

void Config::require_multiple(const char* what, int64_t value, const char* of, int64_t divisor) {
  if (value % divisor != 0)
    refuse("in the config, ", what, " is ", value, ", but must be a multiple of ", of, ", ",
           divisor);
}

}  // namespace ht::vae
