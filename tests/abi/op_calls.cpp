// A sound call of each kernel, on one rank and over a group, and of a sequence of them.
#include "tests/abi/trial.hpp"

namespace ht::test {
namespace {

constexpr Verdict kAny = kOptional;

const ht_attention_desc* attention_desc(Trial& t) {
  return t.sized(
      ht_attention_desc{
          .scale = t.real(1), .causal = 1, .causal_offset = t.number<int64_t>(0, kAny)},
      kOptional);
}

const ht_attention_forward_args* attention_forward(Trial& t) {
  const Sizes x{1, 2, 4, 3};
  return t.sized(ht_attention_forward_args{0, attention_desc(t), t.in(x), t.in(x), t.in(x),
                                           t.in({4, 4}, kOptional), t.out(x),
                                           t.out({1, 2, 4}, kOptional)});
}

const ht_attention_backward_args* attention_backward(Trial& t) {
  const Sizes x{1, 2, 4, 3};
  return t.sized(ht_attention_backward_args{0, attention_desc(t), t.in(x), t.in(x), t.in(x),
                                            t.in({4, 4}, kOptional), t.in(x), t.in({1, 2, 4}),
                                            t.in(x), t.out(x), t.out(x), t.out(x)});
}

ht_conv2d_desc conv_desc(Trial& t) {
  return {.stride_h = t.number(1),
          .stride_w = t.number(1),
          .pad_top = t.number(1),
          .pad_bottom = t.number(1),
          .pad_left = t.number(1),
          .pad_right = t.number(1),
          .groups = t.number(1),
          .algorithm = t.number(0),
          .whole_height = t.number<int64_t>(0, kAny),
          .x_first_row = t.number<int64_t>(0, kAny),
          .y_first_row = t.number<int64_t>(0, kAny),
          .upsample = t.number(0, kAny),
          .input_activation = t.number(0)};
}

const ht_conv2d_forward_args* conv_forward(Trial& t) {
  const Sizes x{2, 4, 5, 3};
  return t.sized(ht_conv2d_forward_args{0, t.sized(conv_desc(t), kOptional), t.in(x),
                                        t.in({3, 3, 3, 3}), t.in({3}, kOptional),
                                        t.in({2, 3}, kOptional), t.in(x, kOptional), t.out(x)});
}

const ht_conv2d_backward_args* conv_backward(Trial& t) {
  const Sizes x{2, 4, 5, 3}, w{3, 3, 3, 3};
  return t.sized(ht_conv2d_backward_args{
      0, t.sized(conv_desc(t), kOptional), t.in(x), t.in(w), t.in(x), t.in(x, kOptional),
      t.out(x, kOptional), t.out(w, kOptional), t.out({3}, kOptional), t.out({2, 3}, kOptional)});
}

const ht_conv2d_desc* band(Trial& t) {
  return t.sized(ht_conv2d_desc{.stride_h = t.number(1, kAny),
                                .pad_top = t.number(1, kAny),
                                .whole_height = t.number<int64_t>(9, kAny),
                                .y_first_row = t.number<int64_t>(1)});
}

const ht_conv3d_desc* conv3d_desc(Trial& t) {
  return t.sized(
      ht_conv3d_desc{0, t.number(1), t.number(1), t.number(0), t.sized(conv_desc(t), kOptional)},
      kOptional);
}

const ht_group_norm_desc* norm_desc(Trial& t) {
  return t.sized(
      ht_group_norm_desc{0, t.number(2), t.real(1), t.number<int32_t>(HT_ACTIVATION_SILU)});
}

const ht_group_norm_forward_args* norm_forward(Trial& t, bool has_stats = false) {
  const Sizes x{1, 4, 3, 4}, stats{1, 2, 2};
  return t.sized(ht_group_norm_forward_args{0, norm_desc(t), t.in(x), t.in({4}, kOptional),
                                            t.in({4}, kOptional), t.out(x),
                                            has_stats ? t.in(stats) : t.out(stats, kOptional)});
}

const ht_group_norm_backward_args* norm_backward(Trial& t) {
  const Sizes x{1, 4, 3, 4}, c{4};
  return t.sized(ht_group_norm_backward_args{
      0, norm_desc(t), t.in(x), t.in(c, kOptional), t.in(c, kOptional), t.in({1, 2, 2}), t.in(x),
      t.in(x, kOptional), t.out(x, kOptional), t.out(c, kOptional), t.out(c, kOptional), nullptr,
      nullptr, t.number<int64_t>(0, kAny)});
}

const ht_layer_norm_desc* layer_norm_desc(Trial& t) {
  return t.sized(ht_layer_norm_desc{0, t.number(0, kAny), t.real(1)}, kOptional);
}

const ht_halo_args* halo(Trial& t, bool is_forward) {
  const Sizes part{2, 4}, padded{2, 7};
  ht_halo_args args{0, t.number(1), t.number<int64_t>(1), t.number<int64_t>(2), 1};
  (is_forward ? args.part : args.padded) = t.in(is_forward ? part : padded);
  (is_forward ? args.padded : args.part) = t.out(is_forward ? padded : part);
  return t.sized(args);
}

// The one rank's part of an image or a sequence.
const int64_t* counts(Trial& t) { return t.pointer(t.keep(t.number<int64_t>(4))); }

void sequence(Trial& t) {
  auto& addresses = *t.keep(std::vector<void*>(3));
  const auto indexed = [&](uintptr_t index) {
    ht_tensor* tensor = t.tensor({2, 2}, HT_FLOAT32, index == 2);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a sequence's tensors hold indices
    addresses[index] = std::exchange(tensor->data, reinterpret_cast<void*>(index));
    return tensor;
  };
  const ht_gemm_args gemm{.a = indexed(0), .b = indexed(1), .c = indexed(2)};
  const ht_step* step = t.keep(ht_step{t.pointer("gemm"), t.sized(gemm)});
  const ht_sequence* steps = t.sized(ht_sequence{0, t.length(1), t.pointer(step), t.length(3)});
  t.op("ht_sequence", ht_sequence_workspace, ht_sequence_run, steps, t.pointer(addresses.data()));
}

void adamw(Trial& t) {
  const auto flat = [&](bool is_output) { return *t.tensor({4}, HT_FLOAT32, is_output); };
  const ht_adamw_tensors* tensors = t.keep(
      ht_adamw_tensors{flat(true), flat(false), flat(true), flat(true), flat(true), flat(true)});
  const ht_tensor* step = t.integers({1}, 1);
  HT_CALL(ht_adamw_step,
          t.sized(ht_adamw_args{0, t.length(1), t.pointer(tensors), t.in({1}), step,
                                t.in({1}, kOptional), t.in({1}), t.real(0.9F), t.real(0.9F),
                                t.real(1), t.real(0), t.real(1), t.in({1})}),
          t.stream());
}

}  // namespace

std::vector<Scenario> op_scenarios() {
  static const Sizes x{2, 3}, image{1, 2, 3, 4}, twice{1, 4, 6, 4};
  return {
      [](Trial& t) { HT_OP(ht_attention_forward, attention_forward(t)); },
      [](Trial& t) { HT_OP(ht_attention_backward, attention_backward(t)); },
      [](Trial& t) { HT_OP(ht_conv2d_forward, conv_forward(t)); },
      [](Trial& t) { HT_OP(ht_conv2d_backward, conv_backward(t)); },
      [](Trial& t) { HT_OP(ht_group_norm_forward, norm_forward(t)); },
      [](Trial& t) { HT_OP(ht_group_norm_apply, norm_forward(t, true)); },
      [](Trial& t) { HT_OP(ht_group_norm_backward, norm_backward(t)); },
      [](Trial& t) {
        HT_OP(ht_sharded_attention_forward, attention_forward(t), t.group(), counts(t));
      },
      [](Trial& t) {
        HT_OP(ht_sharded_attention_backward, attention_backward(t), t.group(), counts(t));
      },
      [](Trial& t) { HT_OP(ht_sharded_conv2d_forward, conv_forward(t), t.group(), counts(t)); },
      [](Trial& t) { HT_OP(ht_sharded_conv2d_backward, conv_backward(t), t.group(), counts(t)); },
      [](Trial& t) { HT_OP(ht_sharded_group_norm_forward, norm_forward(t), t.group(), counts(t)); },
      [](Trial& t) {
        HT_OP(ht_sharded_group_norm_backward, norm_backward(t), t.group(), counts(t));
      },
      [](Trial& t) { HT_OP(ht_halo_forward, halo(t, true), t.group(), counts(t)); },
      [](Trial& t) { HT_OP(ht_halo_backward, halo(t, false), t.group(), counts(t)); },
      [](Trial& t) {
        const ht_conv2d_desc desc{.stride_h = t.number(2, kAny), .pad_top = t.number(1, kAny)};
        HT_CALL(ht_sharded_conv2d_rows, t.sized(desc, kOptional), t.number<int64_t>(3), t.group(),
                counts(t), t.result<int64_t>());
      },
      [](Trial& t) {
        HT_CALL(ht_conv2d_input_rows, band(t), t.pointer(t.sound({3, 3, 3, 3})),
                t.number<int64_t>(2), t.stream(), t.result<int64_t>(), t.result<int64_t>());
      },
      [](Trial& t) {
        const Sizes video{1, 2, 3, 3, 2};
        HT_OP(ht_conv3d_forward, t.sized(ht_conv3d_forward_args{
                                     0, conv3d_desc(t), t.in(video), t.in({2, 2, 3, 3, 2}),
                                     t.in({2}, kOptional), t.in(video, kOptional), t.out(video)}));
      },
      [](Trial& t) {
        const Sizes video{1, 2, 3, 3, 2}, w{2, 2, 3, 3, 2};
        HT_OP(ht_conv3d_backward,
              t.sized(ht_conv3d_backward_args{0, conv3d_desc(t), t.in(video), t.in(w), t.in(video),
                                              t.out(video, kOptional), t.out(w, kOptional),
                                              t.out({2}, kOptional)}));
      },
      [](Trial& t) {
        HT_OP(ht_glu_forward,
              t.sized(ht_glu_forward_args{0, t.number(1), t.in(x), t.in(x), t.out(x)}));
      },
      [](Trial& t) {
        HT_OP(ht_glu_backward, t.sized(ht_glu_backward_args{0, t.number(2), t.in(x), t.in(x),
                                                            t.in(x), t.out(x), t.out(x)}));
      },
      [](Trial& t) {
        HT_OP(ht_gemm, t.sized(ht_gemm_args{0, t.in({2, 4}), t.in({4, 3}), t.in({3}, kOptional),
                                            t.in(x, kOptional), t.out(x), t.number(0, kAny)}));
      },
      [](Trial& t) {
        HT_OP(ht_channel_sums,
              t.sized(ht_channel_sums_args{0, t.in(image), t.out({1, 4}, kOptional),
                                           t.out({4}, kOptional)}));
      },
      [](Trial& t) {
        const Sizes rows{2, 3, 4}, each{2, 4}, c{4}, angles{3, 2};
        HT_OP(ht_layer_norm_forward,
              t.sized(ht_layer_norm_forward_args{
                  0, layer_norm_desc(t), t.in(rows), t.in(rows), t.in(each, kOptional),
                  t.in(c, kOptional), t.in(c, kOptional), t.in(each, kOptional),
                  t.in(each, kOptional), t.in(angles), t.in(angles), t.out(rows), t.out(rows),
                  t.out({2, 3, 2}, kOptional)}));
      },
      [](Trial& t) {
        const Sizes rows{2, 3, 4}, each{2, 4}, c{4}, angles{3, 2};
        HT_OP(ht_layer_norm_backward, t.sized(ht_layer_norm_backward_args{0,
                                                                          layer_norm_desc(t),
                                                                          t.in(rows),
                                                                          t.in(rows),
                                                                          t.in(each, kOptional),
                                                                          t.in(c, kOptional),
                                                                          t.in(c, kOptional),
                                                                          t.in(each, kOptional),
                                                                          t.in(angles),
                                                                          t.in(angles),
                                                                          t.in({2, 3, 2}),
                                                                          t.in(rows),
                                                                          t.in(rows, kOptional),
                                                                          t.out(rows, kOptional),
                                                                          t.out(rows, kOptional),
                                                                          t.out(each, kOptional),
                                                                          t.out(c, kOptional),
                                                                          t.out(c, kOptional),
                                                                          t.out(each, kOptional),
                                                                          t.out(each, kOptional)}));
      },
      [](Trial& t) {
        HT_OP(ht_linear_attention_forward, t.sized(ht_linear_attention_forward_args{
                                               0, t.real(1), t.in(image), t.in(image), t.in(image),
                                               t.out(image), t.out({1, 2, 4, 5})}));
      },
      [](Trial& t) {
        HT_OP(ht_linear_attention_backward,
              t.sized(ht_linear_attention_backward_args{
                  0, t.real(1), t.in(image), t.in(image), t.in(image), t.in({1, 2, 4, 5}),
                  t.in(image), t.out(image), t.out(image), t.out(image)}));
      },
      [](Trial& t) {
        HT_CALL(ht_group_norm_row_stats, norm_desc(t), t.in(image), t.out({1, 2, 2, 2}),
                t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_group_norm_merge_stats, norm_desc(t), t.in({1, 2, 2, 2}), t.number<int64_t>(6),
                t.out({1, 2, 2}), t.stream());
      },
      [](Trial& t) { HT_CALL(ht_copy, t.in(x), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_fill, t.real(1), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_add, t.in(x), t.in(x), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_mix, t.in(x), t.in(x), t.in(x), t.in(x), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_clamp, t.in(x), t.real(0), t.real(1), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_silu_forward, t.in(x), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_silu_backward, t.in(x), t.in(x), t.out(x), t.stream()); },
      [](Trial& t) { HT_CALL(ht_upsample2x_forward, t.in(image), t.out(twice), t.stream()); },
      [](Trial& t) { HT_CALL(ht_upsample2x_backward, t.in(twice), t.out(image), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_embedding_forward, t.in(x), t.integers({2}), t.out(x), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_embedding_backward, t.integers({2}), t.in(x), t.out(x), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_mse_loss, t.in(x), t.in(x), t.out({2}), t.out(x, kOptional), t.stream());
      },
      [](Trial& t) {
        const ht_timestep_embedding_desc desc{0, 1, t.real(0), t.real(10)};
        HT_CALL(ht_timestep_embedding, t.sized(desc, kOptional), t.in({2}), t.out({2, 4}),
                t.stream());
      },
      [](Trial& t) {
        const ht_random_desc desc{
            .distribution = t.number(0), .scale = t.real(1), .offset = t.real(0)};
        HT_CALL(ht_random, t.sized(desc), t.integers({2}), t.out(x), t.stream());
      },
      adamw,
      sequence,
  };
}

}  // namespace ht::test
