// Every call that no other file defines. A program may link them, but not make them.
#include "tests/gpusim/base/fault.hpp"

#define LACKS(name)                                                   \
  extern "C" [[gnu::weak]] void name() {                              \
    gpusim::stop("unsupported: the simulator lacks the call " #name); \
  }

#include "cuda_calls.inc"
