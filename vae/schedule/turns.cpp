#include "vae/schedule/turns.hpp"

#include "comm/control/digest.hpp"
#include "kernels/conv/correlation.hpp"

namespace ht::vae {

int64_t Turns::in_a_frame(const Node& node, const Tiling& tiling) {
  return node.role == Role::inlined ? 0 : node.role == Role::pooled ? 1 : tiling.of(node).turns();
}

int64_t Turns::count(const Graph& graph, const Tiling& tiling) {
  int64_t total = 0;
  for (const Node& node : graph.nodes) total += node.extent.frames * in_a_frame(node, tiling);
  return total * tiling.mesh().rounds();
}

Turns::Turns(const Graph& graph, const Tiling& tiling, const Stream& stream)
    : graph_(graph), tiling_(tiling), stream_(stream), firsts_{0} {
  for (const Node& node : graph.nodes)
    firsts_.push_back(static_cast<Turn>(
        firsts_.back() + tiling.mesh().rounds() * node.extent.frames * in_a_frame(node, tiling)));
}

Turn Turns::at(const Place& place) const {
  const int64_t frame = place.round * graph_[place.value].extent.frames + place.frame;
  return static_cast<Turn>(firsts_[place.value] + frame * in_a_frame(place.value) + place.index);
}

Turns::Place Turns::place_of(Turn turn) const {
  const auto value =
      static_cast<Value>(std::ranges::upper_bound(firsts_, turn) - firsts_.begin() - 1);
  Digits digits(turn - firsts_[value]);
  const int64_t index = digits.take(in_a_frame(value));
  const int64_t frame = digits.take(graph_[value].extent.frames);
  return {value, digits.rest(), frame, index};
}

std::vector<Turns::Share> Turns::shares(Turn turn) const {
  const auto [value, round, frame, index] = place_of(turn);
  const Node& node = graph_[value];
  const Mesh& mesh = tiling_.mesh();
  std::vector<Share> all;
  for (int owner = 0; owner < mesh.size; ++owner) {
    const int64_t sample = mesh.sample_of(owner, round);
    const Range rows = node.role == Role::pooled
                           ? Range{0, 1}
                           : tiling_.of(node).band(owner % mesh.spatial, index);
    if (sample >= mesh.samples || rows.count == 0) continue;
    collect(value, {frame, rows}, round, all.emplace_back(Share{owner, sample, {frame, rows}}));
  }
  return all;
}

// Follows the path that a Task takes through inlined values.
void Turns::collect(Value value, Band band, int64_t round, Share& share) const {
  const auto note = [&](auto... facts) {
    ((share.form = add_to_digest(share.form, static_cast<uint64_t>(facts))), ...);
  };
  // An op's scratch may depend on its frame only where its needs do, as at a video's start.
  note(graph_[value].origin, band.rows.count, band.rows.first % kWinogradTile);
  share.work.emplace_back(value, band.rows.count);
  const int first_of_team = share.owner - share.owner % tiling_.mesh().spatial;
  for (const Need& need : graph_.needs(value, band, stream_)) {
    const Value input = graph_[value].inputs[need.input];
    const Node& source = graph_[input];
    const int64_t frame = need.band.frame;
    note(need.input, need.band.rows.count);
    if (source.role == Role::pooled) {
      share.reads.push_back({at({input, round, frame, 0}), share.owner, input, need.band});
      continue;
    }
    tiling_.of(source).for_each_piece(need.band.rows, [&](const Level::Piece& piece) {
      if (source.role == Role::inlined) return collect(input, {frame, piece.rows}, round, share);
      note(piece.rows.count);
      share.reads.push_back({at({input, round, frame, piece.turn}),
                             first_of_team + piece.part,
                             input,
                             {frame, piece.rows}});
    });
  }
}

}  // namespace ht::vae
