#include "vae/run/program.hpp"

#include "vae/run/sketch.hpp"

namespace ht::vae {
namespace {

int64_t limit_of(const char* name, int64_t given) {
  require_range(name, given, 0, INT64_MAX);
  return given == 0 ? INT64_MAX : given;
}

Wishes read_wishes(const ht_vae_plan_desc& desc, const std::optional<Group>& group,
                   int64_t samples) {
  const int size = group ? group->size() : 1;
  require_range("spill", desc.spill, HT_SPILL_NOWHERE, HT_SPILL_TO_FILE);
  require_range("band_rows", desc.band_rows, 0, INT64_MAX);
  require_range("chunk_frames", desc.chunk_frames, 0, INT64_MAX);
  if (desc.spatial < 0 || (desc.spatial > 0 && size % desc.spatial != 0))
    refuse("spatial is ", desc.spatial, ", but must divide the number of ranks, ", size,
           "; leave it out to have it chosen");
  const int64_t spill_bytes = limit_of("spill_bytes", desc.spill_bytes);
  return {.mesh = {size, desc.spatial, group ? group->rank() : 0, samples, desc.only_rank_0 != 0},
          .memory_bytes = limit_of("memory_bytes", desc.memory_bytes),
          .spill_bytes = desc.spill == HT_SPILL_NOWHERE ? 0 : spill_bytes,
          .band_rows = desc.band_rows,
          .chunk_frames = desc.chunk_frames};
}

}  // namespace

Program::Program(std::shared_ptr<const Model> of, const ht_vae_plan_desc& desc, const Group* ranks,
                 Stream& stream)
    : model(std::move(of)),
      pass(model->pass_for(desc)),
      planned_for(stream.desc()),
      tuning(stream.tuning().preferences),
      spill(desc.spill) {
  if (ranks != nullptr) ranks->check_usable(stream);
  if (ranks != nullptr && ranks->size() > 1) group = *ranks;
  if (desc.allocator != nullptr) callbacks = *desc.allocator;
  wishes = read_wishes(desc, group, pass.samples);
  matter = describe(desc);

  Bindings rehearsal;
  head_bytes_ = lay_out_head(nowhere(), rehearsal);
  for (const WeightSpec& spec : model->weights())
    rehearsal.weights.push_back(View::dense(nowhere(), pass.input.dtype, spec.shape));
  rehearsal.gradients = rehearsal.weights;
  wishes.fixed_bytes = head_bytes_ + Council::memory_bytes(wishes.mesh.size, stream);
  const Council council(group, stream, allocator(stream.device()), "the plan for " + matter);
  schedule = find_schedule(pass, wishes, rehearsal, stream, council);
}

std::string Program::describe(const ht_vae_plan_desc& desc) const {
  uint64_t digest = 0;
  for (const WeightSpec& spec : model->weights())
    digest = add_to_digest(add_to_digest(digest, digest_of(spec.name)), spec.elements());
  for (const bool is_trained : pass.trained) digest = add_to_digest(digest, is_trained ? 1 : 0);
  for (const int64_t option : {desc.band_rows, desc.chunk_frames, int64_t{desc.spatial},
                               int64_t{desc.only_rank_0 != 0}, int64_t{desc.input_gradient != 0}})
    digest = add_to_digest(digest, option);
  constexpr uint64_t kDigits = 1'000'000'000;
  return concat(pass.encodes ? "a VAE's encode of " : "a VAE's decode of ",
                model->shape_of(pass.samples, pass.input), " in ", name_of(pass.input.dtype),
                pass.graph.has_backward() ? " with backward" : "", " (model and options ",
                digest % kDigits, ")");
}

int64_t Program::lay_out_head(std::byte* block, Bindings& bindings) const {
  WorkspaceLayout layout;
  const auto floats = [&](int64_t count) {
    return View::dense(layout.reserve(count).in(block), DType::f32, {count});
  };
  const View sums = floats(pass.input.channels + pass.output.channels);
  bindings.input_sums = sums.sliced(0, 0, pass.input.channels);
  bindings.output_sums = sums.sliced(0, pass.input.channels, pass.output.channels);
  for (const WeightSpec& spec : model->weights())
    bindings.vectors.push_back(
        spec.is_vector && spec.encodes == pass.encodes ? floats(spec.elements()) : View{});
  if (group) bindings.samples = floats(kSampledValues);
  return round_up(static_cast<int64_t>(layout.bytes()), kTileAlignment);
}

void Program::bind_head(std::byte* block, Bindings& bindings) const {
  lay_out_head(block, bindings);
}

std::span<std::byte> Program::scratch_in(std::byte* block) const {
  return {block + head_bytes_, static_cast<size_t>(schedule.steps.scratch_bytes)};
}

int64_t Program::block_bytes() const {
  return head_bytes_ + schedule.steps.scratch_bytes + schedule.placement.bytes;
}

void Program::require_like_planned(const Stream& stream) const {
  const ht_stream_desc& now = stream.desc();
  if (now.device.type != planned_for.device.type || now.device.index != planned_for.device.index ||
      (!stream.is_gpu() && (now.threads != planned_for.threads || now.isa != planned_for.isa)))
    refuse(
        "the stream's device, threads or instruction set is not that of the plan's stream; make "
        "a plan for this one");
  if (stream.tuning().preferences != tuning)
    refuse("the stream's tuning is not the one that the plan was made with; make a new plan");
  if (stream.is_gpu() && gpu_backend().is_capturing(stream.gpu()))
    refuse("the stream is recording a graph, which cannot hold a VAE's pass; end the graph first");
  if (group) group->check_usable(stream);
}

ht_vae_plan_info Program::info() const {
  const std::vector<int64_t> shape = model->shape_of(pass.samples, pass.output);
  ht_vae_plan_info info{.output_rank = static_cast<int32_t>(shape.size()),
                        .memory_bytes = block_bytes() - head_bytes_ + wishes.fixed_bytes,
                        .spill_bytes = schedule.placement.spill_bytes,
                        .bands = schedule.tiling.finest_turns(),
                        .chunk_frames = schedule.chunk,
                        .spatial = schedule.tiling.mesh().spatial,
                        .multiply_adds = schedule.steps.multiply_adds};
  std::ranges::copy(shape, info.output_shape);
  return info;
}

}  // namespace ht::vae
