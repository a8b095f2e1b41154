// The calls that a model makes, as lines of HALOTILE_LOG=kernels name them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace train {

struct Call {
  std::string problem;
  std::string pass, dtype;  // the problem's first two words
  std::map<std::string, int64_t> numbers;

  int64_t operator[](const std::string& name) const;
};

class Calls {
 public:
  // Passes over other lines, and over ops that have only one kernel.
  void add_line(std::string_view line);
  // For each problem in turn, its calls: those that allow a vendor first, and then the most
  // frequent.
  std::vector<std::vector<Call>> by_problem() const;

 private:
  std::map<std::string, std::map<std::string, int64_t>> counts_;  // by problem and sizes
};

}  // namespace train
