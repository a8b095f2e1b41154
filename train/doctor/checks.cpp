#include "train/doctor/checks.hpp"

#include "train/device/routine.hpp"

namespace train {
namespace {

enum class Hidden { none, keys, keys_and_future };

void attention(Trial& trial, int64_t keys, int64_t dim, Hidden hidden) {
  const Shape of_queries{1, 2, 70, dim}, of_keys{1, 2, keys, dim};
  // Small scores keep the softmax wide, and so the gradients far from zero.
  const auto desc = sized(ht_attention_desc{.scale = 0.5F / static_cast<float>(dim),
                                            .causal = hidden == Hidden::keys_and_future ? 1 : 0,
                                            .causal_offset = 9});
  const Tensor q = trial.input(of_queries), k = trial.input(of_keys), v = trial.input(of_keys);
  const Tensor mask = hidden != Hidden::none ? trial.input({keys}) : Tensor();
  const Tensor out = trial.output(of_queries), lse = trial.output({1, 2, 70}, HT_FLOAT32);
  trial.device.run(ht_attention_forward_workspace, ht_attention_forward,
                   {.desc = &desc,
                    .q = q.get(),
                    .k = k.get(),
                    .v = v.get(),
                    .mask = mask.get(),
                    .out = out.get(),
                    .lse = lse.get()});
  trial.device.run(ht_attention_backward_workspace, ht_attention_backward,
                   {.desc = &desc,
                    .q = q.get(),
                    .k = k.get(),
                    .v = v.get(),
                    .mask = mask.get(),
                    .out = out.get(),
                    .lse = lse.get(),
                    .dout = trial.input(of_queries).get(),
                    .dq = trial.output(of_queries).get(),
                    .dk = trial.output(of_keys).get(),
                    .dv = trial.output(of_keys).get()});
}

struct Layer {
  int64_t inputs, outputs;
  int kernel = 3, stride = 1, groups = 1, upsample = 0;
  ht_activation activation = HT_ACTIVATION_NONE;
};

void convolution(Trial& trial, Layer layer) {
  const int pad = layer.kernel / 2;
  const auto desc = sized(ht_conv2d_desc{.stride_h = layer.stride,
                                         .stride_w = layer.stride,
                                         .pad_top = pad,
                                         .pad_bottom = pad,
                                         .pad_left = pad,
                                         .pad_right = pad,
                                         .groups = layer.groups,
                                         .upsample = layer.upsample,
                                         .input_activation = layer.activation});
  const auto scaled = [&](int64_t side) {
    return ((side - 1) / layer.stride + 1) << layer.upsample;
  };
  const Shape of_x{2, 9, 17, layer.inputs}, of_y{2, scaled(9), scaled(17), layer.outputs};
  const Shape of_w{layer.outputs, layer.kernel, layer.kernel, layer.inputs / layer.groups};
  const Tensor x = trial.input(of_x), w = trial.input(of_w);
  trial.device.run(ht_conv2d_forward_workspace, ht_conv2d_forward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = w.get(),
                    .bias = trial.input({layer.outputs}).get(),
                    .sample_bias = trial.input({2, layer.outputs}).get(),
                    .residual = trial.input(of_y).get(),
                    .y = trial.output(of_y).get()});
  trial.device.run(ht_conv2d_backward_workspace, ht_conv2d_backward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = w.get(),
                    .dy = trial.input(of_y).get(),
                    .dx = trial.output(of_x).get(),
                    .dweight = trial.output(of_w, HT_FLOAT32).get(),
                    .dbias = trial.output({layer.outputs}, HT_FLOAT32).get()});
}

void causal_convolution(Trial& trial) {
  const auto frame =
      sized(ht_conv2d_desc{.pad_top = 1, .pad_bottom = 1, .pad_left = 1, .pad_right = 1});
  const auto desc = sized(ht_conv3d_desc{.pad_front = 2, .frame = &frame});
  const Shape video{1, 3, 5, 7, 72}, of_w{72, 3, 3, 3, 72};
  const Tensor x = trial.input(video), w = trial.input(of_w);
  trial.device.run(
      ht_conv3d_forward_workspace, ht_conv3d_forward,
      {.desc = &desc, .x = x.get(), .weight = w.get(), .y = trial.output(video).get()});
  trial.device.run(ht_conv3d_backward_workspace, ht_conv3d_backward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = w.get(),
                    .dy = trial.input(video).get(),
                    .dx = trial.output(video).get(),
                    .dweight = trial.output(of_w).get()});
}

