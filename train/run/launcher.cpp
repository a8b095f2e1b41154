#include "train/run/launcher.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <optional>
#include <random>

#include "train/base/console.hpp"

namespace train {
namespace {

// How long the other ranks have to notice a failure and report it.
constexpr double kGraceSeconds = 10;

const Stopwatch kSinceStart;

// Ranks that were started apart have each read all the data by now, at their own paces.
double join_seconds() {
  const bool is_usual =
      kSinceStart.seconds() < 10 || std::getenv("HALOTILE_JOIN_SECONDS") != nullptr;
  return is_usual ? 0 : 300 + 3 * kSinceStart.seconds();
}

sigset_t set_of(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

int run_rank(const Placement& placement, const std::function<int(Device&)>& body) {
  std::optional<Device> device;
  try {
    return body(device.emplace(placement));
  } catch (const SharedError& error) {
    if (placement.rank == 0 || placement.hardware.is_launched()) say("error: ", error.what());
  } catch (const std::exception& error) {
    if (device) ht_group_abort(device->group(), error.what());
    say("error", placement.hardware.ranks > 1 ? concat(" on rank ", placement.rank) : "", ": ",
        error.what());
  }
  return kExitFailure;
}

class Supervisor {
 public:
  explicit Supervisor(int first_rank) : first_rank_(first_rank) {}
  void adopt(pid_t child) { children_.push_back(child); }

  int wait_for_all() {
    const sigset_t awaited = set_of({SIGINT, SIGTERM, SIGCHLD});
    const timespec tick{.tv_sec = 0, .tv_nsec = 200'000'000};
    for (reap(); std::ranges::any_of(children_, [](pid_t child) { return child != 0; }); reap()) {
      const int signal = sigtimedwait(&awaited, nullptr, &tick);
      if (signal == SIGINT || signal == SIGTERM) interrupt();
      if (since_failure_ && since_failure_->seconds() > kGraceSeconds) kill_all();
    }
    if (since_failure_) return kExitFailure;
    return stopped_early_ ? kExitInterrupted : 0;
  }

 private:
  void signal_all(int signal) const {
    for (const pid_t child : children_)
      if (child != 0) kill(child, signal);
  }

  void kill_all() {
    killing_ = true;
    signal_all(SIGKILL);
  }

  void interrupt() {
    if (!since_interrupt_) {
      since_interrupt_.emplace();
      say("stopping; press Ctrl-C again to stop without saving");
      signal_all(SIGTERM);
    } else if (since_interrupt_->seconds() > 0.5) {  // wrappers often pass one signal on twice
      kill_all();
    }
  }

  void reap() {
    for (size_t rank = 0; rank < children_.size(); ++rank) {
      int status = 0;
      if (children_[rank] == 0 || waitpid(children_[rank], &status, WNOHANG) <= 0) continue;
      children_[rank] = 0;
      const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
      if (signal == 0 && WEXITSTATUS(status) == 0) continue;
      const bool was_asked = signal == 0 ? WEXITSTATUS(status) == kExitInterrupted
                                         : killing_ || signal == SIGINT || signal == SIGTERM;
      if (was_asked) {
        stopped_early_ = true;
        continue;
      }
      if (signal != 0)
        say("error: rank ", first_rank_ + rank, " was ended by signal ", signal, " (",
            strsignal(signal), ")",
            signal == SIGKILL ? "; perhaps memory ran out" + memory_advice : "");
      if (!since_failure_) since_failure_.emplace();
    }
  }

  size_t first_rank_;
  std::vector<pid_t> children_;  // by rank; 0 once reaped
  std::optional<Stopwatch> since_interrupt_, since_failure_;
  bool killing_ = false;
  bool stopped_early_ = false;
};

}  // namespace

int run_on_ranks(const Hardware& hardware, const std::function<int(Device&)>& body,
                 const std::string& settings) {
  // Blocked signals stay pending, so neither side needs a handler. The ranks inherit the mask.
  const sigset_t blocked = set_of({SIGINT, SIGTERM, SIGCHLD});
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  std::signal(SIGCHLD, SIG_DFL);

  const pid_t parent = getpid();
  const std::string job = concat("train-", parent, "-", std::random_device()());
  const int first = hardware.launcher.rank, count = hardware.is_launched() ? 1 : hardware.ranks;
  Supervisor supervisor(first);
  for (int rank = first; rank < first + count; ++rank) {
    const pid_t child = fork();
    if (child < 0) fail("could not start rank ", rank, ": ", std::strerror(errno));
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(kExitFailure);
      Placement placement{hardware, rank, job, settings, join_seconds()};
      if (hardware.is_gpu())
        placement.hardware.device.index =
            (hardware.is_launched() ? hardware.launcher.local_rank : rank) % hardware.gpus;
      return run_rank(placement, body);
    }
    supervisor.adopt(child);
  }
  return supervisor.wait_for_all();
}

bool stop_requested() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) == 1 || sigismember(&pending, SIGTERM) == 1;
}

void stop_at_once_from_now() {
  const sigset_t stops = set_of({SIGINT, SIGTERM});
  sigprocmask(SIG_UNBLOCK, &stops, nullptr);
}

}  // namespace train
