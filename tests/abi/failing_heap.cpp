#include "tests/abi/failing_heap.hpp"

#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> until_failure = 0, blocks = 0;
std::atomic<bool> has_failed = false;
thread_local bool is_spared = false;

bool fails_now() {
  if (is_spared || until_failure <= 0) return false;
  if (--until_failure != 0) return false;
  has_failed = true;
  return true;
}

void* take(size_t bytes) noexcept {
  void* data = fails_now() ? nullptr : std::malloc(bytes > 0 ? bytes : 1);
  if (data != nullptr) ++blocks;
  return data;
}

void give_back(void* data) noexcept {
  if (data != nullptr) --blocks;
  std::free(data);
}

}  // namespace

namespace ht::test {

void fail_allocation(int64_t nth) { has_failed = false, until_failure = nth; }

bool stop_failing() {
  until_failure = 0;
  return has_failed;
}

int64_t live_blocks() { return blocks; }

void never_fail_this_thread() { is_spared = true; }

}  // namespace ht::test

#pragma GCC visibility push(default)

void* operator new(size_t bytes) {
  if (void* data = take(bytes)) return data;
  throw std::bad_alloc();
}
void* operator new[](size_t bytes) { return operator new(bytes); }
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return take(bytes); }
void operator delete(void* data) noexcept { give_back(data); }
void operator delete[](void* data) noexcept { give_back(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { give_back(data); }
void operator delete[](void* data, size_t /*bytes*/) noexcept { give_back(data); }

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int posix_memalign(void** data, size_t alignment, size_t bytes) noexcept {
  constexpr size_t kMostBytes = size_t{1} << 36;  // AddressSanitizer would end the program
  *data = fails_now() || bytes > kMostBytes ? nullptr : memalign(alignment, bytes);
  return *data != nullptr ? 0 : ENOMEM;
}

#pragma GCC visibility pop
