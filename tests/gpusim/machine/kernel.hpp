// A kernel, decoded and ready to run.
#pragma once

#include <functional>
#include <optional>

#include "tests/gpusim/base/bits.hpp"
#include "tests/gpusim/ptx/flow.hpp"

namespace gpusim {

class Warp;

// A register or a constant: 32 words, one a lane, followed by the high words if it is wide.
struct Value {
  const uint32_t* constant = nullptr;
  uint32_t slot = ptx::kSinkSlot;
  bool wide = false;
  bool negated = false;  // of a predicate
};

struct Instruction {
  enum Kind : uint8_t { kPlain, kBranch, kExit };
  Kind kind = kPlain;
  uint32_t rank = 0, target = 0;
  std::optional<Value> guard;
  // The lanes that must all have come here, unless they have exited.
  std::optional<Value> members;
  std::function<void(Warp&, Mask)> run;

  // Only in a kernel with wgmma, whose registers need watching.
  std::vector<uint32_t> slots_read, slots_written;
  bool copies_register = false;

  enum class Coverage : uint8_t { none, run, written };
  mutable Coverage coverage = Coverage::none;
};

struct Kernel {
  const ptx::Module* module;
  ptx::Function function;
  std::vector<Instruction> code;  // one for each statement, and a last exit
  std::map<uint64_t, std::array<uint32_t, 2 * kLanes>> constants;
  uint32_t slots = 0;

  std::vector<uint32_t> parameter_offsets;
  uint32_t parameter_bytes = 0, local_bytes = 0;
  std::map<uint32_t, bool> wide_parameter_loads;  // by offset: whether it is surely a pointer
  uint32_t static_shared_bytes = 0;
  uint32_t dynamic_shared_start = 0;  // counted from the first static byte
  bool has_fence = false, has_wgmma = false;
};

}  // namespace gpusim
