// A wrong value that is found only when an op runs. A GPU kernel leaves one for the host to report.
#pragma once

#include <functional>

#include "runtime/error.hpp"

namespace ht {

struct Fault {
  enum Kind : int64_t { kNone, kEmbeddingIndex, kAdamWStep, kCollective };
  Kind kind;
  int64_t value, position, limit;
  const std::function<void()>* throw_cause;  // of a failed collective, which only the host knows

  [[noreturn]] void report() const {
    if (kind == kCollective) (*throw_cause)();
    if (kind == kAdamWStep) refuse("in AdamW, step is ", value, ", but steps are counted from 1");
    refuse("in an embedding, indices[", position, "] is ", value, ", but must be from 0 to ", limit,
           ", the table's last row");
  }
};

}  // namespace ht
