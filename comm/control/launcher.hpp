#pragma once

#include "halotile/group.h"

namespace ht {

ht_launcher read_launcher();

}  // namespace ht
