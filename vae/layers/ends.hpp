// Where values come from the caller's tensors and go to them.
#pragma once

#include "vae/graph/builder.hpp"
#include "vae/graph/task.hpp"

namespace ht::vae {

Value take_from(Builder& b, End Bindings::*end, const Extent& extent, Role role);
void give_to(Builder& b, End Bindings::*end, Value value);

// Adds each channel's values to `sums`.
void watch(Builder& b, View Bindings::*sums, Value value, Role role);

// Whether a GPU can copy whole bands of an [N,T,H,W,C] tensor on the host.
bool has_dense_rows(const View& end);

}  // namespace ht::vae
