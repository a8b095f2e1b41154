// The training loop, as each rank runs it.
#include <cmath>
#include <utility>

#include "train/base/console.hpp"
#include "train/diffusion/objective.hpp"
#include "train/diffusion/sampler.hpp"
#include "train/files/picture_grid.hpp"
#include "train/model/parameter_files.hpp"
#include "train/run/commands.hpp"
#include "train/run/job.hpp"
#include "train/run/launcher.hpp"
#include "train/run/metrics.hpp"
#include "train/run/stepper.hpp"

namespace train {
namespace {

class Trainer {
 public:
  Trainer(const Job& job, Device& device)
      : job_(job),
        config_(job.config),
        device_(device),
        parameters_(device, job.unet.parameter_list(), Parameters::Use::training, config_.dtype(),
                    config_.sharding) {
    if (job.start) {
      job.start->load_into(parameters_);
      progress_ = job.start->progress;
      checkpoint_is_untried_ = true;
    } else if (!config_.model.weights.empty()) {
      load_parameters(parameters_, just_weights(), config_.model.weights);
    } else {
      parameters_.initialise(config_.seed);
    }
    if (!config_.scales_loss())
      progress_.loss_scale = {};
    else if (!job.start || job.start->recipe.at("precision") != config_.precision)
      progress_.loss_scale = {config_.loss_scale};
    device_.trim();
    if (device.leads()) metrics_.emplace(config_.out / "metrics.jsonl", progress_.step);
    // A kill may have come between a checkpoint and its copy.
    if (job.start && device.leads()) publish(*job.start);
  }

  int run() {
    const StepOutcome last = train();
    if (progress_.step < config_.steps || last.interrupted)
      announce(last.interrupted ? "stopped" : "reached max_minutes", " and saved at step ",
               progress_.step, " of ", config_.steps, "; run the same command to go on");
    if (last.interrupted) return kExitInterrupted;
    // Once all are here the checkpoint is written, and what follows can be made again.
    check(ht_barrier(device_.group(), device_.stream()));
    device_.trim();
    stop_at_once_from_now();
    evaluate();
    sample();
    trust_checkpoint();
    announce("loss curve: ", (config_.out / "loss.svg").string());
    announce("model:      ", (config_.out / "model").string());
    return 0;
  }

 private:
  template <class... Parts>
  void announce(const Parts&... parts) const {
    if (device_.leads()) say(parts...);
  }

  StepOutcome train() {
    ProgressBar bar("train", progress_.step, config_.steps, device_.leads());
    Stepper stepper(job_, parameters_);
    const Stopwatch running;
    StepOutcome outcome;
    double recent_loss = 0;
    for (int64_t taken = 1; progress_.step < config_.steps; ++taken) {
      const Stopwatch stepping;
      outcome = stepper.step(
          progress_, config_.max_minutes > 0 && running.seconds() > 60 * config_.max_minutes);
      const auto scale =
          config_.scales_loss() ? std::optional(progress_.loss_scale.value) : std::nullopt;
      advance(outcome);
      trust_checkpoint();

      const auto batch = static_cast<double>(config_.batch);
      if (metrics_)
        metrics_->add({progress_.step, outcome.loss, config_.rate_at(progress_.step),
                       outcome.gradient_norm, batch / stepping.seconds(), scale});
      recent_loss +=
          (outcome.loss - recent_loss) / static_cast<double>(std::min<int64_t>(taken, 20));
      bar.update(
          progress_.step,
          concat("loss ", fixed(recent_loss, 4), "  ",
                 fixed(static_cast<double>(taken) * batch / running.seconds(), 1), " images/s"));

      const bool ends =
          outcome.interrupted || outcome.out_of_time || progress_.step == config_.steps;
      if (ends || (config_.save_every > 0 && progress_.step % config_.save_every == 0)) save();
      if (ends) break;
    }
    return outcome;
  }

  void advance(const StepOutcome& outcome) {
    ++progress_.step;
    progress_.examples_seen += config_.batch;
    const bool overflowed = !std::isfinite(outcome.gradient_norm);
    // A scale of 1 cannot be what made a gradient overflow.
    if (!std::isfinite(outcome.loss) || (overflowed && progress_.loss_scale.value <= 1))
      diverge(outcome);
    if (!overflowed) ++progress_.updates;
    if (config_.scales_loss()) progress_.loss_scale.adapt(overflowed, config_.loss_scale_interval);
    if (overflowed)
      announce("step ", progress_.step,
               " changed nothing, since a gradient overflowed; the loss scale is now ",
               progress_.loss_scale.value);
  }

  void save() {
    const Phase phase(device_, "save");
    const Checkpoint checkpoint = job_.checkpoints.save(parameters_, progress_, job_.recipe);
    checkpoint_is_untried_ = true;
    if (device_.leads()) publish(checkpoint);
  }

