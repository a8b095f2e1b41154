#include "tests/gpusim/runtime/nccl_wires.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tests/gpusim/base/fault.hpp"

namespace gpusim {
namespace {

constexpr size_t kRingBytes = 256 << 10;

// The kernel drops a rank's lock on its byte of the file when the rank goes.
struct flock byte_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

struct Wires::Shared {
  struct Ring {
    std::atomic<uint64_t> written, read;
    std::atomic<bool> is_wanted;
    char bytes[kRingBytes];
  };
  std::atomic<uint64_t> cards[kMaxRanks];
  Ring rings[2][kMaxRanks][kMaxRanks];

  Ring& ring(Channel channel, int from, int to) {
    return rings[static_cast<int>(channel)][from][to];
  }
};

std::string Wires::create() {
  const int file = memfd_create("gpusim-nccl", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(Shared)) != 0)
    stop(text("unsupported: NCCL's double has no shared memory: ", std::strerror(errno)));
  return text("/proc/", getpid(), "/fd/", file);
}

// If the first rank has gone, this one is left alone in memory of its own, and waits as NCCL would.
Wires::Wires(const std::string& path, int rank, uint64_t card)
    : rank_(rank),
      file_(open(path.c_str(), O_RDWR | O_CLOEXEC)),
      shared_(static_cast<Shared*>(
          mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE,
               file_ >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, file_, 0))) {
  if (shared_ == MAP_FAILED) stop("unsupported: NCCL's double cannot map its shared memory");
  const struct flock own = byte_of(rank);
  fcntl(file_, F_OFD_SETLK, &own);
  shared_->cards[rank] = card | 1;
}

void Wires::close() {
  if (shared_ == nullptr) return;
  munmap(shared_, sizeof(Shared));
  ::close(file_);
  shared_ = nullptr;
}

uint64_t Wires::card_of(int peer) const { return shared_->cards[peer]; }

bool Wires::has_exited(int peer) const {
  struct flock theirs = byte_of(peer);
  return peer != rank_ && fcntl(file_, F_OFD_GETLK, &theirs) == 0 && theirs.l_type == F_UNLCK;
}

bool Wires::connect(Channel channel, int peer) {
  shared_->ring(channel, rank_, peer).is_wanted = true;
  return shared_->ring(channel, peer, rank_).is_wanted;
}

size_t Wires::write(Channel channel, int to, std::string_view bytes) {
  Shared::Ring& ring = shared_->ring(channel, rank_, to);
  const uint64_t written = ring.written, at = written % kRingBytes;
  const size_t count =
      std::min({bytes.size(), kRingBytes - (written - ring.read), kRingBytes - at});
  std::memcpy(ring.bytes + at, bytes.data(), count);
  ring.written = written + count;
  return count;
}

size_t Wires::read(Channel channel, int from, std::span<char> bytes) {
  Shared::Ring& ring = shared_->ring(channel, from, rank_);
  const uint64_t read = ring.read, at = read % kRingBytes;
  const size_t count = std::min({bytes.size(), ring.written - read, kRingBytes - at});
  std::memcpy(bytes.data(), ring.bytes + at, count);
  ring.read = read + count;
  return count;
}

}  // namespace gpusim
