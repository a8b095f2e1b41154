// Each ordered pair of ranks has a ring of bytes. A message is a header, which the receiver checks
// against its own call, and then the payload. One loop feeds and drains all of a rank's rings, so
// no size of message can deadlock.
#include "comm/shm_transport.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "comm/patience.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

// The reader can start on a piece while the writer copies the next.
constexpr size_t kPiece = size_t{128} << 10;

struct Header {
  char label[112];
  uint64_t digest;
  uint64_t payload_bytes;
};

Header header_of(const Call& call, size_t payload_bytes) {
  Header header{.digest = call.digest, .payload_bytes = payload_bytes};
  call.label.copy(header.label, sizeof header.label - 1);
  return header;
}

// Each moves what it can, takes that off the front of `rest`, and says whether it was anything.
bool write_some(Pipe& pipe, size_t capacity, std::span<const std::byte>& rest) {
  const uint64_t written = pipe.written.load(std::memory_order_relaxed);
  const size_t at = written & (capacity - 1);
  const size_t room = capacity - (written - pipe.read.load(std::memory_order_acquire));
  const size_t count = std::min({rest.size(), room, capacity - at, kPiece});
  if (count == 0) return false;
  std::memcpy(pipe.bytes() + at, rest.data(), count);
  pipe.written.store(written + count, std::memory_order_release);
  rest = rest.subspan(count);
  return true;
}

bool read_some(Pipe& pipe, size_t capacity, std::span<std::byte>& rest) {
  const uint64_t read = pipe.read.load(std::memory_order_relaxed);
  const size_t at = read & (capacity - 1);
  const size_t waiting = pipe.written.load(std::memory_order_acquire) - read;
  const size_t count = std::min({rest.size(), waiting, capacity - at, kPiece});
  if (count == 0) return false;
  std::memcpy(rest.data(), pipe.bytes() + at, count);
  pipe.read.store(read + count, std::memory_order_release);
  rest = rest.subspan(count);
  return true;
}

class ShmTransport final : public Transport {
 public:
  ShmTransport(const Segment& segment, Liveness& liveness, int rank, double late_seconds)
      : control_(segment.control()),
        capacity_(segment.pipe_capacity()),
        liveness_(liveness),
        rank_(rank),
        late_seconds_(late_seconds) {
    for (int peer = 0; peer < control_.size; ++peer)
      if (peer != rank)
        links_.push_back({peer, &segment.pipe(rank, peer), &segment.pipe(peer, rank)});
  }

  void exchange(const Call& call, std::span<const Transfer> by_rank) override {
    liveness_.throw_if_failed();
    RankSlot& own = control_.ranks[rank_];
    own.collectives_started = call.number;
    for (Link& link : links_) {
      link.payload = by_rank[link.peer];
      link.sent = header_of(call, link.payload.send.size());
      link.headers = {std::as_bytes(std::span(&link.sent, 1)),
                      std::as_writable_bytes(std::span(&link.received, 1))};
    }

    Patience patience(late_seconds_);
    while (!std::ranges::all_of(links_, &Link::done)) {
      const uint32_t doorbell = own.doorbell;
      bool moved = false;
      for (Link& link : links_) moved |= advance(link, call);
      if (moved) {
        patience.renew();
        continue;
      }
      liveness_.throw_if_failed();
      if (patience.exhausted()) blame_late(call);
      own.wait_for_ring(doorbell);
    }
  }

 private:
  struct Link {
    int peer;
    Pipe *out, *in;
    Header sent, received;
    Transfer headers, payload;  // what is left of each

    bool done() const {
      return headers.send.empty() && headers.receive.empty() && payload.send.empty() &&
             payload.receive.empty();
    }
  };

  static std::string describe(const Call& call) {
    return concat("collective ", call.number, ", ", call.label);
  }

  bool advance(Link& link, const Call& call) {
    if (link.done()) return false;
    // Asked first, since a peer may finish its part and leave between any two of these lines.
    const bool was_gone = liveness_.is_gone(link.peer);
    bool moved = write_some(*link.out, capacity_, link.headers.send);
    if (link.headers.send.empty()) moved |= write_some(*link.out, capacity_, link.payload.send);
    const bool heard = read_some(*link.in, capacity_, link.headers.receive);
    if (heard && link.headers.receive.empty()) compare(link, call);
    if (link.headers.receive.empty()) moved |= read_some(*link.in, capacity_, link.payload.receive);
    if (moved || heard) {
      control_.ranks[link.peer].ring();
      return true;
    }
    if (was_gone) liveness_.blame_gone(link.peer, describe(call));
    return false;
  }

  void compare(const Link& link, const Call& call) {
    const Header& theirs = link.received;
    std::string difference;
    if (std::strcmp(theirs.label, link.sent.label) != 0)
      difference = concat(" called ", theirs.label);
    else if (theirs.digest != link.sent.digest)
      difference = " called it with other counts or parameters";
    else if (theirs.payload_bytes != link.payload.receive.size())
      difference = concat(" sends it ", theirs.payload_bytes, " bytes where it expects ",
                          link.payload.receive.size());
    else
      return;
    liveness_.fail_group(HT_RANK_MISMATCH,
                         concat("ranks disagree in collective ", call.number, ": rank ", rank_,
                                " called ", call.label, ", but rank ", link.peer, difference));
  }

  [[noreturn]] void blame_late(const Call& call) {
    std::string late;
    for (const Link& link : links_)
      if (!link.done())
        late += concat(late.empty() ? "rank " : " and rank ", link.peer, " (which has started ",
                       control_.ranks[link.peer].collectives_started.load(), ")");
    liveness_.fail_group(HT_TIMEOUT,
                         concat("rank ", rank_, " of ", control_.size, " waited ", late_seconds_,
                                " s in ", describe(call), ", for ", late));
  }

  Control& control_;
  size_t capacity_;
  Liveness& liveness_;
  int rank_;
  double late_seconds_;
  std::vector<Link> links_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const Segment& segment, Liveness& liveness, int rank,
                                              double late_seconds) {
  return std::make_unique<ShmTransport>(segment, liveness, rank, late_seconds);
}

}  // namespace ht
