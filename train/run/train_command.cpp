// The training loop, as each rank runs it.
#include <cmath>
#include <utility>

#include "train/files/encodings.hpp"
#include "train/model/parameter_files.hpp"
#include "train/run/commands.hpp"
#include "train/run/evaluator.hpp"
#include "train/run/launcher.hpp"
#include "train/run/monitor.hpp"
#include "train/run/stepper.hpp"

namespace train {
namespace {

class Trainer {
 public:
  Trainer(const Job& job, Device& device)
      : job_(job),
        config_(job.config),
        device_(device),
        parameters_(device, job.unet.parameter_list(), config_.use(), config_.dtype(),
                    config_.sharding),
        progress_(job.start ? job.start->progress : Progress{}),
        checkpoint_is_untried_(job.start.has_value()),
        evaluator_(job, parameters_, progress_.step) {
    load_weights();
    if (!config_.scales_loss())
      progress_.loss_scale = {};
    else if (!job.start || job.start->recipe.at("precision") != config_.precision)
      progress_.loss_scale = {config_.loss_scale};
    device_.trim();
    if (device.leads()) metrics_.emplace(config_.out / kMetricsLog, progress_.step);
    // A kill may have come between a checkpoint and its copy.
    if (job.start) alone("copying the model", [&] { publish(*job.start); });
  }

  int run() {
    const bool goes_on = train();
    if (progress_.step < config_.steps || !goes_on)
      announce(goes_on ? "reached max_minutes" : "stopped", " and saved at step ", progress_.step,
               " of ", config_.steps, "; run the same command to go on");
    if (!goes_on) return kExitInterrupted;
    // Once all are here the checkpoint is written, and what follows can be made again.
    check(ht_barrier(device_.group(), device_.stream()));
    device_.trim();
    stop_at_once_from_now();
    evaluator_.evaluate(progress_.step);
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

  // The others wait for the leading rank for as long as it takes, and say why.
  void alone(const char* work, const std::function<void()>& body) const {
    if (!device_.leads()) return;
    check(ht_group_busy(device_.group(), work));
    body();
    check(ht_group_busy(device_.group(), nullptr));
  }

  void load_weights() {
    if (job_.start)
      job_.start->load_into(parameters_);
    else if (!config_.model.weights.empty())
      load_parameters(parameters_, just_weights(), config_.model.weights);
    else
      parameters_.initialise(config_.seed);
    if (const auto average = parameters_.average();
        average && !(job_.start && job_.start->has_average))
      parameters_.copy_array(parameters_.exact_weights(), *average);
  }

  bool is_due(int64_t interval) const {
    return interval > 0 && progress_.step > 0 && progress_.step % interval == 0 &&
           progress_.step < config_.steps;
  }

  // False if it was asked to stop. Either way, its last step is saved.
  bool train() {
    if (is_due(config_.eval_every) && !evaluator_.has_evaluated(progress_.step) &&
        !evaluator_.evaluate(progress_.step))
      return false;
    Stepper stepper(job_, parameters_);
    std::optional<Monitor> monitor;
    if (metrics_) monitor.emplace(config_, *metrics_, progress_.step, device_.ranks() > 1);
    const Stopwatch running;
    while (progress_.step < config_.steps) {
      const Stopwatch stepping;
      const StepOutcome outcome = stepper.step(
          progress_, config_.max_minutes > 0 && running.seconds() > 60 * config_.max_minutes);
      const auto scale =
          config_.scales_loss() ? std::optional(progress_.loss_scale.value) : std::nullopt;
      advance(outcome);
      if (monitor)
        monitor->add({.step = progress_.step,
                      .loss = outcome.loss,
                      .lr = config_.rate_at(progress_.step),
                      .gradient_norm = outcome.gradient_norm,
                      .seconds = stepping.seconds(),
                      .costs = outcome.costs,
                      .loss_scale = scale});
      trust_checkpoint();

      const bool ends =
          outcome.interrupted || outcome.out_of_time || progress_.step == config_.steps;
      const bool saves = ends || is_due(config_.save_every);
      if (saves) save();
      if (ends) return !outcome.interrupted;
      if (is_due(config_.eval_every) && !evaluator_.evaluate(progress_.step)) {
        if (!saves) save();
        return false;
      }
    }
    return true;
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
    alone("copying the model", [&] { publish(checkpoint); });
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

  void publish(const Checkpoint& checkpoint) {
    ModelFolder model = config_.model;
    model.weights = checkpoint.has_average && parameters_.average() ? checkpoint.average()
                                                                    : checkpoint.weights();
    if (!std::exchange(has_copied_companions_, true)) model.copy_companions(config_.out / "model");
    model.write(config_.out / "model");
    write_loss_curve(config_.out / "loss.svg", metrics_.value().losses());
  }

  const Job& job_;
  const TrainConfig& config_;
  Device& device_;
  Parameters parameters_;
  Progress progress_;
  bool checkpoint_is_untried_, has_copied_companions_ = false;
  Evaluator evaluator_;
  std::optional<MetricsLog> metrics_;  // on the leading rank
};

void introduce(const Job& job, const HardwareChoice& choice) {
  const int ranks = choice.hardware.ranks;
  const TrainConfig& config = job.config;
  say("training ", job.unet.parameter_list().elements(), " parameters on ", job.training.size(),
      " pictures in ", config.precision, ", with ", choice.description);
  if (const auto& classes = job.training.classes(); !classes.empty() && classes.size() <= 20)
    say("the labels from 0 on are ", join(classes));
  const int64_t epoch =
      Order(job.training, job.framing.buckets, config.seed, config.batch).epoch_length();
  if (const int64_t repeats = epoch - job.training.size(); 10 * repeats > epoch)
    say("warning: ", repeats, " of an epoch's ", epoch,
        " examples are repeats that fill the buckets' last batches, so rare shapes weigh too much; "
        "take a smaller batch, or fewer buckets");
  const int64_t microbatches = divide_up(config.batch, config.microbatch);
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
  memory_advice =
      "; to use less, lower microbatch or set precision=bf16 or gradient_checkpointing=true";
  TrainConfig config = TrainConfig::read(config_file, overrides);
  if (!config.tuning.path.empty()) config.tuning.text = read_text(config.tuning.path);
  const ht_launcher_info launcher = read_launcher(config.ranks);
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
