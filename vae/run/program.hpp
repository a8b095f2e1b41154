// A plan: one half of a model at one size, with its schedule and the layout of its memory.
#pragma once

#include "vae/schedule/planner.hpp"

namespace ht::vae {

struct Program {
  Program(std::shared_ptr<const Model> of, const ht_vae_plan_desc& desc, const Group* ranks,
          Stream& stream);

  ht_vae_plan_info info() const;
  void require_like_planned(const Stream& stream) const;
  bool gets_results() const { return !wishes.mesh.only_rank_0 || wishes.mesh.rank == 0; }

  // A run's one block holds the sums and the small weights, then scratch memory, then tiles.
  int64_t block_bytes() const;
  void bind_head(std::byte* block, Bindings& bindings) const;
  std::span<std::byte> scratch_in(std::byte* block) const;

  std::shared_ptr<const Model> model;
  Pass pass;
  std::optional<Group> group;  // of two ranks or more
  ht_stream_desc planned_for;
  Preferences tuning;  // of that stream
  std::optional<ht_allocator> callbacks;
  ht_spill spill;
  std::string matter;  // for errors between ranks
  Wishes wishes;
  Schedule schedule;

  Allocator allocator(ht_device device) const {
    return {device, callbacks ? &*callbacks : nullptr};
  }

 private:
  int64_t lay_out_head(std::byte* block, Bindings& bindings) const;
  std::string describe(const ht_vae_plan_desc& desc) const;

  int64_t head_bytes_;
};

}  // namespace ht::vae
