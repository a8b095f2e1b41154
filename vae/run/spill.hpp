// Holds tiles outside the limit. One side stream does all copies in order, beside the computation.
#pragma once

#include "comm/control/file_descriptor.hpp"
#include "vae/run/program.hpp"

namespace ht::vae {

class Spill {
 public:
  Spill(const Program& program, int scratch_file, const Stream& main);

  // Each starts once `main` has done its work so far, and returns its end.
  Marker store(Bytes tile, int64_t offset, Stream& main) { return move(tile, offset, true, main); }
  Marker load(Bytes tile, int64_t offset, Stream& main) { return move(tile, offset, false, main); }

  static void wait(Stream& main, const Marker& copy);
  Marker record() { return side_->record(); }
  void sync_quietly() noexcept { side_->sync_quietly(); }

 private:
  Marker move(Bytes tile, int64_t offset, bool is_outward, Stream& main);
  void move_with_file(Bytes host, int64_t offset, bool is_outward) const;
  void move_through_bounce(Bytes tile, int64_t offset, bool is_outward) const;

  FileDescriptor file_;
  Allocator::Buffer host_;  // all that is spilled; or between a GPU and a file, a piece of it
  // These wait for their work when they go, so they come last.
  std::unique_ptr<Stream> bouncer_, side_;
};

}  // namespace ht::vae
