#include "train/run/model_fit.hpp"

#include <algorithm>

#include "train/base/console.hpp"
#include "train/files/png.hpp"
#include "train/vae/vae_folder.hpp"

namespace train {
namespace {

bool halves_evenly(const UNetConfig& unet, Size size) {
  return size.height % unet.size_multiple() == 0 && size.width % unet.size_multiple() == 0;
}

void fit_pictures(UNetConfig& unet, const Dataset& data) {
  const std::optional<Shape> fixed = data.fixed_shape();
  if (!fixed && unet.height == 0)
    fail("the model has no sample_size, but the pictures in ", data.source(),
         " need one to be scaled to; add it");
  if (!fixed && !fits_png(unet.channels))
    fail("the model's in_channels is ", unet.channels,
         ", but pictures have 3, or 1 as grey; for latents, run halotile precompute");
  if (!fixed) return;
  if (unet.height == 0) {
    unet.height = (*fixed)[0];
    unet.width = (*fixed)[1];
  }
  if (const Shape taken{unet.height, unet.width, unet.channels}; *fixed != taken)
    fail(data.source(), " has pictures of ", shape_text(*fixed), " ([H,W,C]), but the model takes ",
         shape_text(taken), "; change its sample_size, or its in_channels and out_channels");
  if (!halves_evenly(unet, {unet.width, unet.height}))
    fail(data.source(), " has pictures of ", unet.height, "x", unet.width, ", but a model of ",
         unet.levels.size(), " blocks needs multiples of ", unet.size_multiple(),
         "; use fewer blocks");
}

void fit_latents(TrainConfig& config, const Dataset& data) {
  UNetConfig& unet = config.model.unet;
  const LatentCache::Notes& notes = data.latents()->notes();
  if (unet.channels != notes.channels)
    fail(data.source(), " has latents of ", notes.channels, " channels, but the model takes ",
         unet.channels,
         "; change its in_channels and out_channels, or precompute with its own VAE");
  for (int64_t index = -1; index < data.size(); ++index)
    if (const Size size = index < 0 ? notes.size : data.size_of(index); !halves_evenly(unet, size))
      fail(data.source(), " has latents of ", size.width, "x", size.height, ", but a model of ",
           unet.levels.size(), " blocks needs multiples of ", unet.size_multiple(),
           "; precompute with a ", index < 0 ? "--size" : "--step", " that is a multiple of ",
           unet.size_multiple() * notes.scale);
  if (config.crop != "center")
    fail("crop is ", config.crop,
         ", but latents were cropped when they were made; set crop=center");
  if (config.flip && !notes.has_flips)
    fail("flip is true, but ", data.source(), " has no flipped latents; precompute with --flip");
  if (unet.height != 0 && Size{unet.width, unet.height} != notes.size)
    say("the model's sample_size becomes ", notes.size.height, ", which its latents have");
  unet.height = notes.size.height, unet.width = notes.size.width;
  if (data.texts() != nullptr) unet.text_length = data.texts()->length();
  config.model.cache = fs::absolute(data.source()).lexically_normal();
}

VaeFolder encoder_in(const fs::path& folder) {
  VaeFolder vae(folder / "vae", "the VAE");
  vae.read_weights(true);
  return vae;
}

}  // namespace

const UNetConfig& fit_model(TrainConfig& config, const Dataset& data) {
  ModelFolder& model = config.model;
  model.cache.clear();
  if (data.latents() != nullptr)
    fit_latents(config, data);
  else
    fit_pictures(model.unet, data);
  if (!data.labels().empty()) {
    const int64_t highest = std::ranges::max(data.labels());
    const int64_t needed = highest + (model.no_class_label ? 2 : 1);
    if (model.unet.class_count < needed)
      fail("the labels of ", data.source(), " go up to ", highest,
           ", so num_class_embeds must be at least ", needed,
           model.no_class_label ? " (the last one means 'no class')" : "", ", but it is ",
           model.unet.class_count);
  }
  return model.unet;
}

void check_text_encoder(ModelFolder& model, const fs::path& cache, const TextCache& texts) {
  const auto kind_of = [](const fs::path& pipeline) -> std::optional<std::string> {
    const fs::path path = pipeline / "text_encoder" / "config.json";
    if (!fs::exists(path)) return std::nullopt;
    Settings config = Settings::from_json_file(path);
    return concat(config.text("model_type", ""), " ", config.text("num_hidden_layers", ""), " ",
                  config.text("vocab_size", ""));
  };
  const auto own =
      model.weights.empty() ? std::nullopt : kind_of(model.weights.parent_path().parent_path());
  const bool differs = model.text_encoder.empty() ? own && kind_of(cache).value_or(*own) != *own
                                                  : model.text_encoder != texts.maker();
  if (differs)
    say("warning: the texts in ", cache,
        " were not embedded as the model's were; to do so, give the model's folder to python -m "
        "halotile.embed");
  model.text_encoder = texts.maker();
}

void check_encoder(const TrainConfig& config, const LatentCache& latents) {
  const VaeFolder vae = encoder_in(config.data);
  if (vae.fingerprint() != latents.notes().encoder ||
      vae.scaling_factor() != latents.notes().scaling_factor)
    fail("the VAE in ", config.data,
         " is not the one that made its latents; run halotile precompute again");
  if (config.model.weights.empty()) return;
  const fs::path pipeline = config.model.weights.parent_path().parent_path();
  try {
    if (encoder_in(pipeline).weights_checksum() != vae.weights_checksum())
      say("warning: the encoder in ", pipeline / "vae",
          " is not the one that made the latents; the result takes the cache's VAE");
  } catch (const Error&) {  // it has none that we can read, and none is needed
  }
}

}  // namespace train
