#include "tests/gpusim/machine/warp_order.hpp"

#include <algorithm>
#include <utility>

namespace gpusim {

WarpOrder::WarpOrder(uint32_t cluster, uint32_t first_agent)
    : cluster_(cluster), first_agent_(first_agent), views_{{kAllLanes, Knowledge(cluster)}} {}

template <class Change>
void WarpOrder::change(Mask lanes, const Change& change) {
  for (size_t i = 0, count = views_.size(); i < count; ++i) {
    if ((views_[i].lanes & lanes) == 0) continue;
    if (const Mask others = views_[i].lanes & ~lanes; others != 0) {
      views_.push_back(views_[i]);
      views_.back().lanes = others;
      views_[i].lanes &= lanes;
    }
    change(views_[i]);
  }
}

void WarpOrder::add_own_past(Mask lanes, Clock& to) const {
  to.advance(first_agent_, lanes | 1ULL << kLanes, time_);
}

void WarpOrder::release(Mask lanes, Knowledge& into) {
  for (const View& view : views_)
    if ((view.lanes & lanes) != 0) into.join(view.knows);
  add_own_past(lanes, into.seen);
  ++time_;
}

void WarpOrder::acquire(Mask lanes, const Knowledge& from) {
  change(lanes, [&](View& view) { view.knows.join(from); });
}

void WarpOrder::meet(Mask lanes) {
  Knowledge together(cluster_);
  release(lanes, together);
  change(lanes, [&](View& view) { view.knows = together; });
  // Lanes that have fenced apart stay apart.
  for (size_t i = 0; i < views_.size(); ++i) {
    for (size_t j = views_.size() - 1; j > i; --j) {
      const bool both_met = (views_[i].lanes & lanes) != 0 && (views_[j].lanes & lanes) != 0;
      if (!both_met || views_[i].fences != views_[j].fences) continue;
      views_[i].lanes |= views_[j].lanes;
      views_.erase(views_.begin() + static_cast<ptrdiff_t>(j));
    }
  }
}

void WarpOrder::learn(uint32_t agent, uint32_t time) {
  for (View& view : views_) view.knows.seen.advance(agent, 1, time);
}

void WarpOrder::fence_proxy(Mask lanes, bool shared) {
  change(lanes, [&](View& view) {
    Clock& proxied = view.knows.proxied[shared ? 1 : 0];
    proxied.join(view.knows.seen);
    add_own_past(view.lanes, proxied);
  });
  ++time_;
}

WarpOrder::Fences WarpOrder::fences_of(const View& view) const {
  const Knowledge none(cluster_);
  return view.fences ? *view.fences : Fences{none, none, none, none};
}

void WarpOrder::fence(Mask lanes, Atomicity scope) {
  change(lanes, [&](View& view) {
    Fences fences = fences_of(view);
    view.knows.join(fences.read_in_cluster);
    if (scope == Atomicity::device) view.knows.join(fences.read_on_device);
    fences.before_any = view.knows;
    add_own_past(view.lanes, fences.before_any.seen);
    if (scope == Atomicity::device) fences.before_device_wide = fences.before_any;
    view.fences = std::make_shared<Fences>(std::move(fences));
  });
  ++time_;
  has_fenced_ = true;
}

void WarpOrder::release_last_fence(int lane, Knowledge& into, Atomicity scope) const {
  for (const View& view : views_) {
    if (!has(view.lanes, lane) || !view.fences) continue;
    into.join(scope == Atomicity::device ? view.fences->before_device_wide
                                         : view.fences->before_any);
  }
}

void WarpOrder::write_atomically(int lane, Released& at, Atomicity scope, bool releases) {
  if (std::exchange(at.cluster, cluster_) != cluster_) at.to_cluster = Knowledge(cluster_);
  if (releases) release(1U << lane, at.to_cluster);
  release_last_fence(lane, at.to_cluster, Atomicity::cluster);
  if (scope != Atomicity::device) return;
  if (releases) at.to_device.join(at.to_cluster);
  release_last_fence(lane, at.to_device, scope);
}

void WarpOrder::read_atomically(int lane, const Released& at, Atomicity scope, bool acquires) {
  change(1U << lane, [&](View& view) {
    Fences fences = fences_of(view);
    if (at.cluster == cluster_)
      (acquires ? view.knows : fences.read_in_cluster).join(at.to_cluster);
    if (scope == Atomicity::device)
      (acquires ? view.knows : fences.read_on_device).join(at.to_device);
    if (!acquires) view.fences = std::make_shared<Fences>(std::move(fences));
  });
}

}  // namespace gpusim
