// Looks for the fastest schedule inside a limit, among meshes, band sizes, chunks of frames,
// recomputing and spilling. Each rank lays out only its own steps, and they decide together.
#pragma once

#include "vae/families/model.hpp"
#include "vae/graph/task.hpp"
#include "vae/schedule/council.hpp"
#include "vae/schedule/placement.hpp"

namespace ht::vae {

struct Schedule {
  Graph graph;
  Tiling tiling;
  int64_t chunk;
  Steps steps;
  Placement placement;
};

// With every default filled in, but those that the planner chooses.
struct Wishes {
  Mesh mesh;
  int64_t memory_bytes, spill_bytes;  // 0 for no spilling
  int64_t fixed_bytes;                // that a run takes besides its tiles and scratch memory
  int64_t band_rows, chunk_frames;
};

Schedule find_schedule(const Pass& pass, const Wishes& wishes, const Bindings& rehearsal,
                       const Stream& stream, const Council& council);

}  // namespace ht::vae
