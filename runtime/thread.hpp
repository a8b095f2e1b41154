#pragma once

#include <functional>
#include <thread>

namespace ht {

// Starts a named thread that takes no asynchronous signals: those belong to the host program.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace ht
