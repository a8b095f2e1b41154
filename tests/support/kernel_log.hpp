// What a stream says of its kernels, while this lasts.
#pragma once

#include <string>
#include <vector>

#include "tests/support/stream.hpp"

namespace ht::test {

class KernelLog {
 public:
  struct Entry {
    std::string problem, kernel, reason, candidates, line;
  };

  explicit KernelLog(Stream stream) : stream_(std::move(stream)) {
    const ht_kernel_watcher keep = [](const ht_kernel_report* each, void* entries) {
      static_cast<std::vector<Entry>*>(entries)->push_back(
          {each->problem, each->kernel, each->reason, each->candidates, each->line});
    };
    check(ht_stream_watch(stream_, keep, &entries));
  }
  ~KernelLog() { ht_stream_watch(stream_, nullptr, nullptr); }
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;

  // Those since the last time, with spaces between.
  std::string take_kernels() {
    std::string all;
    for (const Entry& each : entries) all += (all.empty() ? "" : " ") + each.kernel;
    entries.clear();
    return all;
  }

  std::vector<Entry> entries;

 private:
  Stream stream_;
};

}  // namespace ht::test
