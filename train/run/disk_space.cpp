#include "train/run/disk_space.hpp"

#include "train/base/console.hpp"
#include "train/run/metrics.hpp"

namespace train {

void check_room_to_save(const Job& job) {
  const TrainConfig& config = job.config;
  for (const char* name : {kMetricsLog, kEvaluationLog, "loss.svg"})
    if (fs::is_directory(config.out / name))
      fail(config.out / name, " is a folder, but the run writes a file there; move it");
  for (const char* name : {"checkpoints", "samples"})
    if (fs::exists(config.out / name))
      const AtomicFile never_committed(config.out / name / "trial");

  const int64_t done = job.start ? job.start->progress.step : 0;
  if (done == config.steps) return;
  const int64_t every = config.save_every > 0 ? config.save_every : config.steps;
  const int64_t saves = (config.steps - 1) / every - done / every + 1;
  int64_t held = 0;
  for (const int64_t step : job.checkpoints.steps_newest_first()) held += step <= done ? 1 : 0;
  // One goes only after the next is whole, and so does the model.
  const int64_t more = std::max<int64_t>(std::min(saves, config.keep_checkpoints + 1 - held), 1);
  const int64_t models = held == 0 && saves > 1 ? 2 : 1;
  const double array = 4.0 * static_cast<double>(job.unet.parameter_list().elements());
  const double checkpoint = (config.ema_decay > 0 ? 4 : 3) * array;
  double needed = static_cast<double>(more) * checkpoint + static_cast<double>(models) * array;
  for (const fs::path& file : config.model.companion_files())
    if (held == 0) needed += static_cast<double>(fs::file_size(config.model.cache / file));

  std::error_code unknown;
  const fs::space_info space = fs::space(config.out, unknown);
  const auto mib = [](double bytes) { return fixed(bytes / (1 << 20), 1) + " MiB"; };
  if (!unknown && space.capacity > 0 && static_cast<double>(space.available) < needed)
    fail("the run will need ", mib(needed), " more in ", config.out, ", at ", mib(checkpoint),
         " a checkpoint, but ", mib(static_cast<double>(space.available)),
         " are free; make room, lower keep_checkpoints, or choose another out");
}

}  // namespace train
