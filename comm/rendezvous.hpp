// How ranks find each other: rank 0 listens on an abstract Unix socket, and hands the shared memory
// to each process of the same user that connects. It reads nothing, so a stray or silent caller
// can neither confuse it nor hold it up.
#pragma once

#include <string>

#include "comm/file_descriptor.hpp"

namespace ht {

constexpr size_t kMaxGroupName = 64;

class Doorman {
 public:
  explicit Doorman(const std::string& name);
  // Serves whoever calls within a few milliseconds.
  void hand_out(const FileDescriptor& memory) const;

 private:
  FileDescriptor listener_;
};

// Waits up to `seconds` for rank 0.
FileDescriptor fetch_shared_memory(const std::string& name, int rank, double seconds);

}  // namespace ht
