// Typed, range-checked reading of a config's keys. Remembers which keys were asked for, so that it
// can refuse the others and suggest the nearest.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "train/files/json.hpp"

namespace train {

class Settings {
 public:
  using Names = std::vector<std::string>;

  // `source` names the file in errors.
  Settings(const Json& object, std::string source);
  static Settings from_json_file(const fs::path& path);
  // Each override is "key=value"; a dot reaches into a section.
  static Settings from_yaml_file(const fs::path& path, const Names& overrides);

  // A key that is absent or null takes the fallback.
  int64_t integer(const std::string& key, int64_t fallback, int64_t low, int64_t high);
  double number(const std::string& key, double fallback, double low, double high);
  bool flag(const std::string& key, bool fallback);
  std::string text(const std::string& key, const std::string& fallback);
  fs::path path(const std::string& key);  // empty by default; expands a leading ~/
  std::string choice(const std::string& key, const Names& choices);  // the first by default
  // A single value counts as a list of one.
  std::vector<int64_t> integers(const std::string& key, std::vector<int64_t> fallback, int64_t low,
                                int64_t high);
  std::vector<double> numbers(const std::string& key, std::vector<double> fallback, double low,
                              double high);
  Names texts(const std::string& key);  // none by default; a comma is part of a text
  Names choices(const std::string& key, Names fallback, const Names& choices);

  bool has(const std::string& key) const;  // which does not make the key known
  bool is_null(const std::string& key);    // given, as null
  bool is_section(const std::string& key);
  Settings section(const std::string& key);

  // For options of diffusers that halotile does not implement: only `supported` is accepted. An
  // empty string stands for null.
  void require_default(const std::string& key, const std::string& supported);
  void ignore(const Names& keys);

  // Keys that start with an underscore are diffusers' own notes, and pass.
  void refuse_unknown_keys() const;
  [[noreturn]] void refuse(const std::string& key, const std::string& complaint) const;

 private:
  const Json* find(const std::string& key);
  std::string scalar(const std::string& key, const Json& value) const;
  const Json& list(const std::string& key, const Json& value) const;
  int64_t to_integer(const std::string& key, const Json& value, int64_t low, int64_t high) const;
  double to_number(const std::string& key, const Json& value, double low, double high) const;
  std::string to_choice(const std::string& key, const Json& value, const Names& choices) const;
  std::string origin(const std::string& key) const;

  std::shared_ptr<const Json> object_;
  std::string source_, prefix_;
  Names overridden_, known_;
};

}  // namespace train
