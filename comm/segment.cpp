#include "comm/segment.hpp"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <ctime>
#include <new>

#include "runtime/error.hpp"

namespace ht {
namespace {

// "halotil" and a version, which changes with the layout or the protocol.
constexpr uint64_t kFormat = 0x68616c6f74696c01;

size_t capacity_for(size_t size) {
  constexpr size_t kAllPipes = size_t{16} << 20;
  return std::clamp(std::bit_floor(kAllPipes / (size * size)), size_t{16} << 10, size_t{1} << 20);
}

size_t bytes_for(size_t size) {
  return sizeof(Control) + size * (size - 1) * (sizeof(Pipe) + capacity_for(size));
}

}  // namespace

void RankSlot::ring() {
  ++doorbell;
  if (sleeping) syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void RankSlot::wait_for_ring(uint32_t seen) {
  // A peer that is already in the collective answers sooner than a sleep would take.
  constexpr int kSpins = 4000;
  for (int spin = 0; spin < kSpins; ++spin)
    if (doorbell.load(std::memory_order_acquire) != seen) return;
  const timespec limit{.tv_sec = 0, .tv_nsec = 100'000'000};
  sleeping = true;
  syscall(SYS_futex, &doorbell, FUTEX_WAIT, seen, &limit, nullptr, 0);
  sleeping = false;
}

Segment::Segment(FileDescriptor file, size_t bytes)
    : file_(std::move(file)),
      bytes_(bytes),
      address_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0)) {
  if (address_ == MAP_FAILED) fail_from_errno("map the group's shared memory");
}

Segment::Segment(Segment&& other) noexcept
    : file_(std::move(other.file_)),
      bytes_(other.bytes_),
      address_(std::exchange(other.address_, nullptr)) {}

Segment::~Segment() {
  if (address_ != nullptr) munmap(address_, bytes_);
}

Segment Segment::create(int size) {
  FileDescriptor file(memfd_create("halotile-group", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes_for(size))) != 0)
    fail_from_errno("create the group's shared memory");
  Segment segment(std::move(file), bytes_for(size));
  Control& control = *new (segment.address_) Control{.format = kFormat, .size = size};

  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  for (RankSlot& slot : control.ranks) pthread_mutex_init(&slot.life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  return segment;
}

Segment Segment::attach(FileDescriptor file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_from_errno("inspect the group's shared memory");
  const auto bytes = static_cast<size_t>(status.st_size);
  if (bytes >= sizeof(Control)) {
    Segment segment(std::move(file), bytes);
    if (segment.control().format == kFormat) return segment;
  }
  fail(HT_RANK_MISMATCH, "rank 0 runs another version of halotile; use one version on all ranks");
}

size_t Segment::pipe_capacity() const { return capacity_for(control().size); }

Pipe& Segment::pipe(int from, int to) const {
  const size_t index = from * (control().size - 1) + (to < from ? to : to - 1);
  return *reinterpret_cast<Pipe*>(static_cast<std::byte*>(address_) + sizeof(Control) +
                                  index * (sizeof(Pipe) + pipe_capacity()));
}

}  // namespace ht
