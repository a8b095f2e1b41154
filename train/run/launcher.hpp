// Starts the ranks as processes, and sees that none outlives the job.
#pragma once

#include <functional>

#include "train/device/device.hpp"

namespace train {

constexpr int kExitFailure = 1;
constexpr int kExitInterrupted = 130;

// Runs `body` in a forked process for each rank, or for just this one if a launcher has started the
// others, and returns the exit status. The caller must have no other threads. As with fork, each
// rank returns from this too, with its own status.
int run_on_ranks(const Hardware& hardware, const std::function<int(Device&)>& body,
                 const std::string& settings = "");

// Within a rank, Ctrl-C and SIGTERM wait until it asks for them,
bool stop_requested();
// or until it has nothing left to lose.
void stop_at_once_from_now();

}  // namespace train
