#include "comm/transport/segment.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <ctime>

#include "comm/control/ticker.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

size_t capacity_for(size_t size) {
  constexpr size_t kAllPipes = size_t{16} << 20;
  return std::clamp(std::bit_floor(kAllPipes / (size * size)), size_t{16} << 10, size_t{512} << 10);
}

// Pages that no rank touches, such as those of its pipe to itself, take no memory.
size_t bytes_for(size_t size) {
  return size * sizeof(Doorbell) + size * size * (sizeof(Pipe) + capacity_for(size));
}

FileDescriptor make_file(int size) {
  FileDescriptor file(memfd_create("halotile-group", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes_for(size))) != 0)
    fail_from_errno("create the group's shared memory");
  return file;
}

}  // namespace

void Doorbell::ring() {
  ++rings;
  if (sleeping) syscall(SYS_futex, &rings, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Doorbell::wait(uint32_t seen) {
  // A peer that is already in the collective answers sooner than a sleep would take. It may be
  // waiting for this core, though.
  constexpr int kSpins = 1000, kYields = 50;
  for (int yield = 0; yield < kYields; ++yield, sched_yield())
    for (int spin = 0; spin < kSpins; ++spin)
      if (rings.load(std::memory_order_acquire) != seen) return;
  const timespec limit{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(kTick).count()};
  sleeping = true;
  syscall(SYS_futex, &rings, FUTEX_WAIT, seen, &limit, nullptr, 0);
  sleeping = false;
}

Segment::Segment(int size) : Segment(make_file(size), size) {}

Segment::Segment(FileDescriptor file, int size)
    : file_(std::move(file)),
      size_(size),
      address_(mmap(nullptr, bytes_for(size), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0)) {
  if (address_ == MAP_FAILED) fail_from_errno("map the group's shared memory");
}

Segment::Segment(Segment&& other) noexcept
    : file_(std::move(other.file_)),
      size_(other.size_),
      address_(std::exchange(other.address_, nullptr)) {}

Segment::~Segment() {
  if (address_ != nullptr) munmap(address_, bytes_for(size_));
}

size_t Segment::pipe_capacity() const { return capacity_for(size_); }

Pipe& Segment::pipe(int from, int to) const {
  return *reinterpret_cast<Pipe*>(static_cast<std::byte*>(address_) + size_ * sizeof(Doorbell) +
                                  (from * size_ + to) * (sizeof(Pipe) + pipe_capacity()));
}

}  // namespace ht
