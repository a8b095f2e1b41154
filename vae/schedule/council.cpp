#include "vae/schedule/council.hpp"

#include <cstring>

#include "comm/algorithms.hpp"

namespace ht::vae {

void copy_now(Stream& stream, void* to, const void* from, size_t bytes) {
  stream.record().sync();  // first, since only this wait ends when another rank fails
  if (!stream.is_gpu()) return static_cast<void>(std::memcpy(to, from, bytes));
  gpu_backend().copy(stream.gpu(), to, from, bytes);
  stream.record().sync();
}

int64_t Council::memory_bytes(int ranks, const Stream& stream) {
  return ranks > 1 && stream.is_gpu() ? ranks * int64_t{sizeof(Numbers)} : 0;
}

Council::Council(const std::optional<Group>& group, Stream& stream, const Allocator& allocator,
                 std::string matter)
    : group_(group), stream_(stream), matter_(std::move(matter)) {
  if (const int64_t bytes = memory_bytes(group ? group->size() : 1, stream); bytes > 0)
    on_gpu_ = allocator.allocate(bytes);
}

std::vector<Council::Numbers> Council::gather(const Numbers& own) const {
  if (!group_) return {own};
  std::vector<Numbers> all(group_->size(), own);
  const Split split = Split::in_place(
      DType::i64, on_gpu_ ? on_gpu_.get() : reinterpret_cast<std::byte*>(all.data()),
      Partition::even(group_->size() * int64_t{kNumbers}, group_->size()), group_->rank());
  if (on_gpu_) copy_now(stream_, split.whole, all.data(), split.all().size());
  group_
      ->enqueue(stream_, Signature{matter_}, {split.all()},
                [split](Channel& channel) {
                  gather_parts(channel, {&split, 1});
                })
      .sync();
  if (on_gpu_) copy_now(stream_, all.data(), split.whole, split.all().size());
  return all;
}

Council::Numbers Council::largest(const Numbers& own) const {
  Numbers most = own;
  for (const Numbers& theirs : gather(own))
    std::ranges::transform(most, theirs, most.begin(), std::ranges::max);
  return most;
}

}  // namespace ht::vae
