#include "train/run/evaluator.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"
#include "train/diffusion/objective.hpp"
#include "train/files/picture_grid.hpp"
#include "train/run/launcher.hpp"
#include "train/run/metrics.hpp"

namespace train {
namespace {

struct Interruption : std::exception {};

}  // namespace

Evaluator::Evaluator(const Job& job, Parameters& parameters, int64_t step)
    : job_(job), parameters_(parameters), device_(parameters.device()) {
  const UNetConfig& model = job.unet.config();
  if (job.held_out)
    held_out_.emplace(*job.held_out, job.config.eval_samples, job.schedule.config().timesteps,
                      Size{model.width, model.height}, model.channels);
  if (job.config.sample_rows > 0)
    painter_.emplace(job.unet, parameters, job.schedule, job.decoder.get());
  if (device_.leads() && (held_out_ || painter_))
    last_logged_ = rewind_log(job.config.out / kEvaluationLog, step);
}

bool Evaluator::has_evaluated(int64_t step) const {
  return device_.on_any_rank(last_logged_ == step);
}

bool Evaluator::evaluate(int64_t step) {
  if (!held_out_ && !painter_) return true;
  device_.trim();
  // Between steps, the gradients' memory is free to hold the weights.
  const std::optional<ht_shard_array> average = parameters_.average();
  if (average) {
    parameters_.copy_array(parameters_.exact_weights(), HT_SHARD_GRADIENT);
    parameters_.copy_array(*average, HT_SHARD_VALUE);
  }
  const Pause pause = [&] {
    if (device_.on_any_rank(stop_requested())) throw Interruption();
  };
  Json report{{"step", step}};
  bool is_whole = true;
  try {
    if (held_out_) measure_loss(report, pause);
    if (painter_) paint_grids(report, step, pause);
  } catch (const Interruption&) {
    is_whole = false;
  }
  if (average) parameters_.copy_array(HT_SHARD_GRADIENT, HT_SHARD_VALUE);
  device_.trim();
  if (is_whole && device_.leads()) {
    rewind_log(job_.config.out / kEvaluationLog, step - 1, json_line(report) + "\n");
    last_logged_ = step;
  }
  return is_whole;
}

void Evaluator::measure_loss(Json& report, const Pause& pause) const {
  const Phase phase(device_, "evaluate");
  const double loss = held_out_loss(job_.unet, parameters_, job_.schedule, held_out_.value(),
                                    job_.config.microbatch, pause);
  if (!std::isfinite(loss))
    fail<SharedError>("the held-out loss is ", loss, ", so the model has diverged; try a lower lr");
  report["samples"] = job_.config.eval_samples;
  report["loss"] = loss;
  if (device_.leads())
    say("held-out loss ", fixed(loss, 4), " on ", job_.config.eval_samples, " pictures");
}

void Evaluator::paint_grids(Json& report, int64_t step, const Pause& pause) {
  const Phase phase(device_, "sample");
  const TrainConfig& config = job_.config;
  SampleRequest request = job_.grid;
  if (!request.prompts.empty()) report["prompts"] = request.prompts;
  for (const double guidance : config.guidance) {
    request.guidance = guidance;
    const Batch pictures = painter_.value().paint(request, request.all(), pause).pictures;
    const std::string file =
        concat("samples/", step_name(step),
               config.guidance.size() > 1 ? concat("-guidance-", guidance) : "", ".png");
    report["grids"].push_back({{"guidance", guidance}, {"file", file}});
    if (!device_.leads()) continue;
    write_picture_grid(config.out / file, pictures.values, pictures.shape, request.columns);
    say("samples:    ", (config.out / file).string());
  }
}

}  // namespace train
