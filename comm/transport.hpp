// What moves a collective's bytes. All collectives are built on this one exchange.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace ht {

// What a rank believes that it is doing. All ranks must agree.
struct Call {
  std::string label;    // such as "all_reduce (sum) of 4096 fp32"
  uint64_t digest = 0;  // of what the label leaves out, such as the counts
  uint64_t number = 0;  // from 1, in the group's life
};

struct Transfer {
  std::span<const std::byte> send;
  std::span<std::byte> receive;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // Does a transfer with each other rank; the rank's own entry is ignored. Every pair compares its
  // calls, even with nothing to send, so no rank finishes a call that another did not make.
  virtual void exchange(const Call& call, std::span<const Transfer> by_rank) = 0;
};

}  // namespace ht
