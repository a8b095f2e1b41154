// A sound call of each entry of vae.h.
#include "tests/abi/trial.hpp"

namespace ht::test {
namespace {

const ht_vae_config kWidths[] = {{.text = "2"}}, kDown[] = {{.text = "DownEncoderBlock2D"}},
                    kUp[] = {{.text = "UpDecoderBlock2D"}};
const ht_vae_config kEntries[] = {{"_class_name", "AutoencoderKL"},
                                  {"block_out_channels", nullptr, kWidths, 1},
                                  {"down_block_types", nullptr, kDown, 1},
                                  {"up_block_types", nullptr, kUp, 1},
                                  {"norm_num_groups", "1"}};
const ht_vae_config kConfig{.items = kEntries, .count = std::size(kEntries)};

ht_vae*& new_vae(Trial& t) {
  ht_vae*& vae = t.owned(ht_vae_destroy);
  check(ht_vae_create(&kConfig, &vae));
  return vae;
}

void create_vae(Trial& t) {
  auto& entries = *t.keep(std::vector(std::begin(kEntries), std::end(kEntries)));
  entries[0] = {t.pointer(entries[0].key), t.pointer(entries[0].text)};
  entries[1].count = t.length(1);
  const ht_vae_config config{.items = t.pointer(entries.data()),
                             .count = t.length(std::size(kEntries))};
  HT_CALL(ht_vae_create, t.pointer(&config), t.pointer(&t.owned(ht_vae_destroy)));
}

void create_plan(Trial& t) {
  const auto any = [&] { return t.number<int64_t>(0, kOptional); };
  const Sizes shape{t.number<int64_t>(1), t.number<int64_t>(4), t.number<int64_t>(2),
                    t.number<int64_t>(2)};
  const ht_tensor input{.rank = t.number(4), .shape = t.pointer(shape.data())};
  const ht_vae_plan_desc desc{.input = t.pointer(&input),
                              .dtype = static_cast<ht_dtype>(t.number(0)),
                              .memory_bytes = any(),
                              .spill = t.number(0),
                              .spill_bytes = any(),
                              .band_rows = any(),
                              .chunk_frames = any(),
                              .group = t.pointer(t.sound_group(), kOptional),
                              .spatial = t.number(0)};
  HT_CALL(ht_vae_plan_create, t.pointer(new_vae(t)), t.sized(desc), t.stream(),
          t.pointer(&t.owned(ht_vae_plan_destroy)));
}

struct Decoder {
  const Sizes latent{1, 4, 2, 2}, picture{1, 3, 2, 2};
  std::vector<ht_tensor> weights;
  ht_vae_plan*& plan;

  explicit Decoder(Trial& t) : plan(t.owned(ht_vae_plan_destroy)) {
    const ht_vae* vae = new_vae(t);
    const ht_vae_plan_desc desc{
        .struct_size = sizeof desc, .input = t.sound(latent), .input_gradient = 1};
    check(ht_vae_plan_create(vae, &desc, t.sound_stream(), &plan));
    ht_vae_weight_info each{.struct_size = sizeof each};
    while (ht_vae_weight_describe(vae, static_cast<int32_t>(weights.size()), &each) == HT_OK)
      weights.push_back(*t.sound(Sizes(each.shape, each.shape + each.rank)));
  }

  // The last is the decoder's.
  const ht_tensor* spoiled_weights(Trial& t) {
    const ht_tensor& last = weights.back();
    weights.back() = *t.tensor(Sizes(last.shape, last.shape + last.rank), HT_FLOAT32, false);
    return t.pointer(weights.data());
  }

  ht_vae_tape*& tape(Trial& t) const {
    const ht_vae_args args{.struct_size = sizeof args,
                           .weights = weights.data(),
                           .x = t.sound(latent),
                           .y = t.sound(picture)};
    ht_vae_tape*& made = t.owned(ht_vae_tape_destroy);
    check(ht_vae_forward(plan, &args, t.sound_stream(), &made));
    return made;
  }
};

}  // namespace

std::vector<Scenario> vae_scenarios() {
  return {
      create_vae,
      create_plan,
      [](Trial& t) { HT_CALL(ht_vae_destroy, std::exchange(new_vae(t), nullptr)); },
      [](Trial& t) { HT_CALL(ht_vae_describe, t.pointer(new_vae(t)), t.sized(ht_vae_info{})); },
      [](Trial& t) {
        HT_CALL(ht_vae_weight_describe, t.pointer(new_vae(t)), t.number(1),
                t.sized(ht_vae_weight_info{}));
      },
      [](Trial& t) {
        HT_CALL(ht_vae_weight_find, t.pointer(new_vae(t)), t.pointer("decoder.conv_in.bias"),
                t.result<int32_t>());
      },
      [](Trial& t) { HT_CALL(ht_vae_plan_destroy, std::exchange(Decoder(t).plan, nullptr)); },
      [](Trial& t) {
        HT_CALL(ht_vae_plan_describe, t.pointer(Decoder(t).plan), t.sized(ht_vae_plan_info{}));
      },
      [](Trial& t) { HT_CALL(ht_vae_tape_destroy, std::exchange(Decoder(t).tape(t), nullptr)); },
      [](Trial& t) {
        Decoder made(t);
        const ht_vae_args args{
            .weights = made.spoiled_weights(t), .x = t.in(made.latent), .y = t.out(made.picture)};
        HT_CALL(ht_vae_forward, t.pointer(made.plan), t.sized(args), t.stream(),
                t.pointer(&t.owned(ht_vae_tape_destroy), kOptional));
      },
      [](Trial& t) {
        Decoder made(t);
        ht_vae_tape* tape = made.tape(t);
        const ht_vae_args args{.weights = made.spoiled_weights(t),
                               .x = t.in(made.latent),
                               .dy = t.in(made.picture),
                               .dx = t.out(made.latent)};
        HT_CALL(ht_vae_backward, t.pointer(made.plan), t.sized(args), t.pointer(tape, kOptional),
                t.stream());
      },
  };
}

}  // namespace ht::test