void linear_attention(Trial& trial) {
  const Shape shape{2, 2, 70, 32};
  const Tensor q = trial.input(shape), k = trial.input(shape), v = trial.input(shape);
  const Tensor state = trial.output({2, 2, 32, 33}, HT_FLOAT32);
  trial.device.run(ht_linear_attention_forward_workspace, ht_linear_attention_forward,
                   {.q = q.get(),
                    .k = k.get(),
                    .v = v.get(),
                    .out = trial.output(shape).get(),
                    .state = state.get()});
  trial.device.run(ht_linear_attention_backward_workspace, ht_linear_attention_backward,
                   {.q = q.get(),
                    .k = k.get(),
                    .v = v.get(),
                    .state = state.get(),
                    .dout = trial.input(shape).get(),
                    .dq = trial.output(shape).get(),
                    .dk = trial.output(shape).get(),
                    .dv = trial.output(shape).get()});
}

// With a gated residual and adaLN, or as RMSNorm with RoPE.
void layer_norm(Trial& trial, int64_t channels, bool rms) {
  const auto desc = sized(ht_layer_norm_desc{.rms = rms ? 1 : 0});
  const Shape rows{2, 9, channels}, by_sample{2, channels};
  const Tensor branch = trial.input(rows), gate = trial.input(by_sample),
               scale = trial.input(by_sample);
  const Tensor weight = trial.input({channels}), turn = rms ? trial.input({9, 8}) : Tensor();
  const Tensor sum = trial.output(rows), stats = trial.output({2, 9, 2}, HT_FLOAT32);
  trial.device.run(ht_layer_norm_forward_workspace, ht_layer_norm_forward,
                   {.desc = &desc,
                    .x = trial.input(rows).get(),
                    .branch = branch.get(),
                    .gate = gate.get(),
                    .weight = weight.get(),
                    .scale = scale.get(),
                    .shift = trial.input(by_sample).get(),
                    .cos = turn.get(),
                    .sin = turn.get(),
                    .sum = sum.get(),
                    .y = trial.output(rows).get(),
                    .stats = stats.get()});
  trial.device.run(ht_layer_norm_backward_workspace, ht_layer_norm_backward,
                   {.desc = &desc,
                    .x = sum.get(),
                    .branch = branch.get(),
                    .gate = gate.get(),
                    .weight = weight.get(),
                    .scale = scale.get(),
                    .cos = turn.get(),
                    .sin = turn.get(),
                    .stats = stats.get(),
                    .dy = trial.input(rows).get(),
                    .dx = trial.output(rows).get(),
                    .dbranch = trial.output(rows).get(),
                    .dgate = trial.output(by_sample).get(),
                    .dweight = trial.output({channels}).get(),
                    .dscale = trial.output(by_sample).get(),
                    .dshift = trial.output(by_sample).get()});
}

void gated_units(Trial& trial) {
  const Shape shape{33, 40};
  const Tensor x = trial.input(shape), gate = trial.input(shape), dy = trial.input(shape);
  for (const ht_activation activation : {HT_ACTIVATION_SILU, HT_ACTIVATION_GELU}) {
    trial.device.run(ht_glu_forward_workspace, ht_glu_forward,
                     {.activation = activation,
                      .x = x.get(),
                      .gate = gate.get(),
                      .y = trial.output(shape).get()});
    trial.device.run(ht_glu_backward_workspace, ht_glu_backward,
                     {.activation = activation,
                      .x = x.get(),
                      .gate = gate.get(),
                      .dy = dy.get(),
                      .dx = trial.output(shape).get(),
                      .dgate = trial.output(shape).get()});
  }
}

