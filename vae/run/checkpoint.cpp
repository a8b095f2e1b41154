#include "vae/run/checkpoint.hpp"

#include <bit>
#include <cmath>

#include "vae/run/sketch.hpp"

namespace ht::vae {
namespace {

enum Entry { kCancels, kBadInput, kBadOutput, kInputDigest };

constexpr const char* kShareAnInput = "gather them first, or give each rank a VAE without a group";

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

template <class... Parts>
[[noreturn]] void stop(ht_status status, const Parts&... parts) {
  throw AgreedError(status, concat(parts...));
}

}  // namespace

Checkpoints::Checkpoints(const Program& program, const ht_vae_args& args, const Bindings& bindings,
                         Stream& stream)
    : program_(program),
      args_(args),
      bindings_(bindings),
      stream_(stream),
      council_(program.group, stream, program.allocator(stream.device()), program.matter) {}

std::string Checkpoints::name_of_rank(int64_t rank) const {
  return concat("rank ", program_.group->job_rank(static_cast<int>(rank)));
}

void Checkpoints::require_same(const char* what, std::span<const View> tensors, bool are_on_host,
                               double tolerance, const char* advice) const {
  if (!program_.group) return;
  using Bits = std::array<int64_t, 3>;
  const auto own = std::bit_cast<Bits>(sketch_of(tensors, are_on_host, bindings_.samples, stream_));
  const std::vector<Council::Numbers> all = council_.gather({own[0], own[1], own[2]});
  const auto of = [&](size_t rank) {
    return std::bit_cast<Sketch>(Bits{all[rank][0], all[rank][1], all[rank][2]});
  };
  for (size_t rank = 1; rank < all.size(); ++rank)
    if (of(rank).differs_from(of(0), tolerance))
      stop(HT_RANK_MISMATCH, name_of_rank(0), " and ", name_of_rank(static_cast<int64_t>(rank)),
           " have different ", what, ", but ranks that share a VAE need the same; ", advice);
}

void Checkpoints::require_same_inputs() const {
  require_same(program_.pass.encodes ? "pixels" : "latents", {&bindings_.x.view, 1},
               bindings_.x.is_on_host, 0, kShareAnInput);
  require_same("weights", bindings_.weights, false, 0, "load one file on all, or seed them alike");
}

void Checkpoints::require_same_output_gradient() const {
  constexpr double kTolerance = 0.02;  // a loss's own kernels need not be repeatable
  require_same("gradients of the result", {&bindings_.dy.view, 1}, bindings_.dy.is_on_host,
               kTolerance, "compute the same loss on all");
}

void Checkpoints::pass(double done, bool checks_values) const {
  const Pass& pass = program_.pass;
  std::vector<float> sums(pass.input.channels + pass.output.channels);
  copy_now(stream_, sums.data(), bindings_.input_sums.data, sums.size() * sizeof(float));
  const auto of_input = std::span(sums).first(pass.input.channels);

  Council::Numbers own{args_.progress != nullptr && args_.progress(done, args_.progress_data) != 0};
  if (checks_values) {
    own[kBadInput] = !all_finite(of_input);
    own[kBadOutput] = !all_finite(sums);
    for (const float sum : of_input)
      own[kInputDigest] =
          static_cast<int64_t>(add_to_digest(own[kInputDigest], std::bit_cast<uint32_t>(sum)));
  }
  const std::vector<Council::Numbers> all = council_.gather(own);
  const auto first_with = [&](Entry entry, int64_t usual = 0) {
    const auto found =
        std::ranges::find_if(all, [&](const auto& each) { return each[entry] != usual; });
    return found == all.end() ? -1 : found - all.begin();
  };
  const auto on = [&](int64_t rank) { return program_.group ? " on " + name_of_rank(rank) : ""; };

  const char* input = pass.encodes ? "pixels" : "latents";
  if (const int64_t rank = first_with(kBadInput); rank >= 0)
    stop(HT_NOT_FINITE, "the ", input, " hold NaN or infinity", on(rank),
         "; look at what made them, which may have overflowed in fp16");
  if (const int64_t rank = first_with(kInputDigest, all.front()[kInputDigest]); rank >= 0)
    stop(HT_RANK_MISMATCH, name_of_rank(0), " and ", name_of_rank(rank), " have different ", input,
         ", but ranks that share a VAE need the same; ", kShareAnInput);
  if (first_with(kBadOutput) >= 0)
    stop(HT_NOT_FINITE,
         pass.input.dtype == DType::f16
             ? "the VAE overflowed fp16, whose largest value is 65504; set dtype to bf16 or fp32"
             : "the VAE's result holds NaN or infinity, though its input does not; check the "
               "weights");
  if (const int64_t rank = first_with(kCancels); rank >= 0)
    stop(HT_CANCELLED, "the pass was cancelled", on(rank));
}

}  // namespace ht::vae
