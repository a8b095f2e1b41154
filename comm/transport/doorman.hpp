// Passes an open file from rank 0 to the other ranks of its host, through a Unix socket whose
// random name only they are told. Rank 0 calls the first of these, and the rest the second.
#pragma once

#include "comm/control/file_descriptor.hpp"
#include "comm/control/lifeline.hpp"

namespace ht {

void hand_to_all(const FileDescriptor& file, Lifeline& lifeline);
FileDescriptor fetch_from_doorman(Lifeline& lifeline);

}  // namespace ht
