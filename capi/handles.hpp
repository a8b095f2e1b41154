#pragma once

#include "capi/boundary.hpp"
#include "comm/group.hpp"

struct ht_group : ht::Group {
  using Group::Group;
  ht::Origin origin;
};
