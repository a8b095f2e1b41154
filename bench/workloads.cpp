#include "bench/workloads.hpp"

#include <nlohmann/json.hpp>
#include <stdexcept>

namespace bench {
namespace {

constexpr ht_device kCpu{HT_DEVICE_CPU, 0};

void check(ht_status status) {
  if (status != HT_OK) throw std::runtime_error(ht_last_error());
}

// Uniform in -1..1.
float noise(int64_t index, uint32_t salt) {
  uint32_t bits = (static_cast<uint32_t>(index) + salt * 0x3c6ef372) * 0x9e3779b1;
  bits = (bits ^ bits >> 15) * 0x2c1b3c6d;
  bits = (bits ^ bits >> 12) * 0x297a2d39;
  return static_cast<float>(bits >> 8) * 0x1p-23F - 1;
}

}  // namespace

Workload::Workload(const nlohmann::json& row, bool with_backward) : with_backward_(with_backward) {
  check(ht_stream_create(nullptr, &stream_));
  const std::string op = row.at("op");
  if (op == "conv") add_conv(row);
  if (op == "attention") add_attention(row);
  if (op == "group_norm") add_group_norm(row);
  if (op == "linear") add_linear(row);
  check(ht_allocate(kCpu, workspace_.bytes, &workspace_.data));
  memory_.push_back(workspace_.data);
}

Workload::~Workload() {
  ht_stream_destroy(stream_);
  for (void* data : memory_) ht_free(kCpu, data);
}

void Workload::run() {
  for (const auto& call : calls_) call();
  check(ht_stream_sync(stream_));
}

std::vector<double> Workload::fingerprints() const {
  std::vector<double> dots;
  for (const Array* array : results_) {
    double& dot = dots.emplace_back();
    for (int64_t i = 0; i < array->elements; ++i)
      dot += double{static_cast<const float*>(array->tensor.data)[i]} * noise(i, 0);
  }
  return dots;
}

ht_tensor* Workload::allocate(std::vector<int64_t> shape) {
  Array& array = arrays_.emplace_back(Array{.shape = std::move(shape), .elements = 1});
  for (const int64_t size : array.shape) array.elements *= size;
  check(ht_allocate(kCpu, array.elements * sizeof(float), &memory_.emplace_back()));
  array.tensor = {memory_.back(), kCpu, static_cast<int32_t>(array.shape.size()), HT_FLOAT32,
                  array.shape.data()};
  return &array.tensor;
}

ht_tensor* Workload::input(std::vector<int64_t> shape) {
  ht_tensor* tensor = allocate(std::move(shape));
  ++inputs_;
  for (int64_t i = 0; i < arrays_.back().elements; ++i)
    static_cast<float*>(tensor->data)[i] = noise(i, inputs_);
  return tensor;
}

ht_tensor* Workload::result(std::vector<int64_t> shape) {
  ht_tensor* tensor = allocate(std::move(shape));
  results_.push_back(&arrays_.back());
  return tensor;
}

const ht_tensor* Workload::transposed(const ht_tensor* matrix) {
  Array& view = arrays_.emplace_back(
      Array{{matrix->shape[1], matrix->shape[0]}, {1, matrix->shape[1]}, 0, *matrix});
  view.tensor.shape = view.shape.data();
  view.tensor.strides = view.strides.data();
  return &view.tensor;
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
  const int64_t output_side = (side + before + after - kernel) / stride + 1;
  const std::vector<int64_t> x_shape{row.at("batch"), side, side, inputs};
  const std::vector<int64_t> w_shape{outputs, kernel, kernel, inputs / conv_.groups};
  const std::vector<int64_t> y_shape{x_shape[0], output_side, output_side, outputs};
  const ht_tensor* x = input(x_shape);
  const ht_tensor* w = input(w_shape);
  add_call(ht_conv2d_forward_workspace, ht_conv2d_forward,
           {.desc = &conv_, .x = x, .w = w, .bias = input({outputs}), .y = result(y_shape)});
  if (with_backward_)
    add_call(ht_conv2d_backward_workspace, ht_conv2d_backward,
             {.desc = &conv_,
              .x = x,
              .w = w,
              .dy = input(y_shape),
              .dx = result(x_shape),
              .dw = result(w_shape),
              .dbias = result({outputs})});
}

void Workload::add_attention(const nlohmann::json& row) {
  const int64_t keys = row.at("keys");
  const std::vector<int64_t> q_shape{1, row.at("heads"), row.at("queries"), row.at("dim")};
  const std::vector<int64_t> k_shape{1, row.at("heads"), keys, row.at("dim")};
  const ht_tensor* q = input(q_shape);
  const ht_tensor* k = input(k_shape);
  const ht_tensor* v = input(k_shape);
  const ht_tensor* out = result(q_shape);
  const ht_tensor* lse = allocate({1, q_shape[1], q_shape[2]});
  ht_tensor* mask = nullptr;
  if (const int64_t hidden = row.at("hidden_keys"); hidden > 0) {
    mask = allocate({keys});
    mask->dtype = HT_BOOL;
    for (int64_t key = 0; key < keys; ++key)
      static_cast<bool*>(mask->data)[key] = key < keys - hidden;
  }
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
  const std::vector<int64_t> shape{1, row.at("side"), row.at("side"), channels};
  norm_ = {
      .struct_size = sizeof norm_, .groups = row.at("groups"), .activation = HT_ACTIVATION_SILU};
  const ht_tensor* x = input(shape);
  const ht_tensor* weight = input({channels});
  const ht_tensor* bias = input({channels});
  const ht_tensor* stats = allocate({1, norm_.groups, 2});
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
  add_call(ht_gemm_workspace, ht_gemm, {.a = x, .b = transposed(w), .c = result({rows, outputs})});
  if (!with_backward_) return;
  const ht_tensor* dy = input({rows, outputs});
  add_call(ht_gemm_workspace, ht_gemm, {.a = dy, .b = w, .c = result({rows, inputs})});
  add_call(ht_gemm_workspace, ht_gemm,
           {.a = transposed(dy), .b = x, .c = result({outputs, inputs})});
}

}  // namespace bench
