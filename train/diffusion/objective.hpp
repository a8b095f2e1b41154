// The denoising loss.
#pragma once

#include "train/data/examples.hpp"
#include "train/device/rounds.hpp"
#include "train/diffusion/schedule.hpp"
#include "train/model/unet.hpp"

namespace train {

// All that differs from one set of examples to the next, pictures first; nothing for an empty set.
Tensors upload_examples(Device& device, const Schedule& schedule, const Examples& examples);

// Examples on the device, with noise added, and what the model should make of them.
class NoisedExamples {
 public:
  // There may be no examples; the inputs are then absent.
  NoisedExamples(Device& device, const Schedule& schedule, const Tensors& uploaded, uint64_t seed);
  NoisedExamples(Device& device, const Schedule& schedule, const Examples& examples)
      : NoisedExamples(device, schedule, upload_examples(device, schedule, examples),
                       examples.seed) {}

  const std::optional<UNetInputs>& inputs() const { return inputs_; }
  const Tensor& noise() const { return noise_; }

  // Writes each example's mean squared error, and returns the gradient of their sum, times
  // `scale` if that is given.
  Tensor score(const Tensor& prediction, const Tensor& losses, const Tensor& scale = {}) const;

 private:
  Device& device_;
  std::optional<UNetInputs> inputs_;
  Tensor noise_, target_;
};

// In fp64 and in order, so the same on any number of ranks.
double mean_loss(std::span<const float> losses);

// Collective.
double held_out_loss(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const HeldOutExamples& held_out, int64_t microbatch, const Pause& pause);

}  // namespace train
