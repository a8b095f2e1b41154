// What the targets share. The project's own Error is a clean refusal. Any other exception ends the
// process, as a broken promise does, and libFuzzer keeps the input.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace fuzz {

// Each target defines this.
void try_input(std::string_view input);

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

// The path of a file in memory, which holds `bytes` until the next call.
inline std::string file_of(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  require(ftruncate(file, std::ssize(bytes)) == 0 &&
              pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "the input can be stored");
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers): one file of each program includes this
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
