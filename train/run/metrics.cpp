#include "train/run/metrics.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "train/files/json.hpp"

namespace train {
namespace {

template <class Accepts>
std::string lines_up_to(const fs::path& path, int64_t last_step, const Accepts& accepts) {
  std::string kept;
  std::ifstream old(path);
  for (std::string line; std::getline(old, line);) {
    Json entry = Json::parse(line, nullptr, false);  // a kill may have cut the last line short
    if (entry.is_object() && entry["step"].is_number_integer() && entry["step"] >= 1 &&
        entry["step"] <= last_step && accepts(entry))
      kept += line + "\n";
  }
  return kept;
}

}  // namespace

MetricsLog::MetricsLog(fs::path path, int64_t last_step) : path_(std::move(path)) {
  write_file(path_, lines_up_to(path_, last_step, [&](Json& entry) {
               if (entry["loss"].is_number()) losses_.push_back({entry["step"], entry["loss"]});
               return entry["loss"].is_number();
             }));
  file_ = open_file(path_, "a");
}

void MetricsLog::add(const StepMetrics& metrics) {
  const auto rounded = [](double value, double parts) { return std::round(value * parts) / parts; };
  Json entry{{"step", metrics.step},
             {"loss", metrics.loss},
             {"lr", metrics.lr},
             {"gradient_norm", metrics.gradient_norm},
             {"images_per_second", metrics.images_per_second},
             {"memory_mib", rounded(metrics.costs.memory_mib, 10)},
             {"seconds_left", rounded(metrics.seconds_left, 10)},
             {"data_wait_seconds", rounded(metrics.costs.data_wait_seconds, 1e6)},
             {"rank_wait_seconds", rounded(metrics.costs.rank_wait_seconds, 1e6)}};
  if (metrics.loss_scale) entry["loss_scale"] = *metrics.loss_scale;
  const std::string line = json_line(entry);
  if (std::fprintf(file_.get(), "%s\n", line.c_str()) < 0 || std::fflush(file_.get()) != 0)
    fail_on_file("write", path_);
  losses_.push_back({metrics.step, metrics.loss});
}

int64_t rewind_log(const fs::path& path, int64_t last_step, const std::string& more) {
  int64_t last_kept = 0;
  const std::string kept = lines_up_to(path, last_step, [&](Json& entry) {
    last_kept = entry["step"];
    return true;
  });
  write_file(path, kept + more);
  return last_kept;
}

}  // namespace train
