// Typed reading of a diffusers config. It remembers which keys were asked for, so that it can
// refuse the others.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "halotile/vae.h"

namespace ht::vae {

class Config {
 public:
  using Integers = std::vector<int64_t>;
  using Names = std::vector<std::string>;

  static constexpr int64_t kMostChannels = 16384, kMostLayers = 16, kMostLevels = 8;

  explicit Config(const ht_vae_config& object);

  // A key that is absent or null takes the fallback.
  int64_t integer(const char* key, int64_t fallback, int64_t low, int64_t high);
  bool flag(const char* key, bool fallback);
  Integers integers(const char* key, Integers fallback, int64_t low, int64_t high);
  std::vector<Integers> lists(const char* key, std::vector<Integers> fallback, int64_t low,
                              int64_t high);
  std::vector<bool> flags(const char* key, std::vector<bool> fallback);
  std::vector<double> numbers(const char* key);
  // Of those that are implemented.
  std::string choice(const char* key, const char* fallback, const Names& implemented);
  // One for each level; a single name stands for all.
  Names choices(const char* key, const char* fallback, size_t levels, const Names& implemented);

  void ignore(const Names& keys) { known_.insert(keys.begin(), keys.end()); }
  // Keys that start with an underscore are diffusers' own notes, and pass.
  void refuse_unknown_keys() const;

  static void require_length(const char* key, size_t length, size_t low, size_t high);
  static void require_multiple(const char* what, int64_t value, const char* of, int64_t divisor);

 private:
  const ht_vae_config* find(const char* key);

  const ht_vae_config& object_;
  std::set<std::string> known_;
};

}  // namespace ht::vae
