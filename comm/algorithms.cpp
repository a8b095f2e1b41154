#include "comm/algorithms.hpp"

#include <algorithm>

namespace ht {
namespace {

constexpr int64_t kPieceAlignment = 64;

// Some elements of one owner's part, and where they lie among the bytes that each rank sends it.
struct Piece {
  const Split* split;
  Range elements;  // from the start of the part
  int64_t offset;

  size_t bytes() const { return elements.count * size_of(split->dtype); }
  Bytes in_whole(int owner) const {
    return bytes_of(split->place_of(owner).data(), split->dtype, elements);
  }
};

// Walks through one owner's parts, as much at a time as a rank's share of the inbox holds.
class Cursor {
 public:
  Cursor(std::span<const Split> splits, int owner) : rest_(splits), owner_(owner) {}

  const std::vector<Piece>& pieces() const { return pieces_; }

  // False once nothing is left.
  bool advance(int64_t room) {
    pieces_.clear();
    for (int64_t used = 0; !rest_.empty() && used < room;) {
      const Split& split = rest_.front();
      const int64_t left = split.partition[owner_].count - done_;
      const int64_t count = std::min(left, (room - used) / size_of(split.dtype));
      if (count > 0) pieces_.push_back({&split, {done_, count}, used});
      used += round_up(count * size_of(split.dtype), kPieceAlignment);
      done_ = count < left ? done_ + count : 0;
      if (count == left) rest_ = rest_.subspan(1);
    }
    return !pieces_.empty();
  }

 private:
  std::span<const Split> rest_;
  int owner_;
  int64_t done_ = 0;
  std::vector<Piece> pieces_;
};

// Where a rank's data comes in the sum, or -1.
int term_of(int rank, const Reduction& reduction) {
  if (reduction.only.empty()) return rank;
  const auto found = std::ranges::lower_bound(reduction.only, rank);
  return found != reduction.only.end() && *found == rank
             ? static_cast<int>(found - reduction.only.begin())
             : -1;
}

void reduce_round(Channel& channel, const std::vector<Cursor>& owners, int64_t share,
                  Reduction reduction) {
  const int rank = channel.rank(), own_term = term_of(rank, reduction);
  const int terms =
      reduction.only.empty() ? channel.size() : static_cast<int>(reduction.only.size());
  const std::vector<Piece>& own = owners[rank].pieces();
  for (int peer = 0; peer < channel.size(); ++peer) {
    if (peer == rank) continue;
    if (own_term >= 0)
      for (const Piece& piece : owners[peer].pieces()) channel.send(peer, piece.in_whole(peer));
    if (const int term = term_of(peer, reduction); term >= 0)
      for (const Piece& piece : own)
        channel.receive(peer, channel.inbox().subspan(term * share + piece.offset, piece.bytes()));
  }
  channel.exchange();
  for (const Piece& piece : own)
    channel.fold({.reduction = reduction.kind,
                  .dtype = piece.split->dtype,
                  .elements = piece.elements.count,
                  .output = bytes_of(piece.split->part, piece.split->dtype, piece.elements).data(),
                  .accumulates = reduction.accumulates,
                  .terms = terms,
                  .arrivals = channel.size() > 1 ? channel.inbox().data() + piece.offset : nullptr,
                  .spacing = share,
                  .own_index = own_term,
                  .own = own_term >= 0 ? piece.in_whole(rank).data() : nullptr});
}

// Right after a round's reduction, while its results are still in the cache.
void gather_round(Channel& channel, const std::vector<Cursor>& owners) {
  const int rank = channel.rank();
  for (int peer = 0; peer < channel.size(); ++peer) {
    if (peer == rank) continue;
    for (const Piece& piece : owners[rank].pieces()) channel.send(peer, piece.in_whole(rank));
    for (const Piece& piece : owners[peer].pieces()) channel.receive(peer, piece.in_whole(peer));
  }
  channel.exchange();
}

}  // namespace

void gather_parts(Channel& channel, std::span<const Split> splits) {
  if (channel.try_gather(splits)) return;
  const int rank = channel.rank();
  for (const Split& split : splits) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer == rank) continue;
      channel.send(peer, split.own(rank));
      channel.receive(peer, split.place_of(peer));
    }
  }
  channel.exchange();
  for (const Split& split : splits) channel.copy(split.own(rank), split.place_of(rank).data());
}

void gather_parts_at(Channel& channel, const Split& split, std::span<const int> askers) {
  if (std::ssize(askers) == channel.size()) return gather_parts(channel, {&split, 1});
  const int rank = channel.rank();
  const bool asks = std::ranges::binary_search(askers, rank);
  for (const int asker : askers)
    if (asker != rank) channel.send(asker, split.own(rank));
  for (int peer = 0; asks && peer < channel.size(); ++peer)
    if (peer != rank) channel.receive(peer, split.place_of(peer));
  channel.exchange();
  if (asks) channel.copy(split.own(rank), split.place_of(rank).data());
}

void reduce_to_owners(Channel& channel, std::span<const Split> splits, Reduction reduction) {
  if (!reduction.accumulates && channel.size() == 1) {
    for (const Split& split : splits) channel.copy(split.all(), split.part);
    return;
  }
  if (!reduction.accumulates && reduction.only.empty() &&
      channel.try_inexact_reduce(splits, reduction.kind, reduction.to_all))
    return;

  // One rank alone receives nothing.
  const int64_t room = channel.size() > 1 ? std::ssize(channel.inbox()) : int64_t{1} << 60;
  const int64_t share = room / channel.size() / kPieceAlignment * kPieceAlignment;
  std::vector<Cursor> owners;
  owners.reserve(channel.size());
  for (int owner = 0; owner < channel.size(); ++owner) owners.emplace_back(splits, owner);
  for (;;) {
    bool any_left = false;
    for (Cursor& owner : owners) any_left |= owner.advance(share);
    if (!any_left) return;
    reduce_round(channel, owners, share, reduction);
    if (reduction.to_all) gather_round(channel, owners);
  }
}

}  // namespace ht