void group_norm(Trial& trial) {
  const auto desc = sized(ht_group_norm_desc{.groups = 4, .activation = HT_ACTIVATION_SILU});
  const Shape shape{2, 9, 17, 40};
  const Tensor x = trial.input(shape), weight = trial.input({40}), bias = trial.input({40});
  const Tensor stats = trial.output({2, 4, 2}, HT_FLOAT32);
  trial.device.run(ht_group_norm_forward_workspace, ht_group_norm_forward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = weight.get(),
                    .bias = bias.get(),
                    .y = trial.output(shape).get(),
                    .stats = stats.get()});
  trial.device.run(ht_group_norm_backward_workspace, ht_group_norm_backward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = weight.get(),
                    .bias = bias.get(),
                    .stats = stats.get(),
                    .dy = trial.input(shape).get(),
                    .dx = trial.output(shape).get(),
                    .dweight = trial.output({40}).get(),
                    .dbias = trial.output({40}).get()});
}

void gemm(Trial& trial, bool prefers_vendor) {
  trial.device.run(ht_gemm_workspace, ht_gemm,
                   {.a = trial.input({133, 72}).get(),
                    .b = trial.input({88, 72}).transpose().get(),
                    .bias = trial.input({88}).get(),
                    .residual = trial.input({133, 88}).get(),
                    .c = trial.output({133, 88}).get(),
                    .prefer_vendor = prefers_vendor ? 1 : 0});
}

// As the trainer runs a step: once directly, and then recorded and replayed.
void graph(Trial& trial) {
  Routine routine(trial.device);
  const Tensor b = trial.input({72, 88});
  for (int run = 0; run < 3; ++run) {
    const Tensors results = routine.run({trial.input({40, 72})}, 0, [&](const Tensors& inputs) {
      const Tensor c = trial.device.empty({40, 88}, b.dtype());
      trial.device.run(ht_gemm_workspace, ht_gemm,
                       {.a = inputs[0].get(), .b = b.get(), .c = c.get(), .prefer_vendor = 1});
      return Tensors{c};
    });
    trial.device.copy(results[0], trial.output({40, 88}));
  }
}

void elementwise(Trial& trial) {
  ht_stream* stream = trial.device.stream();
  const Shape shape{2, 6, 10, 24};
  const Tensor a = trial.input(shape), b = trial.input(shape), factor = trial.input({2, 1, 1, 1});
  const auto output = [&] { return trial.output(shape); };
  check(ht_fill(1.5F, output().get(), stream));
  check(ht_copy(a.channels_first().get(), trial.output({2, 24, 6, 10}).get(), stream));
  check(ht_add(a.get(), b.get(), output().get(), stream));
  check(ht_mix(factor.get(), a.get(), b.get(), b.get(), output().get(), stream));
  check(ht_clamp(a.get(), -1, 0.5F, output().get(), stream));
  check(ht_silu_forward(a.get(), output().get(), stream));
  check(ht_silu_backward(a.get(), b.get(), output().get(), stream));
  check(ht_upsample2x_forward(a.get(), trial.output({2, 12, 20, 24}).get(), stream));
  check(ht_upsample2x_backward(a.get(), trial.output({2, 3, 5, 24}).get(), stream));
}

void sums(Trial& trial) {
  const Tensor x = trial.input({3, 5, 7, 24});
  trial.device.run(
      ht_channel_sums_workspace, ht_channel_sums,
      {.x = x.get(), .per_sample = trial.output({3, 24}).get(), .total = trial.output({24}).get()});
  const Tensor target = trial.input({3, 840}), losses = trial.output({3}),
               gradient = trial.output({3, 840});
  check(ht_mse_loss(x.reshape({3, -1}).get(), target.get(), losses.get(), gradient.get(),
                    trial.device.stream()));
}

void embeddings(Trial& trial) {
  Device& device = trial.device;
  const Tensor indices = device.upload(std::vector<int64_t>{4, 0, 4});
  const Tensor table = trial.input({5, 24}), dy = trial.input({3, 24});
  check(ht_embedding_forward(table.get(), indices.get(), trial.output({3, 24}).get(),
                             device.stream()));
  check(
      ht_embedding_backward(indices.get(), dy.get(), trial.output({5, 24}).get(), device.stream()));
  check(ht_timestep_embedding(nullptr, device.upload({0.F, 7.F, 999.F}, {3}).get(),
                              trial.output({3, 24}).get(), device.stream()));
}

