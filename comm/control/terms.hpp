// A checked ht_group_desc: how a rank joins its job, and on what terms.
#pragma once

#include "comm/control/socket.hpp"
#include "halotile/group.h"

namespace ht {

struct Limits {
  double join, heartbeat, warning, late;  // seconds
};

struct Terms {
  explicit Terms(const ht_group_desc& desc);

  int rank, size;
  Endpoint endpoint;
  std::string token;
  std::string settings;  // the user's lines, and those of ours on which ranks must agree
  Limits limits{};
};

}  // namespace ht
