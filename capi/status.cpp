#include <cstdio>

#include "capi/boundary.hpp"

namespace {
thread_local char last_error[1024];
}

ht_status ht::report(const char* entry, ht_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s: %s", entry, message);
  return status;
}

const char* ht_last_error() { return last_error; }

const char* ht_version() { return HT_VERSION; }
