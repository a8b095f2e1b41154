#include "tests/comm/processes.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

namespace ht::test {
namespace {

std::vector<std::string> held_resources() {
  namespace fs = std::filesystem;
  std::vector<std::string> held;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd"))
    if (const std::string file = fs::read_symlink(entry, ignored); !file.starts_with("/proc/"))
      held.push_back("descriptor of " + file);
  // Other programs come and go in /dev/shm.
  for (const auto& entry : fs::directory_iterator("/dev/shm", ignored))
    if (entry.path().string().find("halotile") != std::string::npos) held.push_back(entry.path());
  for (const auto& entry : fs::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(entry.path() / "comm") >> name;
    if (name.starts_with("ht-")) held.push_back("thread " + name);
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    if (line[line.find(' ') + 4] == 's') held.push_back("shared mapping " + line);
  if (waitpid(-1, nullptr, WNOHANG) >= 0) held.emplace_back("a child process");
  std::ranges::sort(held);
  return held;
}

[[noreturn]] void run_child(int index, const std::function<void(int)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  {
    const LeftoverCheck leftovers;
    run_as_rank(index, body);
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

LeftoverCheck::LeftoverCheck() : before_(held_resources()) {}

LeftoverCheck::~LeftoverCheck() {
  // A thread stays listed for a moment after it is joined, so that there may also be fewer now.
  const auto nothing_new = [this] { return std::ranges::includes(before_, held_resources()); };
  for (int tries = 0; tries < 300 && !nothing_new(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_TRUE(nothing_new()) << "before: " << testing::PrintToString(before_)
                             << "\nafter: " << testing::PrintToString(held_resources());
}

Processes::Processes(int count, const std::function<void(int)>& body) {
  std::fflush(nullptr);
  for (int index = 0; index < count; ++index) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (child == 0) run_child(index, body);
    children_.push_back(child);
  }
}

Processes::~Processes() {
  for (int index = 0; index < std::ssize(children_); ++index)
    if (children_[index] != 0) expect_passed(index);
}

int Processes::next_change(int index, int options) {
  int status = -1;
  if (children_[index] == 0) return status;
  EXPECT_EQ(waitpid(children_[index], &status, options), children_[index]);
  if (!WIFSTOPPED(status)) children_[index] = 0;
  return status;
}

void Processes::expect_passed(int index) {
  EXPECT_EQ(next_change(index, 0), 0) << "the wait status of rank " << index;
}

void Processes::expect_killed(int index) {
  EXPECT_TRUE(testing::KilledBySignal(SIGKILL)(next_change(index, 0))) << "rank " << index;
}

void Processes::expect_stopped(int index) {
  const int status = next_change(index, WUNTRACED);
  EXPECT_TRUE(WIFSTOPPED(status)) << "rank " << index;
}

void Processes::send(int index, int signal) const {
  // To kill(), 0 would mean the whole process group.
  ASSERT_NE(children_[index], 0) << "rank " << index << " has already ended";
  EXPECT_EQ(kill(children_[index], signal), 0);
}

}  // namespace ht::test
