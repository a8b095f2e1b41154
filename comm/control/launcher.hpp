#pragma once

#include "halotile/group.h"

namespace ht {

ht_launcher_info read_launcher();

}  // namespace ht
