#include <malloc.h>

#include <cmath>

#include "train/base/console.hpp"
#include "train/run/commands.hpp"
#include "train/run/launcher.hpp"
#include "train/vae/ends.hpp"
#include "train/vae/vae_folder.hpp"

namespace train {
namespace {

ht_spill spill_for(const VaeOptions& options, const Device& device) {
  if (options.no_spill) return HT_SPILL_NOWHERE;
  return device.is_gpu() && options.scratch.empty() ? HT_SPILL_TO_HOST : HT_SPILL_TO_FILE;
}

VaePlan make_plan(const VaeOptions& options, const VaeFolder& vae, const ht_tensor& x,
                  const Device& device) {
  const auto desc = sized(ht_vae_plan_desc{.encodes = options.encodes ? 1 : 0,
                                           .input = &x,
                                           .dtype = dtype_named(options.dtype),
                                           .memory_bytes = options.memory,
                                           .spill = spill_for(options, device),
                                           .spill_bytes = options.spill_limit,
                                           .band_rows = options.band_rows,
                                           .chunk_frames = options.chunk_frames,
                                           .group = device.group(),
                                           .spatial = options.spatial,
                                           .only_rank_0 = 1});
  ht_vae_plan* plan = nullptr;
  if (ht_vae_plan_create(vae.get(), &desc, device.stream(), &plan) != HT_OK)
    fail<SharedError>(last_reason(),
                      last_reason().find("; pad it") != std::string::npos ? ", as --pad does" : "");
  malloc_trim(0);  // the schedules that lost
  return {plan, ht_vae_plan_destroy};
}

void describe_plan(const ht_vae_plan_info& plan, const Device& device, ht_spill spill) {
  const auto mib = [](int64_t bytes) { return concat(fixed(std::ldexp(bytes, -20), 1), " MiB"); };
  say(device.ranks() > 1 ? concat(plan.spatial, " of the ranks share a sample; rank 0 takes ")
                         : "it takes ",
      mib(plan.memory_bytes), " beyond the weights, in ", plan.bands,
      plan.bands == 1 ? " band" : " bands",
      plan.spill_bytes == 0 ? ""
                            : concat(", and spills ", mib(plan.spill_bytes),
                                     spill == HT_SPILL_TO_HOST ? " to the host" : " to a file"));
}

int32_t report(double done, void* bar) {
  if (done > 0)
    static_cast<ProgressBar*>(bar)->update(std::max<int64_t>(1, static_cast<int64_t>(100 * done)));
  return stop_requested() ? 1 : 0;
}

struct VaeJob {
  const VaeOptions& options;
  VaeFolder vae{options.model, "MODEL"};
  VaeOutput output{options.out, vae.info(), options.encodes};
  fs::path scratch = options.scratch.empty() ? output.folder() : fs::path(options.scratch);
  MappedArray input = read_vae_input(options.in, vae.info(), options.encodes, scratch);

  int run(Device& device) {
    const ht_tensor x = input.tensor();
    const VaePlan plan = make_plan(options, vae, x, device);
    auto info = sized(ht_vae_plan_info{});
    check(ht_vae_plan_describe(plan.get(), &info));
    const Shape shape(info.output_shape, info.output_shape + info.output_rank);
    output.require_room_for(shape);
    if (device.leads()) describe_plan(info, device, spill_for(options, device));
    if (options.only_plans) return 0;

    // Only rank 0 gets the result.
    const MappedArray result(scratch, device.leads() ? shape : Shape{0});
    const ht_status status = compute(device, *plan, result);
    if (status == HT_CANCELLED) return kExitInterrupted;
    if (status == HT_NOT_FINITE || status == HT_INVALID_ARGUMENT) fail<SharedError>(last_reason());
    if (status != HT_OK) fail(last_reason());
    if (!device.leads()) return 0;
    output.write(result);
    say(options.encodes ? "latents: " : "pixels: ", options.out);
    return 0;
  }

  ht_status compute(Device& device, const ht_vae_plan& plan, const MappedArray& result) {
    std::vector<Tensor> uploaded;
    const std::vector<ht_tensor> weights = vae.weights_on(device, uploaded);
    const ht_tensor x = input.tensor(), y = result.tensor();
    const File spilled = open_nameless_file(scratch);
    const std::jthread sweepers[] = {input.keep_out_of_memory(), result.keep_out_of_memory()};
    ProgressBar bar(options.encodes ? "encoding" : "decoding", 0, 100, device.leads());
    const auto args = sized(ht_vae_args{.weights = weights.data(),
                                        .x = &x,
                                        .y = &y,
                                        .scratch_file = fileno(spilled.get()),
                                        .progress = report,
                                        .progress_data = &bar});
    return ht_vae_forward(&plan, &args, device.stream(), nullptr);
  }
};

}  // namespace

int vae_command(const VaeOptions& options) {
  memory_advice = "; to use less, set a lower --memory";
  VaeJob job{options};
  if (options.pads) job.input = padded(job.input, job.vae.info(), job.scratch);
  if (!options.only_plans) job.vae.read_weights(options.encodes);
  const auto [hardware, description] =
      choose_hardware(options.device, options.ranks, options.threads);
  if (hardware.launcher.rank == 0)
    say(options.encodes ? "encoding " : "decoding ", shape_text(job.input.shape()), " in ",
        options.dtype, " with ", description);
  return run_on_ranks(hardware, [&](Device& device) { return job.run(device); });
}

}  // namespace train
