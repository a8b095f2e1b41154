// Entry points for the kernels. Each builds its op's plan, and then sizes or queues it.
#include "capi/ops.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

void queue(const char* entry, Plan plan, const Operands& operands, ht_workspace workspace,
           ht_stream& stream) {
  operands.check_memory(used_part(workspace, public_size(plan)));
  queue(entry, std::move(plan), workspace, stream);
}

// For ops with positional arguments, which need no workspace.
template <class Planner, class... Arguments>
ht_status launch(const char* entry, ht_stream* stream, Planner planner, Arguments... arguments) {
  return guard(entry, [&] {
    Operands operands(required(stream, "stream").device());
    queue(entry, planner(arguments..., operands, *stream), operands, {}, *stream);
  });
}

template <class Args>
using Planner = Plan (*)(const Args&, Operands&, const Stream&);

template <class Args>
ht_status launch(const char* entry, Planner<Args> planner, const Args* args, ht_workspace workspace,
                 ht_stream* stream) {
  return guard(entry, [&] {
    Operands operands(required(stream, "stream").device());
    queue(entry, planner(read_struct(args, "args"), operands, *stream), operands, workspace,
          *stream);
  });
}

template <class Args>
ht_status measure(const char* entry, Planner<Args> planner, const Args* args,
                  const ht_stream* stream, size_t* bytes) {
  return guard(entry, [&] {
    Operands operands(required(stream, "stream").device());
    required(bytes, "bytes") = public_size(planner(read_struct(args, "args"), operands, *stream));
  });
}

}  // namespace
}  // namespace ht

// Defines ht_NAME and ht_NAME_workspace over ht::plan_NAME.
#define HT_OP_WITH_WORKSPACE(NAME, Args)                                                      \
  ht_status ht_##NAME##_workspace(const Args* args, const ht_stream* stream, size_t* bytes) { \
    return ht::measure(__func__, ht::plan_##NAME, args, stream, bytes);                       \
  }                                                                                           \
  ht_status ht_##NAME(const Args* args, ht_workspace workspace, ht_stream* stream) {          \
    return ht::launch(__func__, ht::plan_##NAME, args, workspace, stream);                    \
  }

HT_FOR_EACH_OP_WITH_WORKSPACE(HT_OP_WITH_WORKSPACE)

ht_status ht_conv2d_input_rows(const ht_conv2d_desc* desc, const ht_tensor* w, int64_t y_rows,
                               const ht_stream* stream, int64_t* x_first_row, int64_t* x_rows) {
  return ht::guard(__func__, [&] {
    int64_t& first = ht::required(x_first_row, "x_first_row");
    int64_t& count = ht::required(x_rows, "x_rows");
    const ht::Range rows = ht::conv2d_input_rows(desc, w, y_rows, ht::required(stream, "stream"));
    first = rows.first;
    count = rows.count;
  });
}

ht_status ht_group_norm_row_stats(const ht_group_norm_desc* desc, const ht_tensor* x,
                                  const ht_tensor* row_stats, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_group_norm_row_stats, desc, x, row_stats);
}

ht_status ht_group_norm_merge_stats(const ht_group_norm_desc* desc, const ht_tensor* row_stats,
                                    int64_t row_elements, const ht_tensor* stats,
                                    ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_group_norm_merge_stats, desc, row_stats,
                    row_elements, stats);
}

ht_status ht_copy(const ht_tensor* x, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_copy, x, y);
}

ht_status ht_fill(float value, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_fill, value, y);
}

ht_status ht_add(const ht_tensor* a, const ht_tensor* b, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_add, a, b, y);
}

ht_status ht_mix(const ht_tensor* alpha, const ht_tensor* a, const ht_tensor* beta,
                 const ht_tensor* b, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_mix, alpha, a, beta, b, y);
}

ht_status ht_clamp(const ht_tensor* x, float low, float high, const ht_tensor* y,
                   ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_clamp, x, low, high, y);
}

ht_status ht_silu_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_silu_forward, x, y);
}

ht_status ht_silu_backward(const ht_tensor* x, const ht_tensor* dy, const ht_tensor* dx,
                           ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_silu_backward, x, dy, dx);
}

ht_status ht_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_upsample2x_forward, x, y);
}

ht_status ht_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_upsample2x_backward, dy, dx);
}

ht_status ht_mse_loss(const ht_tensor* prediction, const ht_tensor* target, const ht_tensor* losses,
                      const ht_tensor* dprediction, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_mse_loss, prediction, target, losses, dprediction);
}

ht_status ht_embedding_forward(const ht_tensor* table, const ht_tensor* indices, const ht_tensor* y,
                               ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_embedding_forward, table, indices, y);
}

ht_status ht_embedding_backward(const ht_tensor* indices, const ht_tensor* dy,
                                const ht_tensor* dtable, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_embedding_backward, indices, dy, dtable);
}

ht_status ht_timestep_embedding(const ht_timestep_embedding_desc* desc, const ht_tensor* timesteps,
                                const ht_tensor* y, ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_timestep_embedding, desc, timesteps, y);
}

ht_status ht_random(const ht_random_desc* desc, const ht_tensor* sequences, const ht_tensor* y,
                    ht_stream* stream) {
  return ht::launch(__func__, stream, ht::plan_random, desc, sequences, y);
}

ht_status ht_adamw_step(const ht_adamw_args* args, ht_stream* stream) {
  return ht::launch(__func__, ht::plan_adamw, args, {}, stream);
}
