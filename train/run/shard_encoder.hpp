// Turns pictures into a shard of latents, decoding each batch while the one before is encoded.
#pragma once

#include "train/data/dataset.hpp"
#include "train/data/workers.hpp"
#include "train/vae/coder.hpp"

namespace train {

class ShardEncoder {
 public:
  struct Entry {
    const Dataset* dataset;
    int64_t picture;
    Size size;
    bool is_flipped;
    std::string name;
  };
  using Entries = std::span<const Entry>;

  ShardEncoder(VaeFolder& vae, Device& device, Coder::Options options)
      : vae_(vae.info()),
        encoder_(vae, device, options),
        workers_(workers_for(device.ranks_on_this_host())) {}

  // Tells `goes_on` of each batch's size. If that says no, it leaves no file, and says so too.
  bool write(const fs::path& folder, const std::string& maker, Entries shard,
             const std::function<bool(int64_t)>& goes_on);

 private:
  using Loading = std::vector<std::future<std::vector<float>>>;

  SafetensorsWriter::Contents contents_of(Entries shard);
  Shape shape_of(Entries batch) const;
  Loading start_loading(Entries batch);
  Batch encode(Entries batch, Loading& loading);

  const ht_vae_info& vae_;
  Coder encoder_;
  Workers workers_;
};

}  // namespace train
