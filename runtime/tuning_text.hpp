// The text of a tuning file. docs/gpu.md shows one.
#pragma once

#include "halotile/gpu.h"
#include "runtime/tuning.hpp"

namespace ht {

std::string write_tuning(const Preferences& preferences, const ht_gpu_info& gpu);
Preferences read_tuning(std::string_view text, const ht_gpu_info& gpu);

// Refuses one that the text could not hold.
void check_problem(std::string_view problem);

}  // namespace ht
