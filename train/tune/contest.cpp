#include "train/tune/contest.hpp"

#include <algorithm>
#include <sstream>

#include "train/base/console.hpp"
#include "train/doctor/comparison.hpp"

namespace train {
namespace {

constexpr int kRounds = 5, kMostRepeats = 100;
constexpr double kShortestReplay = 2e-3;  // seconds
constexpr double kClearWin = 0.97;        // of the default's time; runs differ by about so much
// Inputs are of about 1, so an output far below that is truly 0, as dq is with one key.
constexpr double kNoiseFloor = 3e-3;

using Graph = std::unique_ptr<ht_graph, decltype(&ht_graph_destroy)>;

// The default first.
std::vector<Entrant> entrants_for(Device& device, const Call& call, const Workload& workload,
                                  bool with_vendor) {
  std::string problem, kernel, candidates;
  {
    const Watch watch(device, [&](const ht_kernel_report& report) {
      problem = report.problem, kernel = report.kernel, candidates = report.candidates;
    });
    workload.queue();
  }
  if (problem != call.problem) fail("this halotile writes no such line; log the run again");
  std::vector<Entrant> entrants{{kernel}};
  std::istringstream words(candidates);
  for (std::string each; words >> each;)
    if (each != kernel && (with_vendor || !each.starts_with("cudnn"))) entrants.push_back({each});
  return entrants;
}

class Judge {
 public:
  Judge(Device& device, const Call& call, Workload workload)
      : device_(device), call_(call), workload_(std::move(workload)) {}

  void prefer(const char* kernel) const {
    check(ht_stream_prefer(device_.stream(), call_.problem.c_str(), kernel));
  }

  // The outputs start as NaN, so a kernel that skips an element fails.
  Results results_of(const std::string& kernel) const {
    prefer(kernel.c_str());
    for (const Tensor& output : workload_.outputs)
      check(ht_fill(std::numeric_limits<float>::quiet_NaN(), output.get(), device_.stream()));
    workload_.queue();
    return download_all(device_, workload_.outputs);
  }

  void examine(Entrant& entrant, const Results& expected) const {
    std::string reason;
    const Watch watch(device_, [&](const ht_kernel_report& report) {
      if (report.problem == call_.problem) reason = report.reason;
    });
    const Results found = results_of(entrant.kernel);
    if (reason != "tuned") {
      entrant.failure = reason.substr(reason.find("but ") + 4);
      return;
    }
    if (const double error = worst_error(found, expected, kNoiseFloor);
        !(error <= tolerance_of(workload_.dtype)))
      entrant.failure = concat("WRONG by ", error);
    else if (found != results_of(entrant.kernel))
      entrant.failure = "WRONG: not repeatable";
    entrant.is_wrong = !entrant.failure.empty();
  }

  // Entrants take turns, so that all meet the same clock rate. Each gets its median.
  void time(std::vector<Entrant*> entrants) const {
    const double once = replay(record(entrants[0]->kernel, 1));
    const int repeats =
        static_cast<int>(std::clamp<double>(kShortestReplay / once, 1, kMostRepeats));
    std::vector<Graph> graphs;
    graphs.reserve(entrants.size());
    for (const Entrant* each : entrants) graphs.push_back(record(each->kernel, repeats));
    std::vector<std::array<double, kRounds>> times(entrants.size());
    for (int round = 0; round < kRounds; ++round)
      for (size_t i = 0; i < entrants.size(); ++i) times[i][round] = replay(graphs[i]);
    for (size_t i = 0; i < entrants.size(); ++i) {
      std::ranges::sort(times[i]);
      entrants[i]->seconds = times[i][kRounds / 2] / repeats;
    }
  }

 private:
  Graph record(const std::string& kernel, int repeats) const {
    prefer(kernel.c_str());
    check(ht_graph_begin(device_.stream()));
    for (int i = 0; i < repeats; ++i) workload_.queue();
    ht_graph* graph = nullptr;
    check(ht_graph_end(device_.stream(), &graph));
    return {graph, ht_graph_destroy};
  }

  double replay(const Graph& graph) const {
    const Stopwatch running;
    check(ht_graph_launch(graph.get(), device_.stream()));
    device_.sync();
    return running.seconds();
  }

  Device& device_;
  const Call& call_;
  Workload workload_;
};

}  // namespace

Contest hold_contest(Device& device, const Call& call, bool with_vendor) {
  const Workload workload = make_workload(device, call);
  Contest contest{entrants_for(device, call, workload, with_vendor)};
  if (contest.entrants.size() < 2) return {};

  // sm80 shares no code with the others. Where it cannot take the call, this gives the default.
  const Judge judge(device, call, workload);
  const Results expected = judge.results_of("sm80");
  std::vector<Entrant*> sound;
  for (Entrant& entrant : contest.entrants) {
    judge.examine(entrant, expected);
    if (entrant.failure.empty()) sound.push_back(&entrant);
  }
  if (!sound.empty()) {
    judge.time(sound);
    const Entrant* fastest = std::ranges::min(sound, {}, &Entrant::seconds);
    contest.winner =
        (fastest->seconds < kClearWin * sound[0]->seconds ? fastest : sound[0])->kernel;
  }
  judge.prefer(sound.empty() ? nullptr : contest.winner.c_str());
  return contest;
}

}  // namespace train
