#include "train/run/painter.hpp"

namespace train {

std::unique_ptr<VaeFolder> read_decoder(const fs::path& folder, const UNetConfig& unet) {
  auto vae = std::make_unique<VaeFolder>(folder / "vae", "the VAE");
  if (vae->info().is_video != 0 || vae->info().latent_channels != unet.channels)
    fail("the VAE in ", folder, " has ", vae->info().latent_channels, " latent channels",
         vae->info().is_video != 0 ? " of video" : "", ", but the model makes ", unet.channels);
  vae->read_weights(false);
  return vae;
}

Painter::Painter(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                 VaeFolder* vae)
    : unet_(unet), parameters_(parameters), schedule_(schedule) {
  if (vae == nullptr) return;
  scaling_factor_ = vae->scaling_factor();
  decoder_.emplace(*vae, parameters.device(), Coder::Options{});
  const Shape shape{1, unet.config().channels, unet.config().height, unet.config().width};
  decoder_->run({shape, std::vector<float>(element_count(shape))});
}

Painter::Result Painter::paint(const SampleRequest& request, Span places, const Pause& pause) {
  Result result{draw_samples(unet_, parameters_, schedule_, request, places, pause)};
  result.pictures = {result.samples.shape, result.samples.values};
  if (!decoder_) return result;
  Device& device = parameters_.device();
  device.trim();
  result.pictures = decode_together(*decoder_, device, std::move(result.pictures), scaling_factor_);
  return result;
}

}  // namespace train
