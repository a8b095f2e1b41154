// A diffusers VAE folder: its config, and one half's weights.
#pragma once

#include <optional>

#include "train/device/device.hpp"
#include "train/files/safetensors.hpp"

namespace train {

using VaePlan = std::unique_ptr<ht_vae_plan, decltype(&ht_vae_plan_destroy)>;

class VaeFolder {
 public:
  // A pipeline's folder stands for the VAE in it. `role` names the path in errors.
  VaeFolder(const fs::path& path, const char* role);

  const ht_vae* get() const { return vae_.get(); }
  const ht_vae_info& info() const { return info_; }
  // What a diffusion model's latents are multiplied by.
  double scaling_factor() const { return scaling_factor_; }
  void copy_to(const fs::path& folder) const;

  // Checks the names of both halves.
  void read_weights(bool encodes);
  // Of the weights that were read; and of those with the config.
  uint32_t weights_checksum() const { return weights_checksum_.crc32; }
  std::string fingerprint() const;
  // As ht_vae_args takes them. On a GPU they move there, and last as long as `uploaded`.
  std::vector<ht_tensor> weights_on(Device& device, std::vector<Tensor>& uploaded);

 private:
  struct Weight {
    SafetensorsReader::Entry entry;
    std::vector<std::byte> bytes;
  };

  fs::path weights_file() const;

  fs::path folder_;
  std::unique_ptr<ht_vae, decltype(&ht_vae_destroy)> vae_{nullptr, ht_vae_destroy};
  ht_vae_info info_ = sized(ht_vae_info{});
  std::vector<std::optional<Weight>> weights_;
  double scaling_factor_ = 1;
  Checksum config_checksum_, weights_checksum_;
};

}  // namespace train
