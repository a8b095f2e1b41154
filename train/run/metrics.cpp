#include "train/run/metrics.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "train/files/json.hpp"

namespace train {

MetricsLog::MetricsLog(fs::path path, int64_t last_step) : path_(std::move(path)) {
  std::string kept;
  std::ifstream old(path_);
  for (std::string line; std::getline(old, line);) {
    Json entry = Json::parse(line, nullptr, false);  // a kill may have cut the last line short
    if (!entry.is_object() || !entry["step"].is_number_integer() || !entry["loss"].is_number())
      continue;
    const LossPoint point{entry["step"], entry["loss"]};
    if (point.step < 1 || point.step > last_step) continue;
    losses_.push_back(point);
    kept += line + "\n";
  }
  write_file(path_, kept);
  file_ = open_file(path_, "a");
}

void MetricsLog::add(const StepMetrics& metrics) {
  Json entry{{"step", metrics.step},
             {"loss", metrics.loss},
             {"lr", metrics.lr},
             {"gradient_norm", metrics.gradient_norm},
             {"images_per_second", metrics.images_per_second}};
  if (metrics.loss_scale) entry["loss_scale"] = *metrics.loss_scale;
  const std::string line = json_line(entry);
  if (std::fprintf(file_.get(), "%s\n", line.c_str()) < 0 || std::fflush(file_.get()) != 0)
    fail_on_file("write", path_);
  losses_.push_back({metrics.step, metrics.loss});
}

void write_evaluation(const fs::path& path, int64_t step, int64_t samples, double loss) {
  write_json(path, {{"step", step}, {"samples", samples}, {"loss", loss}});
}

}  // namespace train
