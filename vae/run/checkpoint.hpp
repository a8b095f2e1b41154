// Where the ranks report progress, look for values that are not finite, and stop together.
#pragma once

#include "vae/run/program.hpp"

namespace ht::vae {

// All ranks throw this at the same point, so their group stays usable.
struct AgreedError : Error {
  using Error::Error;
};

class Checkpoints {
 public:
  Checkpoints(const Program& program, const ht_vae_args& args, const Bindings& bindings,
              Stream& stream);

  void pass(double done, bool checks_values) const;
  void require_same_inputs() const;
  void require_same_output_gradient() const;

 private:
  void require_same(const char* what, std::span<const View> tensors, bool are_on_host,
                    double tolerance, const char* advice) const;
  std::string name_of_rank(int64_t rank) const;

  const Program& program_;
  const ht_vae_args& args_;
  const Bindings& bindings_;
  Stream& stream_;
  Council council_;
};

}  // namespace ht::vae
