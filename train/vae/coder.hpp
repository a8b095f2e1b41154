// One half of a picture VAE on one rank, for batches that fit in the host's memory.
#pragma once

#include "train/vae/vae_folder.hpp"

namespace train {

// [N,C,H,W], on the host.
struct Batch {
  Shape shape;
  std::vector<float> values;

  std::span<const float> sample(int64_t index) const {
    const size_t each = values.size() / shape[0];
    return std::span(values).subspan(index * each, each);
  }
};

class Coder {
 public:
  struct Options {
    bool encodes = false;
    ht_dtype dtype = HT_FLOAT32;
    int64_t memory = 0;  // 0 is no limit
  };
  // The folder must have read that half's weights.
  Coder(VaeFolder& vae, Device& device, Options options);

  Shape output_shape(const Shape& input);
  // Throws the library's reason, such as an overflow.
  Batch run(const Batch& input);

 private:
  const ht_vae_plan& plan_for(const Shape& input);

  const VaeFolder& vae_;
  Device& device_;
  Options options_;
  Tensors uploaded_;
  std::vector<ht_tensor> weights_;
  Shape planned_;
  VaePlan plan_{nullptr, ht_vae_plan_destroy};
};

// Collective: the ranks share out scaled latents, and each gets all the pictures.
Batch decode_together(Coder& decoder, Device& device, Batch latents, double scaling_factor);

}  // namespace train
