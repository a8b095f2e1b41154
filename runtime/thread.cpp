#include "runtime/thread.hpp"

#include <pthread.h>

#include <csignal>
#include <memory>
#include <system_error>

#include "runtime/error.hpp"

namespace ht {

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const auto unblock = [](const sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(unblock)> at_the_end(&previous, unblock);
  try {
    std::thread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    fail(HT_SYSTEM, "could not start a thread: ", error.what());
  }
}

}  // namespace ht
