// Picks the kernel for each pass of a convolution: by the layer and the width, which all bands and
// batches share.
#include "kernels/conv/conv_sm90.hpp"
#include "kernels/conv/cudnn_cuda.hpp"
#include "kernels/cuda/choice.hpp"
#include "kernels/sm90/tensor_map.hpp"

namespace ht::cuda {
namespace {

Problem describe(const char* pass, const Correlation& op, const std::string& groups_or_depth) {
  return {concat(pass, " ", name_of(op.x.dtype), " channels=", op.x.shape[3],
                 " filters=", op.y.shape[3], " taps_h=", op.taps_h(), " taps_w=", op.taps_w(),
                 " stride_h=", op.stride_h, " stride_w=", op.stride_w, groups_or_depth,
                 " width=", op.y.shape[2]),
          concat("batch=", op.y.shape[0], " rows=", op.y.shape[1], " biased=",
                 op.bias || op.sample_bias, " residual=", static_cast<bool>(op.residual),
                 " fp32_weights=", op.w.dtype != op.x.dtype, " vendor=", op.allows_vendor)};
}

const char* hopper_objection(const Gpu& gpu, const Correlation& op) {
  if (const char* objection = sm90::objection_to(gpu, op.x.dtype)) return objection;
  if (op.groups() != 1) return "it takes only one group";
  if (!sm90::takes(op))
    return "it takes 3x3 or at most 2x2 taps, and at a stride of 2 from 2x2 to 4x4";
  return op.x.elements() == 0 || op.y.elements() == 0 ? "the call is empty" : nullptr;
}

const char* hopper_drawback(const Correlation& op) {
  if (op.taps_h() * op.taps_w() == op.stride_h * op.stride_w)
    return "no patch would serve two taps";
  return std::min(op.inputs(), op.outputs()) < kFewestHopperChannels
             ? "the channels fill too little of a tile"
             : nullptr;
}

constexpr const char* kOnlyIfTuned = "it is not the default";

Kernel choose_for(Launcher& on, const Correlation& op, Pass pass) {
  constexpr const char* kNames[] = {"conv_forward", "conv_input_gradient", "conv_weight_gradient"};
  const char* hopper = hopper_objection(on.gpu(), op);
  const char* tiled = pass == Pass::weight_gradient ? "the weight gradient has one tile" : hopper;
  const auto vendor = [&](Kernel kernel) {
    return Candidate{kernel, cudnn_objection(on.gpu(), op), kOnlyIfTuned, [&, kernel] {
                       return has_cudnn_plan(on.gpu(), op, pass, kernel)
                                  ? nullptr
                                  : "cuDNN has no such repeatable plan for these sizes";
                     }};
  };
  return choose(on,
                {{Kernel::sm90, hopper, hopper_drawback(op)},
                 {Kernel::sm80},
                 {Kernel::sm90_1x8x32, tiled, kOnlyIfTuned},
                 {Kernel::sm90_2x8x16, tiled, kOnlyIfTuned},
                 {Kernel::sm90_3x8x8,
                  sm90::has_nine_taps(op) ? tiled : "it takes only 3x3 of stride 1", kOnlyIfTuned},
                 vendor(Kernel::cudnn),
                 vendor(Kernel::cudnn_2),
                 vendor(Kernel::cudnn_3)},
                [&] {
                  return describe(kNames[static_cast<int>(pass)], op,
                                  concat(" groups=", op.groups()));
                });
}

void correlate_with(Launcher& on, Kernel kernel, const Correlation& op) {
  kernel == Kernel::sm80 ? correlate(on, op) : sm90::correlate(on, op, kernel);
}

void run(Launcher& on, const Correlation& op) {
  const Kernel kernel = choose_for(on, op, Pass::forward);
  is_cudnn(kernel) ? run_with_cudnn(on, op, Pass::forward, kernel) : correlate_with(on, kernel, op);
}

void run(Launcher& on, const InputGradient& op) {
  const Kernel kernel = choose_for(on, op, Pass::input_gradient);
  if (is_cudnn(kernel)) return run_with_cudnn(on, op, Pass::input_gradient, kernel);
  for (const Correlation& phase : op.phases())
    on.in_scope([&] { correlate_with(on, kernel, phase); });
}

void run(Launcher& on, const WeightGradient& op) {
  const Kernel kernel = choose_for(on, op, Pass::weight_gradient);
  if (is_cudnn(kernel)) return run_with_cudnn(on, op, Pass::weight_gradient, kernel);
  kernel == Kernel::sm80 ? sum_weight_gradient(on, op) : sm90::sum_weight_gradient(on, op);
}

void run(Launcher& on, const FrameCorrelation& op) {
  const Kernel kernel =
      choose(on,
             {{Kernel::sm90},
              {Kernel::sm90_1x8x32, nullptr, kOnlyIfTuned},
              {Kernel::sm90_2x8x16, nullptr, kOnlyIfTuned},
              {Kernel::sm90_3x8x8, nullptr, kOnlyIfTuned}},
             [&] { return describe("conv_frames", op, concat(" depth=", op.w.shape[0])); });
  sm90::correlate(on, op, kernel, op.pad_front);
}

HT_RUN_ON_GPU(Correlation);
HT_RUN_ON_GPU(InputGradient);
HT_RUN_ON_GPU(WeightGradient);
HT_RUN_ON_GPU(FrameCorrelation);

}  // namespace
}  // namespace ht::cuda
