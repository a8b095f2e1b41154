#pragma once

#include <memory>

#include "comm/liveness.hpp"
#include "comm/transport.hpp"

namespace ht {

std::unique_ptr<Transport> make_shm_transport(const Segment& segment, Liveness& liveness, int rank,
                                              double late_seconds);

}  // namespace ht
