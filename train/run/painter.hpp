// Makes pictures with a model: samples, and decodes them if they are latents.
#pragma once

#include "train/diffusion/sampler.hpp"
#include "train/vae/coder.hpp"

namespace train {

// Reads a VAE's decoder, and checks that it makes pictures of what the UNet makes.
std::unique_ptr<VaeFolder> read_decoder(const fs::path& folder, const UNetConfig& unet);

class Painter {
 public:
  // `vae` is null for a model of pixels. One is tried at once, so that it cannot fail later.
  Painter(const UNet& unet, const Parameters& parameters, const Schedule& schedule, VaeFolder* vae);

  struct Result {
    Samples samples;
    Batch pictures;
  };
  // Collective.
  Result paint(const SampleRequest& request, Span places, const Pause& pause);

 private:
  const UNet& unet_;
  const Parameters& parameters_;
  const Schedule& schedule_;
  double scaling_factor_ = 1;
  std::optional<Coder> decoder_;
};

}  // namespace train
