// Times each row of shapes.json, as "INDEX/forward/OP NAME" and "INDEX/training/OP NAME".
#include <benchmark/benchmark.h>

#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "bench/workloads.hpp"

namespace {

void measure(benchmark::State& state, const nlohmann::json& row, bool with_backward) {
  bench::Workload workload(row, with_backward);
  workload.run();  // touches every page
  while (state.KeepRunning()) workload.run();
  int index = 0;
  for (const double dot : workload.fingerprints())
    state.counters["dot" + std::to_string(index++)] = dot;
}

void register_rows() {
  int index = 0;
  for (const nlohmann::json& row : nlohmann::json::parse(std::ifstream(HT_BENCH_SHAPES))) {
    for (const bool with_backward : {false, true}) {
      const std::string name =
          std::to_string(index) + (with_backward ? "/training/" : "/forward/") +
          row.at("op").get<std::string>() + " " + row.at("name").get<std::string>();
      benchmark::RegisterBenchmark(name.c_str(), measure, row, with_backward)
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    }
    ++index;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  register_rows();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
