// The work of all ranks, in units that they take together: in one turn, each computes its own band
// of the same frame of the same node.
#pragma once

#include "vae/graph/tiling.hpp"

namespace ht::vae {

// A turn's number.
using Turn = int32_t;

class Turns {
 public:
  struct Place {
    Value value;
    int64_t round, frame, index;
  };
  // Some stored rows, and the rank that computes them.
  struct Read {
    Turn turn;
    int owner;
    Value value;
    Band band;
  };
  // One rank's band in a turn.
  struct Share {
    int owner;
    int64_t sample;
    Band band;
    std::vector<Read> reads;
    std::vector<std::pair<Value, int64_t>> work;  // the nodes that run, with their rows
    uint64_t form = 0;                            // shares of one form take the same scratch memory
  };

  Turns(const Graph& graph, const Tiling& tiling, const Stream& stream);

  static int64_t count(const Graph& graph, const Tiling& tiling);
  Turn count() const { return firsts_.back(); }
  int64_t in_a_frame(Value value) const { return in_a_frame(graph_[value], tiling_); }

  Turn at(const Place& place) const;
  Place place_of(Turn turn) const;
  std::vector<Share> shares(Turn turn) const;

 private:
  static int64_t in_a_frame(const Node& node, const Tiling& tiling);
  void collect(Value value, Band band, int64_t round, Share& share) const;

  const Graph& graph_;
  const Tiling& tiling_;
  const Stream& stream_;
  std::vector<Turn> firsts_;  // by value
};

}  // namespace ht::vae