  // Weights can be finite and still ruined, so older checkpoints go only once the newest has been
  // seen to work.
  void trust_checkpoint() {
    if (std::exchange(checkpoint_is_untried_, false) && device_.leads())
      job_.checkpoints.keep_latest(config_.keep_checkpoints);
  }

  [[noreturn]] void diverge(const StepOutcome& outcome) const {
    std::string advice =
        config_.scales_loss() ? "try precision=bf16, or a lower lr" : "try a lower lr";
    if (const auto saved = job_.checkpoints.steps_newest_first();
        checkpoint_is_untried_ && saved.size() > 1)
      advice += concat(", with resume=", saved[1], " to go back to before step ", saved[0]);
    fail<SharedError>("at step ", progress_.step, " the loss is ", outcome.loss,
                      " and the gradient norm is ", outcome.gradient_norm,
                      ", but both must be finite; nothing was saved from this step; ", advice);
  }

  void publish(const Checkpoint& checkpoint) const {
    ModelFolder model = config_.model;
    model.weights = checkpoint.weights();
    model.write(config_.out / "model");
    write_loss_curve(config_.out / "loss.svg", metrics_.value().losses());
  }

  void evaluate() const {
    if (!job_.held_out) return;
    const Phase phase(device_, "evaluate");
    const double loss = held_out_loss(job_.unet, parameters_, job_.schedule, *job_.held_out,
                                      config_.eval_samples, config_.microbatch);
    if (!std::isfinite(loss))
      fail<SharedError>("the held-out loss is ", loss,
                        ", so the model has diverged; try a lower lr");
    if (device_.leads())
      write_evaluation(config_.out / "evaluation.json", progress_.step, config_.eval_samples, loss);
    announce("held-out loss ", fixed(loss, 4), " on ", config_.eval_samples, " pictures");
  }

  void sample() const {
    if (config_.sample_rows == 0) return;
    const Phase phase(device_, "sample");
    SampleRequest request = default_grid(job_.unet.config(), config_.model.no_class_label);
    request.rows = config_.sample_rows;
    request.steps = config_.sample_steps;
    request.guidance = config_.guidance;
    request.seed = config_.seed;
    request.microbatch = config_.microbatch;
    device_.trim();
    const Samples samples = draw_samples(job_.unet, parameters_, job_.schedule, request);
    const fs::path path = config_.out / "samples" / (step_name(progress_.step) + ".png");
    if (device_.leads()) write_picture_grid(path, samples.pixels, samples.shape, request.columns);
    announce("samples:    ", path.string());
  }

  const Job& job_;
  const TrainConfig& config_;
  Device& device_;
  Parameters parameters_;
  Progress progress_;
  bool checkpoint_is_untried_ = false;
  std::optional<MetricsLog> metrics_;  // on the leading rank
};

void introduce(const Job& job, const HardwareChoice& choice) {
  const int ranks = choice.hardware.ranks;
  const TrainConfig& config = job.config;
  say("training ", job.unet.parameter_list().elements(), " parameters on ", job.training.size(),
      " pictures in ", config.precision, ", with ", choice.description);
  if (const auto& classes = job.training.classes(); !classes.empty() && classes.size() <= 20)
    say("the labels from 0 on are ", join(classes));
  const int64_t microbatches = (config.batch + config.microbatch - 1) / config.microbatch;
  if (microbatches < ranks)
    say("only ", microbatches, " of the ", ranks,
        " ranks will compute; a smaller microbatch "
        "than ",
        config.microbatch, " would give work to all");
  if (!job.start) return;
  if (job.start->progress.step < config.steps)
    say("resuming from step ", job.start->progress.step);
  else
    say("all ", config.steps,
        " steps are already done; raise steps to train on, or choose another out");
}

}  // namespace

int train_command(const std::string& config_file, const std::vector<std::string>& overrides) {
  TrainConfig config = TrainConfig::read(config_file, overrides);
  if (!config.tuning.path.empty()) config.tuning.text = read_text(config.tuning.path);
  const ht_launcher launcher = read_launcher(config.ranks);
  const HardwareChoice choice =
      choose_hardware(config.device, {.ranks = std::max(config.ranks, launcher.size),
                                      .launcher = launcher,
                                      .threads = config.threads,
                                      .tf32 = config.precision == "tf32",
                                      .vendor_gemm = config.vendor_gemm,
                                      .tuning = config.tuning});
  config.device = choice.hardware.is_gpu() ? "cuda" : "cpu";
  if (config.precision == "tf32" && !choice.hardware.is_gpu()) config.precision = "fp32";
  const Job job(std::move(config), launcher.rank == 0);
  if (launcher.rank == 0) introduce(job, choice);
  return run_on_ranks(
      choice.hardware, [&](Device& device) { return Trainer(job, device).run(); }, job.settings());
}

}  // namespace train
