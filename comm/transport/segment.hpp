// The memory that a job's ranks share. It has no name in any file system, so the kernel frees it
// when the last rank goes, however that happens.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "comm/control/file_descriptor.hpp"

namespace ht {

struct alignas(64) Doorbell {
  std::atomic<uint32_t> rings;  // a futex word
  std::atomic<bool> sleeping;

  void ring();
  // Returns when `rings` differs from `seen`, or after a tick.
  void wait(uint32_t seen);
};

// The head of a ring of bytes from one rank to another. Both counts only grow.
struct Pipe {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

class Segment {
 public:
  explicit Segment(int size);
  Segment(FileDescriptor file, int size);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  Segment(Segment&& other) noexcept;
  ~Segment();

  const FileDescriptor& file() const { return file_; }
  Doorbell& doorbell(int rank) const { return static_cast<Doorbell*>(address_)[rank]; }
  Pipe& pipe(int from, int to) const;
  size_t pipe_capacity() const;  // a power of two

 private:
  FileDescriptor file_;
  size_t size_;
  void* address_;
};

}  // namespace ht
