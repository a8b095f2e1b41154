// A kind of VAE, with its config read.
#pragma once

#include "vae/families/config.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {

class Family {
 public:
  virtual ~Family() = default;
  virtual Value encode(Builder& b, Value pixels) const = 0;
  virtual Value decode(Builder& b, Value latents) const = 0;

  ht_vae_info info{.time_scale = 1};
  bool clamps_pixels = false;  // to -1..1
};

std::unique_ptr<Family> read_kl(Config& config);
std::unique_ptr<Family> read_dc(Config& config);
std::unique_ptr<Family> read_wan(Config& config);

}  // namespace ht::vae
