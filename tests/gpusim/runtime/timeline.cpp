// The simulator is also an NVTX tool, as a profiler is.
#include "tests/gpusim/runtime/timeline.hpp"

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <atomic>

#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/machine/records.hpp"

namespace gpusim {
namespace {

thread_local std::vector<NamedRange> open_ranges;

int push_range(const char* name) {
  static std::atomic<uint64_t> count;
  open_ranges.push_back({++count, name});
  return static_cast<int>(open_ranges.size()) - 1;
}

int pop_range() {
  if (open_ranges.empty()) return -1;
  open_ranges.pop_back();
  return static_cast<int>(open_ranges.size());
}

}  // namespace

Action on_timeline(std::string_view what, uint64_t bytes, Action action) {
  if (settings().timeline_file.empty()) return action;
  return [what = std::string(what), bytes, ranges = open_ranges, action = std::move(action)] {
    action();
    write_timeline(what, bytes, ranges);
  };
}

}  // namespace gpusim

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks == nullptr ||
      callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) == 0)
    return 0;
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(gpusim::push_range);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(gpusim::pop_range);
  return 1;
}
