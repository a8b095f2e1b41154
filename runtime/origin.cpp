#include "runtime/origin.hpp"

#include <pthread.h>

namespace ht {
namespace {

// Written only in a new child, which has one thread.
uint32_t forks = 0;

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

}  // namespace

Origin::Origin() : forks_(forks) {}

bool Origin::is_inherited() const { return forks_.value_or(forks) != forks; }

}  // namespace ht
