// Works out each rank's memory under each way of sharding, without allocating it.
#include <unistd.h>

#include <iomanip>
#include <iostream>

#include "train/base/console.hpp"
#include "train/model/unet.hpp"
#include "train/run/commands.hpp"
#include "train/run/train_config.hpp"

namespace train {
namespace {

// For a GPU's context, its kernels and NCCL's buffers.
constexpr int64_t kGpuReserve = int64_t{1} << 30;

struct Row {
  ht_shard_strategy strategy;
  int64_t microbatch;
  int64_t weights, gradients, optimizer, buffers, activations, reserve;
  int64_t traffic;  // what a rank receives in a step

  int64_t total() const {
    return weights + gradients + optimizer + buffers + activations + reserve;
  }
};

struct Cards {
  int count;
  int64_t memory;
  bool are_gpus;
};

Cards cards_for(const PlanOptions& options, const TrainConfig& config) {
  const int count = options.cards != 0 ? options.cards : config.ranks;
  if (options.memory != 0) return {count, options.memory, config.device != "cpu"};
  if (!choose_hardware(config.device, {}).hardware.is_gpu())
    return {count, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / count, false};
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(0, &info));
  return {count, info.memory_bytes, true};
}

// It walks through a microbatch on a dry device, whose pool counts what the real one would take.
// The workspace of the CPU's kernels stands in for a GPU's.
std::vector<Row> rows_at(int64_t microbatch, const UNet& unet, const TrainConfig& config,
                         const Cards& cards) {
  Device device({.hardware = {.threads = 1}, .job = "plan", .is_dry = true});
  const Parameters parameters(device, unet.parameter_list(), config.use(), config.dtype());
  const UNetConfig& model = unet.config();
  const Shape pictures{microbatch, model.height, model.width, model.channels};
  const Tensors clean_and_noise{device.empty(pictures), device.empty(pictures)};
  const UNetInputs inputs = unet.blank_inputs(device, microbatch);
  unet.backpropagate(parameters, inputs, kOnlyRound, [&](const Tensor& prediction) {
    return device.empty(pictures, prediction.dtype());
  });

  const int64_t each_round = microbatch * cards.count;
  const int64_t rounds = divide_up(config.batch, each_round);
  std::vector<Row> rows;
  for (const ht_shard_strategy strategy :
       {HT_STRATEGY_GRADIENTS, HT_STRATEGY_NOTHING, HT_STRATEGY_ALL}) {
    const ht_shards_needs needs = parameters.measure(strategy, cards.count);
    const int64_t fetched = strategy == HT_STRATEGY_ALL       ? 2 * rounds * needs.gathered
                            : strategy == HT_STRATEGY_NOTHING ? needs.reduced
                                                              : needs.gathered;
    rows.push_back({strategy, microbatch, needs.values, needs.gradients, needs.states,
                    needs.whole_values + needs.whole_gradients + needs.scratch,
                    static_cast<int64_t>(device.scratch_bytes()), cards.are_gpus ? kGpuReserve : 0,
                    rounds * needs.reduced + fetched});
  }
  return rows;
}

std::string in_mib(int64_t bytes) { return fixed(static_cast<double>(bytes) / (1 << 20), 1); }

void print_cells(const std::vector<std::string>& cells) {
  for (const std::string& cell : cells) std::cout << std::setw(12) << cell;
  std::cout << "\n";
}

}  // namespace

int plan_command(const PlanOptions& options) {
  if (fs::is_directory(options.config) || fs::path(options.config).extension() == ".json")
    fail("CONFIG is ", options.config, ", but must be a training .yaml; for a diffusers model ",
         "that is trained from PyTorch, run python -m halotile.plan");
  const TrainConfig config = TrainConfig::read(options.config, options.overrides);
  const Cards cards = cards_for(options, config);
  const UNet unet(config.sized_model(), config.gradient_checkpointing);
  std::cout << unet.parameter_list().elements() << " parameters in " << config.precision << " on "
            << cards.count << " x " << in_mib(cards.memory) << " MiB. Computed, in MiB a rank:\n";
  print_cells({"sharding", "microbatch", "weights", "gradients", "optimizer", "buffers",
               "activations", "reserve", "total", "traffic", "fits"});
  // The rows come fastest first, and no strategy costs as much time as a smaller microbatch.
  for (int64_t microbatch = config.microbatch; microbatch > 0; microbatch /= 2) {
    std::optional<Row> best;
    for (const Row& row : rows_at(microbatch, unet, config, cards)) {
      const bool fits = row.total() <= cards.memory;
      print_cells({kShardingNames[row.strategy], concat(microbatch), in_mib(row.weights),
                   in_mib(row.gradients), in_mib(row.optimizer), in_mib(row.buffers),
                   in_mib(row.activations), in_mib(row.reserve), in_mib(row.total()),
                   in_mib(row.traffic), fits ? "yes" : "no"});
      if (fits && !best) best = row;
    }
    if (!best) continue;
    std::cout << "The fastest that fits: ranks=" << cards.count
              << " sharding=" << kShardingNames[best->strategy] << " microbatch=" << microbatch
              << "\n";
    return EXIT_SUCCESS;
  }
  std::cout << "Nothing fits; take more or larger cards"
            << (config.dtype() == HT_FLOAT32 ? ", or precision=bf16" : "")
            << (config.gradient_checkpointing ? "\n" : ", or gradient_checkpointing=true\n");
  return EXIT_FAILURE;
}

}  // namespace train
