#pragma once

#include <cstdint>
#include <optional>

namespace ht {

// Which process made an object. A child of fork() has a copy of it, but none of the threads that
// serve it, and perhaps a lock that one of them held.
class Origin {
 public:
  Origin();
  bool is_inherited() const;
  // For an object that turns out to need no thread.
  void allow_anywhere() { forks_.reset(); }

 private:
  std::optional<uint32_t> forks_;
};

}  // namespace ht
