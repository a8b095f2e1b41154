// Entry points for sequences of ops.
#include <map>

#include "capi/ops.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

using AnyPlanner = Plan (*)(const void* args, Operands&, const Stream&);

template <class Args, Plan (*kPlanner)(const Args&, Operands&, const Stream&)>
Plan from_struct(const void* args, Operands& operands, const Stream& stream) {
  return kPlanner(read_struct(static_cast<const Args*>(args), "args"), operands, stream);
}

template <auto kPlanner, size_t... kIndices>
Plan from_tensors(const void* args, Operands& operands, const Stream& stream) {
  const auto* tensors = &required(static_cast<const ht_tensor* const*>(args), "args");
  return kPlanner(tensors[kIndices]..., operands, stream);
}

#define HT_ENTRY(NAME, Args) {#NAME, from_struct<Args, plan_##NAME>},

AnyPlanner planner_of(const char* op) {
  static const std::map<std::string_view, AnyPlanner> kPlanners{
      {"copy", from_tensors<plan_copy, 0, 1>},
      {"add", from_tensors<plan_add, 0, 1, 2>},
      HT_FOR_EACH_OP_WITH_WORKSPACE(HT_ENTRY)};
  const auto found = kPlanners.find(&required(op, "op"));
  if (found == kPlanners.end()) refuse("there is no such op for a sequence; see sequence.h");
  return found->second;
}

// Calls visit(op, its plan, its operands) for each step.
template <class Visit>
void plan_steps(const ht_sequence* given, void* const* addresses, const Stream& stream,
                const Visit& visit) {
  const ht_sequence sequence = read_struct(given, "sequence");
  require_range("step_count", sequence.step_count, 0, INT32_MAX);
  require_range("address_count", sequence.address_count, 0, INT32_MAX);
  if (sequence.step_count > 0) required(sequence.steps, "steps");
  if (sequence.address_count > 0) required(addresses, "addresses");
  for (int index = 0; index < sequence.step_count; ++index) {
    const ht_step& step = sequence.steps[index];
    try {
      Operands operands(stream.device(), std::span(addresses, sequence.address_count));
      visit(step.op, planner_of(step.op)(step.args, operands, stream), operands);
    } catch (const Error& error) {
      fail(error.status(), "step ", index, ", ", step.op != nullptr ? step.op : "null", ": ",
           error.what());
    }
  }
}

}  // namespace
}  // namespace ht

ht_status ht_sequence_workspace(const ht_sequence* sequence, void* const* addresses,
                                const ht_stream* stream, size_t* bytes) {
  return ht::guard(__func__, [&] {
    size_t most = 0;
    ht::plan_steps(sequence, addresses, ht::required(stream, "stream"),
                   [&](const char*, const ht::Plan& plan, const ht::Operands&) {
                     most = std::max(most, ht::public_size(plan));
                   });
    ht::required(bytes, "bytes") = most;
  });
}

ht_status ht_sequence_run(const ht_sequence* sequence, void* const* addresses,
                          ht_workspace workspace, ht_stream* stream) {
  return ht::guard(__func__, [&] {
    std::vector<std::pair<const char*, ht::Plan>> checked;
    ht::plan_steps(sequence, addresses, ht::required(stream, "stream"),
                   [&](const char* op, ht::Plan plan, const ht::Operands& operands) {
                     operands.check_memory(ht::used_part(workspace, public_size(plan)));
                     checked.emplace_back(op, std::move(plan));
                   });
    for (auto& [op, plan] : checked) ht::queue(op, std::move(plan), workspace, *stream);
  });
}
