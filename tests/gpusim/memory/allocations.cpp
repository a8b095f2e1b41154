#include "tests/gpusim/memory/allocations.hpp"

#include <execinfo.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "tests/gpusim/base/fault.hpp"
#include "tests/gpusim/base/settings.hpp"

namespace gpusim {
namespace {

constexpr uint64_t kArenaBytes = 1ULL << 44, kGap = 1 << 20;
// All that cudaMalloc promises. Sizes are counted in the 512 bytes that it hands out.
constexpr uint64_t kAlignment = 256, kSizeStep = 512;

struct sigaction earlier_handler;

void on_segmentation_fault(int, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uint64_t>(info->si_addr);
  if (!allocations().is_device_address(address)) {
    sigaction(SIGSEGV, &earlier_handler, nullptr);  // the access is tried again, and is then its
    return;
  }
  print_report(text("host access to device memory: ", allocations().describe(address)));
  void* frames[16];
  backtrace_symbols_fd(frames, backtrace(frames, 16), STDERR_FILENO);
  std::_Exit(kFaultStatus);
}

void print_peaks() {
  for (int device = 0; device < settings().gpus; ++device)
    if (const uint64_t peak = allocations().peak(device); peak != 0)
      print_report(text("dry run: GPU ", device, " held at most ", peak, " of ",
                        settings().memory_bytes, " bytes"));
}

}  // namespace

Allocations::Allocations() : usage_(settings().gpus) {
  void* arena =
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (arena == MAP_FAILED) stop("unsupported: this process may not reserve 16 TiB of addresses");
  arena_ = reinterpret_cast<uint64_t>(arena);
  next_ = round_up(arena_, kGap) + kGap;
  struct sigaction handler {};
  handler.sa_sigaction = on_segmentation_fault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &earlier_handler);
  if (settings().dry) std::atexit(print_peaks);
}

Allocation* Allocations::allocate(int device, uint64_t bytes) {
  Allocation made{.address = next_ + kAlignment, .bytes = bytes, .device = device};
  if (device == kHost) {
    made.region = std::make_unique<Region>(bytes + kAlignment, false);
    made.region->set_written(0, bytes + kAlignment);  // the host's stores cannot be seen
    made.address = round_up(reinterpret_cast<uint64_t>(made.region->data()), kAlignment);
  } else {
    Usage& usage = usage_[device];
    if (bytes > settings().memory_bytes - usage.now) return nullptr;
    usage.now = std::min(usage.now + round_up(bytes, kSizeStep), settings().memory_bytes);
    usage.peak = std::max(usage.peak, usage.now);
    next_ = round_up(made.address + bytes, kGap) + kGap;
    if (!is_device_address(next_)) stop("unsupported: over 16 TiB allocated in one process's life");
    if (!settings().dry) made.region = std::make_unique<Region>(bytes, false);
  }
  const uint64_t address = made.address;
  return &(by_address_[address] = std::move(made));
}

void Allocations::free(Allocation& allocation) {
  if (allocation.device == kHost) return static_cast<void>(by_address_.erase(allocation.address));
  uint64_t& used = usage_[allocation.device].now;
  used -= std::min(used, round_up(allocation.bytes, kSizeStep));
  allocation.freed = true;
  allocation.region.reset();
}

Allocation* Allocations::find(uint64_t address, bool even_freed) {
  auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Allocation& found = (--after)->second;
  return (even_freed || !found.freed) && found.holds(address, 1) ? &found : nullptr;
}

bool Allocations::is_device_address(uint64_t address) const {
  return address - arena_ < kArenaBytes;
}

const Allocation* Allocations::nearest(uint64_t address) const {
  const bool on_device = is_device_address(address);
  auto found = by_address_.upper_bound(on_device ? address + kGap / 2 : address);
  if (found != by_address_.begin()) --found;
  if (found == by_address_.end()) return nullptr;
  const Allocation& near = found->second;
  return (on_device ? near.device != kHost : near.holds(address, 1)) ? &near : nullptr;
}

std::string Allocations::describe(uint64_t address) const {
  const Allocation* found = nearest(address);
  if (found == nullptr) return text(Hex{address}, ", which is neither device memory nor pinned");
  const Allocation& near = *found;
  return text("byte ", static_cast<int64_t>(address - near.address), " of ",
              near.freed ? "a freed" : "an", " allocation of ", near.bytes, " bytes ",
              near.device == kHost ? "of pinned memory" : text("on GPU ", near.device));
}

bool Allocations::may_access(int device, const Allocation& allocation) const {
  return allocation.device == kHost || allocation.device == device ||
         has(usage_[device].peers, allocation.device);
}

bool Allocations::allow_peer(int device, int peer) {
  uint32_t& peers = usage_[device].peers;
  return !has(std::exchange(peers, peers | 1U << peer), peer);
}

void Allocations::note_accessed(Region& region) {
  if (std::ranges::find(accessed_, &region) == accessed_.end()) accessed_.push_back(&region);
}

void Allocations::forget_accesses() {
  for (Region* region : accessed_) region->forget_accesses();
  accessed_.clear();
}

Allocations& allocations() {
  static auto* const all = new Allocations;  // outlives exit handlers
  return *all;
}

}  // namespace gpusim
