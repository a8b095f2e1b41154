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

 private:
  const Program& program_;
  const ht_vae_args& args_;
  const Bindings& bindings_;
  Stream& stream_;
  Council council_;
};

}  // namespace ht::vae
