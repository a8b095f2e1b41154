// This program's operator new and posix_memalign, which the library takes too.
#pragma once

#include <cstdint>

namespace ht::test {

// Makes the nth allocation from now fail, on whichever thread. 0 means none.
void fail_allocation(int64_t nth);
// Whether it came to that.
bool stop_failing();

// Blocks from operator new. LeakSanitizer watches the rest.
int64_t live_blocks();

// Spares a thread that is not on trial.
void never_fail_this_thread();

}  // namespace ht::test
