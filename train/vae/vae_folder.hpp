// A diffusers VAE folder: its config, and one half's weights.
#pragma once

#include <optional>

#include "train/device/device.hpp"
#include "train/files/safetensors.hpp"

namespace train {

class VaeFolder {
 public:
  // A pipeline's folder stands for the VAE in it.
  explicit VaeFolder(const fs::path& path);

  const ht_vae* get() const { return vae_.get(); }
  const ht_vae_info& info() const { return info_; }

  // Checks the names of both halves.
  void read_weights(bool encodes);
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
};

}  // namespace train
