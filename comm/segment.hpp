// The memory that a group's ranks share. It has no name in any file system, so the kernel frees it
// when the last rank goes, however that happens.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "comm/file_descriptor.hpp"
#include "halotile/group.h"

namespace ht {

enum class Presence : uint32_t { absent, joining, present, left, dead };

struct alignas(64) RankSlot {
  // A robust mutex that the rank holds while it lives: the kernel marks it if the holder dies.
  pthread_mutex_t life;
  std::atomic<Presence> presence;
  std::atomic<uint64_t> heartbeats;
  std::atomic<uint64_t> collectives_started;

  // The failure that this rank found, if it found one.
  std::atomic<bool> reporting;
  ht_status failure_status;
  char failure_message[640];

  alignas(64) std::atomic<uint32_t> doorbell;  // a futex word
  std::atomic<bool> sleeping;

  void ring();
  // Returns when the doorbell differs from `seen`, or after a tenth of a second.
  void wait_for_ring(uint32_t seen);
};

struct Control {
  uint64_t format;
  int32_t size;
  std::atomic<bool> open;         // everyone has joined
  std::atomic<int32_t> reporter;  // 1 + the rank whose failure counts; 0 while all is well
  RankSlot ranks[HT_MAX_RANKS];
};

// The head of a ring of bytes from one rank to another. Both counts only grow.
struct Pipe {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

class Segment {
 public:
  static Segment create(int size);
  static Segment attach(FileDescriptor file);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  Segment(Segment&& other) noexcept;
  ~Segment();

  const FileDescriptor& file() const { return file_; }
  Control& control() const { return *static_cast<Control*>(address_); }
  Pipe& pipe(int from, int to) const;
  size_t pipe_capacity() const;  // a power of two

 private:
  Segment(FileDescriptor file, size_t bytes);

  FileDescriptor file_;
  size_t bytes_;
  void* address_;
};

}  // namespace ht
