// A small run of every op, with sizes that fill no tile exactly.
#pragma once

#include <functional>

#include "train/doctor/trial.hpp"

namespace train {

struct Check {
  std::string name;
  std::function<void(Trial&)> run;
};

std::vector<Check> all_checks();

}  // namespace train
