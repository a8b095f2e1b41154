// cp.async.bulk and cp.reduce.async.bulk, with and without a tensor map.
#pragma once

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

void decode_bulk_copy(Decoder& d);

}  // namespace gpusim
