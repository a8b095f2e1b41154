// Each ordered pair of ranks has a ring of bytes, which carries a call's stamp and then its
// parcels. One loop feeds and drains all of a rank's rings, so no size of message can deadlock.
#include "comm/transport/shm_transport.hpp"

#include <algorithm>
#include <cstring>

#include "comm/transport/doorman.hpp"
#include "comm/transport/segment.hpp"

namespace ht {
namespace {

// The reader can start on a piece while the writer copies the next.
constexpr size_t kPiece = size_t{64} << 10;

// One rank's end of a ring, and the parcels that it has yet to pass.
class End {
 public:
  End(Pipe& pipe, size_t capacity) : pipe_(&pipe), capacity_(capacity) {}

  void add(Bytes parcel) { parcels_.push_back(parcel); }
  void clear() {
    parcels_.clear();
    passed_ = 0;
  }
  size_t passed() const { return passed_; }
  bool is_done() const { return passed_ == parcels_.size(); }

  // Each moves a piece of one parcel, and says whether it could.
  bool write_some() {
    if (is_done()) return false;
    const uint64_t written = pipe_->written.load(std::memory_order_relaxed);
    const Bytes ring = window(written, capacity_ - (written - pipe_->read.load()));
    if (ring.empty()) return false;
    std::memcpy(ring.data(), take(ring.size()), ring.size());
    pipe_->written.store(written + ring.size(), std::memory_order_release);
    return true;
  }

  bool read_some() {
    if (is_done()) return false;
    const uint64_t read = pipe_->read.load(std::memory_order_relaxed);
    const Bytes ring = window(read, pipe_->written.load() - read);
    if (ring.empty()) return false;
    std::memcpy(take(ring.size()), ring.data(), ring.size());
    pipe_->read.store(read + ring.size(), std::memory_order_release);
    return true;
  }

 private:
  Bytes window(uint64_t position, size_t available) const {
    const size_t at = position & (capacity_ - 1);
    return {pipe_->bytes() + at,
            std::min({parcels_[passed_].size(), available, capacity_ - at, kPiece})};
  }

  std::byte* take(size_t count) {
    Bytes& parcel = parcels_[passed_];
    std::byte* data = parcel.data();
    parcel = parcel.subspan(count);
    if (parcel.empty()) ++passed_;
    return data;
  }

  Pipe* pipe_;
  size_t capacity_;
  std::vector<Bytes> parcels_;
  size_t passed_ = 0;
};

Segment share_segment(Lifeline& lifeline) {
  if (lifeline.rank != 0) return {fetch_from_doorman(lifeline), lifeline.size};
  Segment segment(lifeline.size);
  hand_to_all(segment.file(), lifeline);
  return segment;
}

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(Lifeline& lifeline)
      : lifeline_(lifeline), segment_(share_segment(lifeline)) {
    const int rank = lifeline.rank;
    for (int peer = 0; peer < lifeline.size; ++peer)
      links_.push_back({{segment_.pipe(rank, peer), segment_.pipe_capacity()},
                        {segment_.pipe(peer, rank), segment_.pipe_capacity()}});
  }

  const char* name() const override { return "shm"; }

  void exchange(const Turn& turn, const Traffic& traffic, bool is_first) override {
    lifeline_.failure().throw_if_set();
    for (const Stamp& stamp : turn.stamps) {
      Link& link = links_[stamp.peer];
      link.out.clear();
      link.in.clear();
      link.awaits_stamp = is_first;
      if (!is_first) continue;
      link.sent = stamp.out;
      link.out.add(std::as_writable_bytes(std::span(&link.sent, 1)));
      link.in.add(std::as_writable_bytes(std::span(&link.received, 1)));
    }
    for (const Parcel& parcel : traffic.sends) links_[parcel.peer].out.add(parcel.bytes);
    for (const Parcel& parcel : traffic.receives) links_[parcel.peer].in.add(parcel.bytes);

    Doorbell& doorbell = segment_.doorbell(lifeline_.rank);
    for (bool is_done = false; !is_done;) {
      const uint32_t rings = doorbell.rings;
      bool moved = false;
      is_done = true;
      for (const Stamp& stamp : turn.stamps) {
        moved |= advance(stamp);
        is_done &= links_[stamp.peer].out.is_done() && links_[stamp.peer].in.is_done();
      }
      if (moved || is_done) continue;
      lifeline_.failure().throw_if_set();
      doorbell.wait(rings);
    }
  }

 private:
  struct Link {
    End out, in;
    uint64_t sent = 0, received = 0;
    bool awaits_stamp = false;
  };

  bool advance(const Stamp& stamp) {
    Link& link = links_[stamp.peer];
    const bool sends_stamp = link.awaits_stamp && link.out.passed() == 0;
    bool wrote = link.out.write_some();
    if (sends_stamp) wrote |= link.out.write_some();
    if (wrote) segment_.doorbell(stamp.peer).ring();
    if (!link.in.read_some()) return wrote;
    segment_.doorbell(stamp.peer).ring();
    if (link.awaits_stamp && link.in.passed() > 0) {
      link.awaits_stamp = false;
      if (link.received != stamp.in)
        lifeline_.throw_cause_of(wrong_stamp(lifeline_.rank, stamp.peer));
    }
    return true;
  }

  Lifeline& lifeline_;
  Segment segment_;
  std::vector<Link> links_;  // by rank
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(Lifeline& lifeline) {
  return std::make_unique<ShmTransport>(lifeline);
}

}  // namespace ht
