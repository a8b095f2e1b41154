// A study runs all of its cases, or the one whose number is its argument.
#pragma once

#include <cstdlib>

class Cases {
 public:
  Cases(int argc, char** argv) : chosen_(argc > 1 ? std::atoi(argv[1]) : -1) {}

  // `check` returns whether the case passed.
  template <class Check>
  void add(const Check& check) {
    if (chosen_ < 0 || chosen_ == count_) failed_ |= !check();
    ++count_;
  }

  int exit_status() const {
    constexpr int kNoSuchCase = 3;
    return chosen_ >= count_ ? kNoSuchCase : failed_ ? 1 : 0;
  }

 private:
  int chosen_, count_ = 0;
  bool failed_ = false;
};
