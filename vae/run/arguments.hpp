// Checks the caller's tensors against a plan.
#pragma once

#include "vae/run/program.hpp"

namespace ht::vae {

Bindings bind_arguments(const Program& program, const ht_vae_args& args, const Stream& stream,
                        bool is_backward);

}  // namespace ht::vae
