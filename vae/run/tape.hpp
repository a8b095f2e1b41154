// A run's memory, and how far its steps have come. It outlives forward if backward is to follow.
#pragma once

#include "vae/run/spill.hpp"

namespace ht::vae {

struct Tape {
  std::shared_ptr<const Program> program;
  Allocator::Buffer block;
  std::optional<Spill> spill;
  std::vector<const Stay*> places;  // by tile: its latest
  size_t next_step = 0, next_stay = 0;
  bool is_spent = false;
};

// Each returns when its work is done, and has nothing left running if it throws.
std::unique_ptr<Tape> run_forward(const std::shared_ptr<const Program>& program,
                                  const ht_vae_args& args, Stream& stream);
void run_backward(const std::shared_ptr<const Program>& program, const ht_vae_args& args,
                  Tape* tape, Stream& stream);

}  // namespace ht::vae
