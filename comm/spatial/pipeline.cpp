#include "comm/spatial/pipeline.hpp"

#include "comm/algorithms.hpp"
#include "kernels/dispatch.hpp"

namespace ht {

Partition check_counts(const int64_t* counts, const Group& group) {
  Partition parts;
  constexpr int64_t kLongest = int64_t{1} << 30;
  if (counts == nullptr) refuse("counts is null, but it must have each rank's length");
  for (int rank = 0; rank < group.size(); ++rank) {
    require_range(concat("counts[", rank, "]"), counts[rank], 0, kLongest);
    parts.add_part(counts[rank]);
  }
  return parts;
}

Pipeline::Pipeline(const Group& group, const int64_t* counts, const Stream& stream,
                   std::byte* workspace)
    : group_(group),
      stream_(stream),
      parts_(check_counts(counts, group)),
      operands_(stream.device()),
      workspace_(workspace) {}

size_t Pipeline::measure(const Recipe& recipe, const Group& group, const int64_t* counts,
                         const Stream& stream) {
  Pipeline rehearsal(group, counts, stream, nowhere());
  recipe(rehearsal);
  return rehearsal.bytes();
}

void Pipeline::run(const Recipe& recipe, const Group& group, const int64_t* counts,
                   ht_workspace workspace, Stream& stream) {
  Pipeline rehearsal(group, counts, stream, nowhere());
  recipe(rehearsal);
  rehearsal.operands_.check_memory(used_part(workspace, rehearsal.bytes()));
  group.check_usable(stream);

  auto* start = static_cast<std::byte*>(workspace.data);
  start += -reinterpret_cast<uintptr_t>(start) % kAlignment;
  Pipeline real(group, counts, stream, start);
  real.queue_ = &stream;
  real.step_workspace_ = start + rehearsal.layout_.bytes();
  recipe(real);
}

void Pipeline::require_own_part(const View& view, int dim) const {
  if (view.shape[dim] != own().count)
    refuse(view.name, " is ", view.dims(), ", but counts gives rank ", group_.rank(),
           " a length of ", own().count, " along dimension ", dim);
}

View Pipeline::scratch_like(const View& model, int dim, int64_t length) {
  View shaped = model;
  shaped.shape[dim] = length;
  return scratch(model.dtype, shaped.dims());
}

const ht_tensor* Pipeline::tensor(const View& view) {
  if (!view) return nullptr;
  auto& [kept, tensor] = described_.emplace_back(view, ht_tensor{});
  tensor = {kept.data,         stream_.device(),   kept.rank, static_cast<ht_dtype>(kept.dtype),
            kept.shape.data(), kept.strides.data()};
  return &tensor;
}

void Pipeline::then(Plan plan) {
  most_for_a_step_ = std::max(most_for_a_step_, plan.workspace_bytes());
  if (queue_ == nullptr) return;
  for (const Choice& choice : plan.choices()) stream_.tuning().report(choice);
  queue_->launch([plan = std::move(plan), workspace = step_workspace_] { plan.run(workspace); });
}

void Pipeline::map(Formula formula, std::vector<View> inputs, const View& output) {
  if (output.elements() > 0)
    then(plan_on(stream_, Elementwise{formula, std::move(inputs), output}));
}

// By a copy, which takes any dtype.
void Pipeline::clear(const View& view) {
  if (view.elements() == 0) return;
  const View zero = scratch(view.dtype, {1});
  if (queue_ != nullptr) queue_->clear(zero.data, size_of(view.dtype));
  copy(zero.broadcast_to(view.dims(), view.name), view);
}

void Pipeline::collective(Signature signature, std::vector<Bytes> outputs,
                          std::function<void(Channel&)> body) {
  signature.digest = add_to_digest(signature.digest, settings_);
  if (queue_ != nullptr)
    group_.enqueue(*queue_, std::move(signature), std::move(outputs), std::move(body));
}

void Pipeline::sum_over_ranks(const std::string& what, std::initializer_list<View> views) {
  Signature signature{what};
  std::vector<Split> splits;
  std::vector<Bytes> outputs;
  for (const View& view : views) {
    append(signature.label += " ", view ? concat(view.dims()) : "none");
    if (!view) continue;
    splits.push_back(Split::in_place(
        DType::f32, view.data, Partition::even(view.elements(), group_.size()), group_.rank()));
    outputs.push_back(bytes_of(view));
  }
  collective(std::move(signature), std::move(outputs), [splits](Channel& channel) {
    reduce_to_owners(channel, splits, {.kind = HT_REDUCE_SUM, .to_all = true});
  });
}

}  // namespace ht
