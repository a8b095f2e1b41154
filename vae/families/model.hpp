// A VAE of any family: its weights' names, the sizes that it takes, and its graph for one of them.
#pragma once

#include "vae/families/family.hpp"

namespace ht::vae {

// One half, at one size.
struct Pass {
  bool encodes;
  int64_t samples;
  Extent input, output, latent;
  std::vector<bool> trained;  // by weight
  bool gives_input_gradient;
  Graph graph;
};

class Model {
 public:
  explicit Model(const ht_vae_config& config);

  const ht_vae_info& info() const { return family_->info; }
  const std::vector<WeightSpec>& weights() const { return weights_.all(); }
  ht_vae_weight_info describe_weight(Weight weight) const;
  Weight find_weight(const std::string& name) const;

  // Refuses a size that the model cannot take exactly.
  Pass pass_for(const ht_vae_plan_desc& desc) const;

  // In PyTorch's order.
  std::vector<int64_t> shape_of(int64_t samples, const Extent& extent) const;
  const char* layout() const { return info().is_video != 0 ? "[N,C,T,H,W]" : "[N,C,H,W]"; }

 private:
  Extent read_input(const ht_tensor* input, bool encodes, DType dtype) const;

  std::unique_ptr<Family> family_;
  WeightList weights_;
};

}  // namespace ht::vae