void random_numbers(Trial& trial) {
  const Tensor sequences = trial.device.upload(std::vector<int64_t>{3, int64_t{1} << 40});
  for (const ht_distribution distribution : {HT_RANDOM_NORMAL, HT_RANDOM_UNIFORM}) {
    const auto desc = sized(ht_random_desc{.distribution = distribution, .seed = 7});
    check(ht_random(&desc, sequences.get(), trial.output({2, 301}).get(), trial.device.stream()));
  }
}

void adamw(Trial& trial) {
  Device& device = trial.device;
  const Shape shape{1001};
  const Tensor gradient = trial.input(shape),
               parameter = trial.compared(trial.input(shape, HT_FLOAT32));
  const Tensor first = trial.compared(device.filled(shape, 0.5F)),
               second = trial.compared(device.filled(shape, 1));
  const Tensor average = trial.compared(trial.input(shape, HT_FLOAT32)), copy = trial.output(shape);
  const ht_adamw_tensors tensors{*parameter.get(), *gradient.get(), *first.get(),
                                 *second.get(),    *average.get(),  *copy.get()};
  const Tensor half = device.scalar(0.5), norm = device.scalar(3),
               step = device.upload(std::vector<int64_t>{50});
  const auto args = sized(ht_adamw_args{.count = 1,
                                        .tensors = &tensors,
                                        .rate = half.get(),
                                        .step = step.get(),
                                        .gradient_norm = norm.get(),
                                        .beta1 = 0.9,
                                        .beta2 = 0.9,
                                        .weight_decay = 0.1,
                                        .max_norm = 2,
                                        .average_decay = half.get()});
  check(ht_adamw_step(&args, device.stream()));
}

}  // namespace

std::vector<Check> all_checks() {
  const auto attends = [](int64_t keys, int64_t dim, Hidden hidden = Hidden::none) {
    return [=](Trial& trial) { attention(trial, keys, dim, hidden); };
  };
  const auto convolves = [](Layer layer) {
    return [=](Trial& trial) { convolution(trial, layer); };
  };
  return {
      {"attention, dim 40", attends(150, 40)},
      {"attention, dim 64", attends(530, 64)},
      {"attention, dim 64, 77 keys", attends(77, 64)},
      {"attention, dim 72, causal", attends(90, 72, Hidden::keys_and_future)},
      {"attention, dim 112, masked", attends(530, 112, Hidden::keys)},
      {"attention, dim 80", attends(150, 80)},
      {"attention, dim 128", attends(530, 128)},
      {"attention, dim 384", attends(70, 384)},
      {"linear attention", linear_attention},
      {"convolution 3x3", convolves({40, 72})},
      {"convolution 3x3, wide", convolves({48, 104})},
      {"convolution 3x3, wide stride 2", convolves({.inputs = 48, .outputs = 48, .stride = 2})},
      {"convolution 3x3, from RGB", convolves({3, 32})},
      {"convolution 3x3, to RGB", convolves({32, 3})},
      {"convolution 3x3, stride 2",
       convolves({.inputs = 32, .outputs = 48, .stride = 2, .groups = 2})},
      {"convolution 1x1", convolves({72, 40, 1})},
      {"convolution, depthwise", convolves({.inputs = 40, .outputs = 40, .groups = 40})},
      {"convolution, depthwise 5x5",
       convolves({.inputs = 40, .outputs = 40, .kernel = 5, .groups = 40})},
      {"convolution after SiLU",
       convolves({.inputs = 40, .outputs = 40, .groups = 40, .activation = HT_ACTIVATION_SILU})},
      {"convolution after upsampling", convolves({.inputs = 8, .outputs = 16, .upsample = 1})},
      {"convolution 3x3x3, causal", causal_convolution},
      {"GroupNorm", group_norm},
      {"LayerNorm with adaLN", [](Trial& trial) { layer_norm(trial, 1280, false); }},
      {"RMSNorm with RoPE", [](Trial& trial) { layer_norm(trial, 128, true); }},
      {"GEGLU and SwiGLU", gated_units},
      {"GEMM", [](Trial& trial) { gemm(trial, false); }},
      {"GEMM, the vendor's if any", [](Trial& trial) { gemm(trial, true); }},
      {"a replayed graph", graph},
      {"elementwise", elementwise},
      {"sums and loss", sums},
      {"embeddings", embeddings},
      {"random numbers", random_numbers},
      {"AdamW", adamw}};
}

}  // namespace train
