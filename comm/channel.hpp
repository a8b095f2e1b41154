// What a call works with once its turn has come: the same few steps on every device and transport.
// Ranks here are the group's.
#pragma once

#include "comm/control/call.hpp"
#include "comm/transport/transport.hpp"
#include "kernels/fold/fold.hpp"

namespace ht {

// A transport, and the memory in which the terms of a reduction arrive.
struct Lane {
  std::unique_ptr<Transport> transport;
  Bytes inbox;
};

class Channel {
 public:
  struct Setting {
    const Party& party;
    int rank;
    const Lane& lane;
    const Turn& turn;
    Cpu cpu;
    bool is_whole_job, is_inexact;
  };
  explicit Channel(const Setting& setting) : in_(setting) {}

  int rank() const { return in_.rank; }
  int size() const { return static_cast<int>(in_.party.ranks.size()); }
  Bytes inbox() const { return in_.lane.inbox; }

  // These two add to the next exchange, unless there are no bytes.
  void send(int peer, Bytes bytes) { add(traffic_.sends, peer, bytes); }
  void receive(int peer, Bytes bytes) { add(traffic_.receives, peer, bytes); }
  void exchange();
  // With these parcels too, whose peers are the group's.
  void exchange(const Traffic& more);
  // Does an empty one if there has been none, so that the ranks still meet.
  void finish();

  void copy(Bytes from, std::byte* to) const;
  void fold(const Fold& op) const;

  bool try_gather(std::span<const Split> splits);
  bool try_inexact_reduce(std::span<const Split> splits, ht_reduction reduction, bool to_all);

 private:
  void add(std::vector<Parcel>& parcels, int peer, Bytes bytes) const {
    if (!bytes.empty()) parcels.push_back({static_cast<int>(in_.party.ranks[peer]), bytes});
  }

  Setting in_;
  Traffic traffic_;
  bool has_exchanged_ = false;
};

}  // namespace ht
