#include "comm/algorithms.hpp"

#include "kernels/elementwise/elementwise.hpp"

namespace ht {

static_assert(kMaxElementwiseInputs >= HT_MAX_RANKS + 1);

Partition Partition::even(int64_t total, int size) {
  Partition partition;
  for (int rank = 0; rank < size; ++rank) partition.add_part(even_part(total, size, rank).count);
  return partition;
}

uint64_t Partition::digest() const {
  uint64_t digest = 0;
  for (const int64_t end : ends_) digest = add_to_digest(digest, end);
  return digest;
}

void gather_parts(const Channel& channel, const Partition& partition, DType dtype, std::byte* part,
                  std::byte* whole) {
  const auto own = bytes_of(part, dtype, {0, partition[channel.rank].count});
  Transfer transfers[HT_MAX_RANKS];
  for (int rank = 0; rank < channel.size; ++rank)
    transfers[rank] = {own, bytes_of(whole, dtype, partition[rank])};
  channel.exchange(transfers);
  if (const auto place = transfers[channel.rank].receive; place.data() != own.data())
    std::ranges::copy(own, place.begin());
}

void reduce_to_owners(const Channel& channel, const Partition& partition, DType dtype,
                      std::byte* whole, std::byte* part, Reduction reduction) {
  const int64_t chunk = Channel::kInboxBytes / size_of(dtype);
  int64_t longest = 1;  // an empty call is still compared
  for (int rank = 0; rank < channel.size; ++rank)
    longest = std::max(longest, partition[rank].count);

  for (int64_t done = 0; done < longest; done += chunk) {
    const auto piece_of = [&](int rank) {
      const Range place = partition[rank];
      const int64_t skipped = std::min(done, place.count);
      return bytes_of(whole, dtype,
                      {place.first + skipped, std::min(chunk, place.count - skipped)});
    };
    const auto own = piece_of(channel.rank);
    Transfer transfers[HT_MAX_RANKS];
    for (int rank = 0; rank < channel.size; ++rank) {
      if (channel.rank < reduction.contributors) transfers[rank].send = piece_of(rank);
      if (rank < reduction.contributors)
        transfers[rank].receive = {channel.inboxes + rank * Channel::kInboxBytes, own.size()};
    }
    channel.exchange(transfers);
    if (own.empty()) continue;

    const auto as_view = [&](std::byte* data) {
      return View::dense(data, dtype, {static_cast<int64_t>(own.size()) / size_of(dtype)});
    };
    Elementwise fold{reduction.formula, {}, as_view(part + done * size_of(dtype))};
    if (reduction.accumulates) fold.inputs.push_back(fold.output);
    for (int rank = 0; rank < reduction.contributors; ++rank)
      fold.inputs.push_back(
          as_view(rank == channel.rank ? own.data() : transfers[rank].receive.data()));
    run_on_cpu(std::move(fold), channel.cpu);
  }
}

}  // namespace ht
