#include "runtime/tuning.hpp"

#include <algorithm>

#include "runtime/error.hpp"

namespace ht {

Kernel kernel_named(std::string_view name) {
  const auto* found = std::ranges::find(kKernelNames, name);
  if (found != kKernelNames.end()) return static_cast<Kernel>(found - kKernelNames.begin());
  std::string all;
  for (const std::string_view each : kKernelNames) all += concat(all.empty() ? "" : ", ", each);
  refuse("the kernel is '", name.substr(0, 40), "', but must be one of ", all);
}

void Tuning::report(const Choice& choice) const {
  const std::string line = concat("halotile: ", choice.problem, choice.sizes.empty() ? "" : " | ",
                                  choice.sizes, " -> ", choice.kernel, " (", choice.reason, ")");
  const ht_kernel_report report{
      sizeof report,         choice.problem.c_str(),    choice.kernel.c_str(),
      choice.reason.c_str(), choice.candidates.c_str(), line.c_str()};
  watcher(&report, watcher_data);
}

}  // namespace ht
