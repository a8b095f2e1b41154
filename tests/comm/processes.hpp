// Runs ranks as forked processes, which can be killed and stopped one by one.
#pragma once

#include <sys/types.h>

#include <vector>

#include "tests/comm/ranks.hpp"

namespace ht::test {

// Fails the test unless the file descriptors, shared mappings, /dev/shm entries, library threads
// and child processes at its end are those at its start.
class LeftoverCheck {
 public:
  LeftoverCheck();
  ~LeftoverCheck();

 private:
  std::vector<std::string> before_;
};

// No handle survives fork(), so the caller must hold none.
class Processes {
 public:
  // Each child checks for its own leftovers, and exits with 0 if nothing in it failed.
  Processes(int count, const std::function<void(int)>& body);
  // Expects every child that is left to pass.
  ~Processes();

  // Each waits for that to happen to the child.
  void expect_passed(int index);
  void expect_killed(int index);
  void expect_stopped(int index);

  void send(int index, int signal) const;

 private:
  int next_change(int index, int options);

  LeftoverCheck leftovers_;
  HangAlarm alarm_;
  std::vector<pid_t> children_;  // 0 once reaped
};

}  // namespace ht::test
