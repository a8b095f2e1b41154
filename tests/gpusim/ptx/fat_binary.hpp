// Takes from a program's embedded GPU code what a device of one architecture would run.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "tests/gpusim/base/settings.hpp"

namespace gpusim {

struct Image {
  std::string_view ptx;  // empty if none suits the architecture
  int ptx_architecture = 0;
  // By kernel, as the assembler counted them; empty without machine code.
  std::map<std::string, int, std::less<>> registers;
};

// `wrapper` is what nvcc's start-up code registers.
Image choose_image(const void* wrapper, const Architecture& arch);

}  // namespace gpusim
