// What each lane of a warp knows to have happened, and how synchronisation passes that on.
#pragma once

#include "tests/gpusim/memory/region.hpp"

namespace gpusim {

// A warp's agents are its lanes, and then the warp as one.
constexpr uint32_t kAgentsPerWarp = kLanes + 1;

// What a release left at an address in global or shared memory.
struct Released {
  Knowledge to_device, to_cluster;
  uint32_t cluster = 0;
};

class WarpOrder {
 public:
  WarpOrder(uint32_t cluster, uint32_t first_agent);

  Accessor accessor(int lane, uint32_t statement) const {
    const View* view = views_.data();
    while (!has(view->lanes, lane)) ++view;
    const uint32_t agent = first_agent_ + lane;
    return {{.time = time_, .cluster = cluster_, .agent = agent, .statement = statement},
            first_agent_ + kLanes,
            agent,
            &view->knows};
  }

  void release(Mask lanes, Knowledge& into);
  void acquire(Mask lanes, const Knowledge& from);
  // The lanes learn all that any of them knows.
  void meet(Mask lanes);
  void learn(uint32_t agent, uint32_t time);
  void fence_proxy(Mask lanes, bool shared);

  // A fence releases through later atomic writes, and acquires from earlier atomic reads.
  void fence(Mask lanes, Atomicity scope);
  bool has_fenced() const { return has_fenced_; }
  void release_last_fence(int lane, Knowledge& into, Atomicity scope) const;
  void write_atomically(int lane, Released& at, Atomicity scope, bool releases);
  void read_atomically(int lane, const Released& at, Atomicity scope, bool acquires);

 private:
  struct Fences {
    Knowledge before_any, before_device_wide;  // the latest fence
    Knowledge read_in_cluster, read_on_device;
  };
  // Lanes that know the same.
  struct View {
    Mask lanes;
    Knowledge knows;
    std::shared_ptr<const Fences> fences;
  };

  template <class Change>
  void change(Mask lanes, const Change& change);
  Fences fences_of(const View& view) const;
  void add_own_past(Mask lanes, Clock& to) const;

  uint32_t cluster_, first_agent_, time_ = 1;
  bool has_fenced_ = false;
  std::vector<View> views_;
};

}  // namespace gpusim
