#include "bench/workloads.hpp"

#include <nlohmann/json.hpp>

namespace bench {
namespace {

// Launching a graph and waiting for it takes as long as a small kernel does.
constexpr int kRunsInAGraph = 10;

}  // namespace

Workload::Workload(const nlohmann::json& row, bool with_backward, ht_device device)
    : with_backward_(with_backward), device_(device), tensors_(device) {
  const std::string op = row.at("op");
  if (op == "conv") add_conv(row);
  if (op == "conv3d") add_conv3d(row);
  if (op == "attention") add_attention(row);
  if (op == "linear_attention") add_linear_attention(row);
  if (op == "layer_norm") add_layer_norm(row);
  if (op == "geglu") add_geglu(row);
  if (op == "group_norm") add_group_norm(row);
  if (op == "linear") add_linear(row);
  if (op == "small") add_small_op(row);
  workspace_.data = tensors_.zeros({static_cast<int64_t>(workspace_.bytes)}, HT_UINT8)->data;
}

Workload::~Workload() { ht_graph_destroy(graph_); }

void Workload::run_once() {
  for (const auto& call : calls_) call();
  check(ht_stream_sync(stream_));
}

int Workload::run() {
  if (device_.type == HT_DEVICE_CPU) return run_once(), 1;
  if (graph_ == nullptr) {
    check(ht_graph_begin(stream_));
    for (int i = 0; i < kRunsInAGraph; ++i)
      for (const auto& call : calls_) call();
    check(ht_graph_end(stream_, &graph_));
  }
  check(ht_graph_launch(graph_, stream_));
  check(ht_stream_sync(stream_));
  return kRunsInAGraph;
}

std::vector<double> Workload::fingerprints() const {
  std::vector<double> dots;
  dots.reserve(results_.size());
  for (const ht_tensor* tensor : results_) dots.push_back(tensors_.fingerprint(*tensor));
  return dots;
}

template <class Args>
void Workload::add_call(ht_status (*query)(const Args*, const ht_stream*, size_t*),
                        ht_status (*op)(const Args*, ht_workspace, ht_stream*), Args args) {
  args.struct_size = sizeof args;
  size_t bytes = 0;
  check(query(&args, stream_, &bytes));
  workspace_.bytes = std::max(workspace_.bytes, bytes);
  calls_.emplace_back([this, op, args] { check(op(&args, workspace_, stream_)); });
}

void Workload::add_conv(const nlohmann::json& row) {
  const int side = row.at("side");
  const int kernel = row.at("kernel");
  const int stride = row.at("stride");
  const int before = row.at("pad_before");
  const int after = row.at("pad_after");
  const int inputs = row.at("inputs");
  const int outputs = row.at("outputs");
  conv_ = {sizeof conv_, stride, stride, before, after, before, after, row.at("groups")};
  conv_.upsample = row.value("upsample", 0);
  const int64_t output_side = ((side << conv_.upsample) + before + after - kernel) / stride + 1;
  const std::vector<int64_t> x_shape{row.at("batch"), side, side, inputs};
  const std::vector<int64_t> w_shape{outputs, kernel, kernel, inputs / conv_.groups};
  const std::vector<int64_t> y_shape{x_shape[0], output_side, output_side, outputs};
  const ht_tensor* x = input(x_shape);
  const ht_tensor* w = input(w_shape);
  const bool has_bias = row.value("bias", 1) != 0, has_residual = row.contains("residual");
  add_call(ht_conv2d_forward_workspace, ht_conv2d_forward,
           {.desc = &conv_,
            .x = x,
            .weight = w,
            .bias = has_bias ? input({outputs}) : nullptr,
            .residual = has_residual ? input(y_shape) : nullptr,
            .y = result(y_shape)});
  if (with_backward_)
    add_call(ht_conv2d_backward_workspace, ht_conv2d_backward,
             {.desc = &conv_,
              .x = x,
              .weight = w,
              .dy = input(y_shape),
              .dx = result(x_shape),
              .dweight = result(w_shape),
              .dbias = has_bias ? result({outputs}) : nullptr});
}

// Causal, and 3x3x3.
void Workload::add_conv3d(const nlohmann::json& row) {
  const int64_t channels = row.at("channels");
  conv_ = {sizeof conv_, 1, 1, 1, 1, 1, 1};
  conv3d_ = {.struct_size = sizeof conv3d_, .pad_front = 2, .frame = &conv_};
  const Shape video{1, row.at("frames"), row.at("height"), row.at("side"), channels};
  const Shape w_shape{channels, 3, 3, 3, channels};
  const ht_tensor* x = input(video);
  const ht_tensor* w = input(w_shape);
  add_call(ht_conv3d_forward_workspace, ht_conv3d_forward,
           {.desc = &conv3d_, .x = x, .weight = w, .y = result(video)});
  if (with_backward_)
    add_call(ht_conv3d_backward_workspace, ht_conv3d_backward,
             {.desc = &conv3d_,
              .x = x,
              .weight = w,
              .dy = input(video),
              .dx = result(video),
              .dweight = result(w_shape)});
}

void Workload::add_linear_attention(const nlohmann::json& row) {
  const Shape shape{row.at("batch"), row.at("heads"), row.at("queries"), row.at("dim")};
  const ht_tensor *q = input(shape), *k = input(shape), *v = input(shape);
  const ht_tensor* state = tensors_.zeros({shape[0], shape[1], shape[3], shape[3] + 1}, HT_FLOAT32);
  add_call(ht_linear_attention_forward_workspace, ht_linear_attention_forward,
           {.q = q, .k = k, .v = v, .out = result(shape), .state = state});
  if (with_backward_)
    add_call(ht_linear_attention_backward_workspace, ht_linear_attention_backward,
             {.q = q,
              .k = k,
              .v = v,
              .state = state,
              .dout = input(shape),
              .dq = result(shape),
              .dk = result(shape),
              .dv = result(shape)});
}

// With adaLN.
void Workload::add_layer_norm(const nlohmann::json& row) {
  const Shape shape{row.at("batch"), row.at("rows"), row.at("channels")},
      by_sample{shape[0], shape[2]};
  const ht_tensor *x = input(shape), *scale = input(by_sample), *shift = input(by_sample);
  const ht_tensor* stats = tensors_.zeros({shape[0], shape[1], 2}, HT_FLOAT32);
  add_call(ht_layer_norm_forward_workspace, ht_layer_norm_forward,
           {.x = x, .scale = scale, .shift = shift, .y = result(shape), .stats = stats});
  if (with_backward_)
    add_call(ht_layer_norm_backward_workspace, ht_layer_norm_backward,
             {.x = x,
              .scale = scale,
              .stats = stats,
              .dy = input(shape),
              .dx = result(shape),
              .dscale = result(by_sample),
              .dshift = result(by_sample)});
}

void Workload::add_geglu(const nlohmann::json& row) {
  const Shape shape{row.at("batch"), row.at("rows"), row.at("channels")};
  const ht_tensor *x = input(shape), *gate = input(shape);
  add_call(ht_glu_forward_workspace, ht_glu_forward,
           {.activation = HT_ACTIVATION_GELU, .x = x, .gate = gate, .y = result(shape)});
  if (with_backward_)
    add_call(ht_glu_backward_workspace, ht_glu_backward,
             {.activation = HT_ACTIVATION_GELU,
              .x = x,
              .gate = gate,
              .dy = input(shape),
              .dx = result(shape),
              .dgate = result(shape)});
}

void Workload::add_attention(const nlohmann::json& row) {
  const int64_t keys = row.at("keys");
  const std::vector<int64_t> q_shape{row.value("batch", 1), row.at("heads"), row.at("queries"),
                                     row.at("dim")};
  const std::vector<int64_t> k_shape{q_shape[0], row.at("heads"), keys, row.at("dim")};
  const ht_tensor* q = input(q_shape);
  const ht_tensor* k = input(k_shape);
  const ht_tensor* v = input(k_shape);
  const ht_tensor* out = result(q_shape);
  const ht_tensor* lse = tensors_.zeros({q_shape[0], q_shape[1], q_shape[2]}, HT_FLOAT32);
  const int64_t hidden = row.at("hidden_keys");
  const ht_tensor* mask = hidden > 0 ? tensors_.mask(keys, keys - hidden) : nullptr;
  add_call(ht_attention_forward_workspace, ht_attention_forward,
           {.q = q, .k = k, .v = v, .mask = mask, .out = out, .lse = lse});
  if (with_backward_)
    add_call(ht_attention_backward_workspace, ht_attention_backward,
             {.q = q,
              .k = k,
              .v = v,
              .mask = mask,
              .out = out,
              .lse = lse,
              .dout = input(q_shape),
              .dq = result(q_shape),
              .dk = result(k_shape),
              .dv = result(k_shape)});
}

void Workload::add_group_norm(const nlohmann::json& row) {
  const int64_t channels = row.at("channels");
  const std::vector<int64_t> shape{row.value("batch", 1), row.at("side"), row.at("side"), channels};
  norm_ = {
      .struct_size = sizeof norm_, .groups = row.at("groups"), .activation = HT_ACTIVATION_SILU};
  const ht_tensor* x = input(shape);
  const ht_tensor* weight = input({channels});
  const ht_tensor* bias = input({channels});
  const ht_tensor* stats = tensors_.zeros({shape[0], norm_.groups, 2}, HT_FLOAT32);
  add_call(
      ht_group_norm_forward_workspace, ht_group_norm_forward,
      {.desc = &norm_, .x = x, .weight = weight, .bias = bias, .y = result(shape), .stats = stats});
  if (with_backward_)
    add_call(ht_group_norm_backward_workspace, ht_group_norm_backward,
             {.desc = &norm_,
              .x = x,
              .weight = weight,
              .bias = bias,
              .stats = stats,
              .dy = input(shape),
              .dx = result(shape),
              .dweight = result({channels}),
              .dbias = result({channels})});
}

void Workload::add_linear(const nlohmann::json& row) {
  const int64_t rows = row.at("rows");
  const int64_t inputs = row.at("inputs");
  const int64_t outputs = row.at("outputs");
  const ht_tensor* x = input({rows, inputs});
  const ht_tensor* w = input({outputs, inputs});
  const auto multiply = [&](const ht_tensor* a, const ht_tensor* b) {
    add_call(ht_gemm_workspace, ht_gemm,
             {.a = a,
              .b = b,
              .c = result({a->shape[0], b->shape[1]}),
              .prefer_vendor = row.value("vendor", 0)});
  };
  multiply(x, tensors_.transposed(*w));
  if (!with_backward_) return;
  const ht_tensor* dy = input({rows, outputs});
  multiply(dy, w);
  multiply(tensors_.transposed(*dy), x);
}

// Each is one call, which is compared with the speed of a copy.
void Workload::add_small_op(const nlohmann::json& row) {
  const std::string name = row.at("name");
  const int64_t n = row.at("batch"), side = row.at("side"), channels = row.at("channels");
  const Shape shape{n, side, side, channels};
  if (name == "AdamW") return add_adamw(n * side * side * channels);
  const ht_tensor *a = input(shape), *b = input(shape), *y = tensors_.zeros(shape);
  const auto add = [&](auto op, auto... operands) {
    calls_.emplace_back([=, this] { check(op(operands..., stream_)); });
  };
  const auto doubled = [&] { return tensors_.zeros({n, 2 * side, 2 * side, channels}); };
  if (name == "add") add(ht_add, a, b, y);
  if (name == "SiLU") add(ht_silu_forward, a, y);
  if (name == "SiLU backward") add(ht_silu_backward, a, b, y);
  if (name == "upsample") add(ht_upsample2x_forward, a, doubled());
  if (name == "upsample backward") add(ht_upsample2x_backward, doubled(), y);
  if (name == "bias gradient")
    add_call(ht_channel_sums_workspace, ht_channel_sums,
             {.x = a, .total = tensors_.zeros({channels})});
}

void Workload::add_adamw(int64_t elements) {
  const auto floats = [&](int64_t count) { return tensors_.zeros({count}, HT_FLOAT32); };
  adamw_ = {*floats(elements), *floats(elements), *floats(elements),
            *floats(elements), *floats(elements), *input({elements})};
  const ht_adamw_args args{.struct_size = sizeof args,
                           .count = 1,
                           .tensors = &adamw_,
                           .rate = floats(1),
                           .step = tensors_.integer(1),
                           .gradient_norm = floats(1),
                           .beta1 = 0.9,
                           .beta2 = 0.999,
                           .max_norm = 1,
                           .average_decay = floats(1)};
  calls_.emplace_back([this, args] { check(ht_adamw_step(&args, stream_)); });
}

}  // namespace bench
