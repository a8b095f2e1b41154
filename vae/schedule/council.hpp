// How the hosts of a VAE's ranks tell each other a few numbers.
#pragma once

#include <optional>

#include "comm/group.hpp"
#include "runtime/memory.hpp"

namespace ht::vae {

class Council {
 public:
  static constexpr size_t kNumbers = 8;
  using Numbers = std::array<int64_t, kNumbers>;

  // Ranks whose `matter` differs get an error that shows it.
  Council(const std::optional<Group>& group, Stream& stream, const Allocator& allocator,
          std::string matter);

  // Of the stream's device.
  static int64_t memory_bytes(int ranks, const Stream& stream);

  // Every rank's, in order. It waits for the stream.
  std::vector<Numbers> gather(const Numbers& own) const;
  Numbers largest(const Numbers& own) const;

 private:
  const std::optional<Group>& group_;
  Stream& stream_;
  std::string matter_;
  Allocator::Buffer on_gpu_;
};

// Copies, and waits for the copy and for all that is before it.
void copy_now(Stream& stream, void* to, const void* from, size_t bytes);

}  // namespace ht::vae
