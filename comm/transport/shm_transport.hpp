#pragma once

#include <memory>

#include "comm/transport/transport.hpp"

namespace ht {

// Collective.
std::unique_ptr<Transport> make_shm_transport(Lifeline& lifeline);

}  // namespace ht
