// Times each row of a shapes file, as "INDEX/forward/OP NAME" and "INDEX/training/OP NAME". Given
// one of those, it runs just that, once and untimed, for the simulator to count.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>

#include "bench/workloads.hpp"

namespace {

struct Entry {
  std::string name;
  nlohmann::json row;
  bool with_backward;
};

std::vector<Entry> read_entries(const char* path) {
  std::vector<Entry> entries;
  for (const nlohmann::json& row : nlohmann::json::parse(std::ifstream(path))) {
    const std::string index = std::to_string(entries.size() / 2);
    const std::string name =
        row.at("op").get<std::string>() + " " + row.at("name").get<std::string>();
    entries.push_back({(index + "/forward/").append(name), row, false});
    entries.push_back({(index + "/training/").append(name), row, true});
  }
  return entries;
}

// Keeps an entry's workload through its repetitions: filling a large one takes longer than they do.
class Timer {
 public:
  explicit Timer(ht_device device) : device_(device) {}

  void measure(benchmark::State& state, const Entry& entry) {
    if (&entry != entry_) {
      entry_ = &entry;
      workload_.reset();
      workload_ = std::make_unique<bench::Workload>(entry.row, entry.with_backward, device_);
      workload_->run_once();  // touches every page, and loads every kernel
      runs_ = workload_->run();
      fingerprints_ = workload_->fingerprints();
    }
    while (state.KeepRunningBatch(runs_)) workload_->run();
    for (size_t i = 0; i < fingerprints_.size(); ++i)
      state.counters["dot" + std::to_string(i)] = fingerprints_[i];
  }

 private:
  ht_device device_;
  const Entry* entry_ = nullptr;
  std::unique_ptr<bench::Workload> workload_;
  int runs_ = 1;
  std::vector<double> fingerprints_;
};

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  const std::string_view kind = argc == 3 || argc == 4 ? argv[1] : "";
  if (kind != "cpu" && kind != "cuda")
    throw std::invalid_argument(
        "the arguments are cpu|cuda SHAPES.json [INDEX/MODE] [--benchmark_...]");
  const ht_device device{kind == "cpu" ? HT_DEVICE_CPU : HT_DEVICE_CUDA, 0};
  const std::vector<Entry> entries = read_entries(argv[2]);
  if (argc == 4) {
    for (const Entry& entry : entries)
      if (entry.name.starts_with(argv[3]))
        return bench::Workload(entry.row, entry.with_backward, device).run_once(), 0;
    throw std::invalid_argument(std::string("there is no row ") + argv[3]);
  }
  Timer timer(device);
  for (const Entry& entry : entries)
    benchmark::RegisterBenchmark(entry.name.c_str(),
                                 [&](benchmark::State& state) { timer.measure(state, entry); })
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
