// A stream's choices among kernels, and who is told of them.
#pragma once

#include <array>
#include <map>
#include <string>

#include "halotile/tuning.h"

namespace ht {

// Tuning files hold these names, so each must keep its meaning.
enum class Kernel { sm80, sm90, sm90_1x8x32, sm90_2x8x16, sm90_3x8x8, cudnn, cudnn_2, cudnn_3 };
constexpr std::array<std::string_view, 8> kKernelNames{
    "sm80", "sm90", "sm90-1x8x32", "sm90-2x8x16", "sm90-3x8x8", "cudnn", "cudnn-2", "cudnn-3"};

constexpr bool is_cudnn(Kernel kernel) { return kernel >= Kernel::cudnn; }

inline std::string_view name_of(Kernel kernel) { return kKernelNames[static_cast<size_t>(kernel)]; }
Kernel kernel_named(std::string_view name);

// What a plan has settled on, for a watcher.
struct Choice {
  std::string problem, sizes, kernel, reason, candidates;
};

// The key "" is for all problems that have no entry.
using Preferences = std::map<std::string, Kernel, std::less<>>;

struct Tuning {
  Preferences preferences;
  ht_kernel_watcher watcher = nullptr;
  void* watcher_data = nullptr;

  bool is_watched() const { return watcher != nullptr; }
  bool is_idle() const { return preferences.empty() && !is_watched(); }
  void report(const Choice& choice) const;
};

}  // namespace ht
