#include "train/run/stepper.hpp"

#include <sys/resource.h>

#include "train/diffusion/objective.hpp"
#include "train/run/launcher.hpp"
#include "train/run/trace.hpp"

namespace train {
namespace {

// A step's report holds each example's loss, and then these.
enum ReportTail { kInterrupted, kOutOfTime, kGradientNorm, kTailLength };

}  // namespace

Stepper::Stepper(const Job& job, const Parameters& parameters)
    : job_(job),
      parameters_(parameters),
      device_(parameters.device()),
      optimizer_(parameters, job.config),
      examples_(
          job.training, job.framing,
          {job.config.seed, job.config.batch, job.schedule.config().timesteps, job.config.dropout(),
           job.config.model.no_class_label.value_or(0), device_.ranks_on_this_host()}),
      rounds_(deal_rounds(job.config.batch, job.config.microbatch, device_)),
      loss_scale_(job.config.scales_loss() ? device_.empty({1}) : Tensor()),
      microbatch_(device_),
      data_wait_(device_.stream()),
      rank_wait_(device_.stream()) {
  const ht_shards_needs needs = parameters.measure(job.config.sharding, device_.ranks());
  shard_bytes_ = needs.values + needs.gradients + needs.states + needs.whole_values +
                 needs.whole_gradients + needs.scratch;
}

StepOutcome Stepper::step(const Progress& progress, bool out_of_time) {
  const Phase phase(device_, "step");
  check(ht_group_mark(device_.group(), concat("step ", progress.step + 1).c_str()));
  if (device_.ranks() > 1) device_.time_waits_with(&rank_wait_);
  const int64_t batch = job_.config.batch;
  const Tensor report = device_.filled({batch + kTailLength}, 0);
  if (!ahead_) prepare(progress.examples_seen);
  prepare(progress.examples_seen + batch);
  const Tensor predictions =
      job_.config.trace ? device_.filled(examples_.shape_of({progress.examples_seen, batch}), 0)
                        : Tensor();
  if (loss_scale_)
    check(ht_fill(static_cast<float>(progress.loss_scale.value), loss_scale_.get(),
                  device_.stream()));

  for (const Round& round : rounds_) {
    const Tensors examples = ahead_ ? *ahead_ : upload(progress.examples_seen, round);
    ahead_.reset();
    const Tensors results =
        microbatch_.run(examples, round.is_first ? 0 : 1,
                        [&](const Tensors& inputs) { return backpropagate(inputs, round); });
    if (results.empty()) continue;
    device_.copy(results[0], report.slice(0, round.samples));
    if (predictions) device_.copy(results[1], predictions.slice(0, round.samples));
  }
  const Tensor norm = optimizer_.update(progress);
  if (predictions)
    write_trace(job_.config.out / "trace" / (step_name(progress.step + 1) + ".safetensors"),
                parameters_, job_.schedule, examples_.take({progress.examples_seen, batch}),
                predictions, progress.loss_scale.value);
  ahead_ = upload(progress.examples_seen + batch, rounds_.front());
  StepOutcome outcome = share(report, norm, out_of_time);
  device_.time_waits_with(nullptr);
  outcome.costs = share_costs();
  return outcome;
}

void Stepper::prepare(int64_t examples_seen) {
  for (const Round& round : rounds_)
    examples_.prepare({examples_seen + round.samples.first, round.samples.count});
}

Tensors Stepper::upload(int64_t examples_seen, const Round& round) {
  const Phase phase(device_, "data");
  const Span numbers{examples_seen + round.samples.first, round.samples.count};
  Tensors uploaded;
  data_wait_.time(
      [&] { uploaded = upload_examples(device_, job_.schedule, examples_.take(numbers)); });
  return uploaded;
}

Tensors Stepper::backpropagate(const Tensors& examples, const Round& round) const {
  const NoisedExamples noised(device_, job_.schedule, examples, job_.config.seed);
  Tensors results;
  job_.unet.backpropagate(parameters_, noised.inputs(), round, [&](const Tensor& prediction) {
    results = {device_.empty({round.samples.count}), prediction};
    return noised.score(prediction, results[0], loss_scale_);
  });
  return results;
}

// One reduction carries the losses and each rank's reasons to stop.
StepOutcome Stepper::share(const Tensor& report, const Tensor& norm, bool out_of_time) const {
  const int64_t batch = job_.config.batch;
  const std::vector<float> reasons{stop_requested() ? 1.F : 0.F, out_of_time ? 1.F : 0.F};
  device_.copy(device_.upload(reasons, {2}), report.slice(0, {batch + kInterrupted, 2}));
  device_.sum_over_ranks(report);
  device_.copy(norm, report.slice(0, {batch + kGradientNorm, 1}));
  const std::vector<float> values = device_.download(report);
  return {mean_loss(std::span(values).first(batch)), values[batch + kGradientNorm],
          values[batch + kInterrupted] > 0, values[batch + kOutOfTime] > 0};
}

Costs Stepper::share_costs() {
  std::vector<float> costs{static_cast<float>(peak_bytes() / (1 << 20)),
                           static_cast<float>(data_wait_.take_seconds()),
                           static_cast<float>(rank_wait_.take_seconds())};
  if (device_.ranks() > 1) {
    const Tensor most = device_.upload(costs, {std::ssize(costs)});
    device_.call(ht_all_reduce, device_.group(), most.get(), HT_REDUCE_MAX);
    costs = device_.download(most);
  }
  return {costs[0], costs[1], costs[2]};
}

double Stepper::peak_bytes() const {
  if (device_.is_gpu()) return static_cast<double>(shard_bytes_ + peak_pooled_gpu_bytes());
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1024 * static_cast<double>(usage.ru_maxrss);
}

}  // namespace train
