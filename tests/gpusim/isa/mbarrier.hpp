// What copies need of mbarriers.
#pragma once

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

struct MbarrierAt {
  Block* block;
  Mbarrier* state;

  // Applies a change of its counts, which may end the phase.
  void count(int64_t arrivals, int64_t bytes) const;
};

MbarrierAt find_mbarrier(Warp& warp, int lane, Space space, uint64_t address);

// Bytes on their way into one block's shared memory, which an mbarrier will count.
class Delivery {
 public:
  Delivery(Warp& warp, int lane, uint64_t mbarrier_address, bool async_proxy);

  const Accessor& accessor() const { return by_; }
  // Claims the destination now; the data lands when the delivery ends.
  void add(uint64_t address, const void* data, uint32_t bytes);
  // Leaves it for the scheduler to end, as late as it can. So do the reads of `sources`.
  void send(std::vector<std::pair<Place, uint32_t>> sources = {}) &&;

 private:
  struct Piece {
    Place to;
    uint32_t bytes;
    std::array<std::byte, 16> data;
  };

  Warp& warp_;
  MbarrierAt mbarrier_;
  Accessor by_;
  Port port_;
  std::vector<Piece> pieces_;
};

void decode_async_store(Decoder& d);
// fence.mbarrier_init
void publish_mbarriers(Warp& warp, Mask lanes);

}  // namespace gpusim
