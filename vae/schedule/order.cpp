#include "vae/schedule/order.hpp"

#include <tuple>

#include "comm/control/digest.hpp"
#include "vae/schedule/turns.hpp"

namespace ht::vae {
namespace {

Range hull(Range a, Range b) {
  if (a.count == 0) return b;
  const int64_t first = std::min(a.first, b.first);
  return {first, std::max(a.end(), b.end()) - first};
}

// Makes this rank's steps from the turns, as they come.
class Scribe {
 public:
  Scribe(Ordering& ordering, const Graph& graph, const Tiling& tiling, Turn turns)
      : ordering_(ordering),
        graph_(graph),
        mesh_(tiling.mesh()),
        bench_(graph, tiling, ordering.rehearsal, ordering.stream, nullptr, {nowhere(), 0}),
        own_tiles_(turns, -1),
        deadlines_(turns, kNever) {}

  void take(Turn turn, Value value, const std::vector<Turns::Share>& shares) {
    const Node& node = graph_[value];
    const bool is_for_all = node.role == Role::shared || node.role == Role::result;
    const int everyone = node.role == Role::result && mesh_.only_rank_0 ? 1 : mesh_.size;
    double work = 0;
    for (const Turns::Share& share : shares) {
      work += static_cast<double>(share.band.rows.count * node.extent.columns) *
              (node.op->multiply_adds + static_cast<double>(node.extent.channels));
      const Range workers = is_for_all ? Range{0, everyone} : Range{share.owner, 1};
      for (auto worker = static_cast<int>(workers.first); worker < workers.end(); ++worker)
        worker == mesh_.rank ? add_own(turn, value, share) : serve(worker, share);
    }
    taken_.push_back({turn, value, computed_.size(), work});
    steps_.digest = add_to_digest(steps_.digest, turn);
  }

  void end_part() { part_ends_.push_back(taken_.size()); }

  // The parts are the check of the input, forward, and perhaps backward.
  Steps finish() {
    for (size_t part = 0; part < part_ends_.size(); ++part) {
      const size_t first = part == 0 ? 0 : part_ends_[part - 1];
      add_part(std::span(taken_).subspan(first, part_ends_[part] - first), part > 0);
      if (part == 1) steps_.forward_count = steps_.all.size();
    }
    for (Tile& tile : steps_.tiles)
      tile.bytes =
          round_up(tile.band.rows.count * graph_[tile.value].extent.row_bytes(), kTileAlignment);
    return std::move(steps_);
  }

 private:
  static constexpr size_t kNever = SIZE_MAX;

  struct Taken {
    Turn turn;
    Value value;
    size_t steps_end;
    double work;  // of all ranks
  };

  int32_t add_tile(Value value, Band band) {
    steps_.tiles.push_back({value, band});
    return static_cast<int32_t>(steps_.tiles.size() - 1);
  }

  void send_by_now(Turn turn) { deadlines_[turn] = std::min(deadlines_[turn], taken_.size()); }

  int32_t tile_for(const Turns::Read& read) {
    if (read.owner == mesh_.rank) return own_tiles_[read.turn];
    send_by_now(read.turn);
    const auto [entry, is_new] = received_.try_emplace({read.turn, read.owner});
    if (is_new) entry->second = add_tile(read.value, read.band);
    Range& rows = steps_.tiles[entry->second].band.rows;
    rows = hull(rows, read.band.rows);
    return entry->second;
  }

  void serve(int worker, const Turns::Share& share) {
    for (const Turns::Read& read : share.reads) {
      if (read.owner != worker) send_by_now(read.turn);
      if (read.owner != mesh_.rank) continue;
      Range& rows = sent_[{read.turn, worker}];
      rows = hull(rows, read.band.rows);
    }
  }

  void add_own(Turn turn, Value value, const Turns::Share& share) {
    std::vector<int32_t> tiles;
    tiles.reserve(share.reads.size());
    for (const Turns::Read& read : share.reads) tiles.push_back(tile_for(read));
    std::ranges::sort(tiles);
    tiles.erase(std::ranges::unique(tiles).begin(), tiles.end());

    Step step{Step::Kind::compute, value, share.sample, share.band, {std::ssize(steps_.uses)}};
    for (const int32_t tile : tiles) steps_.uses.push_back({tile});
    if (is_stored(graph_[value].role))
      steps_.uses.push_back({own_tiles_[turn] = add_tile(value, share.band), true});
    step.uses.count = std::ssize(steps_.uses) - step.uses.first;
    for (const auto& [each, rows] : share.work) {
      const Node& node = graph_[each];
      step.seconds += ordering_.machine.seconds(node, rows);
      steps_.multiply_adds +=
          node.op->multiply_adds * static_cast<double>(rows * node.extent.columns);
    }
    steps_.seconds += step.seconds;
    steps_.scratch_bytes = std::max(steps_.scratch_bytes, scratch_for(value, share));
    computed_.push_back(step);
  }

  int64_t scratch_for(Value value, const Turns::Share& share) {
    const auto known = ordering_.scratch_by_form.find(share.form);
    if (known != ordering_.scratch_by_form.end()) return known->second;
    const auto imagine = [&](Value stored, Band band) {
      return band_view(nowhere(), graph_[stored].extent, band.rows.count);
    };
    const View y = is_stored(graph_[value].role) ? imagine(value, share.band) : View{};
    return ordering_.scratch_by_form[share.form] =
               bench_.compute(value, share.sample, share.band, y, imagine);
  }

  // Each exchange makes the ranks wait for the slowest, so rows go together and as late as they
  // can. Only a few whole bands may wait, since they hold memory; statistics are too small to
  // count.
  bool must_exchange_before(size_t next) const {
    constexpr int kMostBands = 2;
    constexpr size_t kMostTurns = 64;
    const auto is_due = [&](const Taken* each) { return deadlines_[each->turn] <= next; };
    const auto is_band = [&](const Taken* each) { return graph_[each->value].extent.columns > 1; };
    return unsent_.size() >= kMostTurns || std::ranges::any_of(unsent_, is_due) ||
           std::ranges::count_if(unsent_, is_band) >= kMostBands;
  }

  void add_exchange() {
    if (unsent_.empty()) return;
    const int64_t first = std::ssize(steps_.uses);
    for (const Taken* taken : unsent_) {
      const auto of_turn = [&](const auto& map) {
        return std::ranges::subrange(map.lower_bound({taken->turn, 0}),
                                     map.lower_bound({taken->turn + 1, 0}));
      };
      for (const auto& [key, rows] : of_turn(sent_))
        steps_.uses.push_back({own_tiles_[taken->turn], false, key.second, rows});
      for (const auto& [key, tile] : of_turn(received_))
        steps_.uses.push_back({tile, true, key.second, steps_.tiles[tile].band.rows});
    }
    steps_.all.push_back({.kind = Step::Kind::exchange,
                          .value = unsent_.back()->value,
                          .uses = {first, std::ssize(steps_.uses) - first}});
    unsent_.clear();
  }

  // A checkpoint makes the host and all ranks wait, so there are only as many as the work can hide.
  void add_part(std::span<const Taken> turns, bool counts) {
    constexpr double kFewest = 4, kMost = 99;
    const double least_work = mesh_.size * (ordering_.stream.is_gpu() ? 5e12 : 1e11);
    double total = 0, done = 0, reported = 0;
    for (const Taken& taken : turns) total += taken.work;
    const double interval = total / std::clamp(total / least_work, kFewest, kMost);
    for (const Taken& taken : turns) {
      if (must_exchange_before(&taken - taken_.data())) add_exchange();
      while (written_ < taken.steps_end) steps_.all.push_back(computed_[written_++]);
      if (deadlines_[taken.turn] != kNever) unsent_.push_back(&taken);
      done += taken.work;
      if (!counts || done - reported < interval || &taken == &turns.back()) continue;
      steps_.all.push_back({.kind = Step::Kind::checkpoint, .done = done / total});
      reported = done;
    }
    add_exchange();
    steps_.all.push_back({.kind = Step::Kind::checkpoint, .done = counts ? 1.0 : 0.0});
  }

  Ordering& ordering_;
  const Graph& graph_;
  const Mesh& mesh_;
  Workbench bench_;
  Steps steps_;
  std::vector<Step> computed_;
  std::vector<Taken> taken_;
  std::vector<size_t> part_ends_;
  size_t written_ = 0;
  std::vector<int32_t> own_tiles_;
  // By turn: the first among those taken that reads it on another rank than its own.
  std::vector<size_t> deadlines_;
  std::vector<const Taken*> unsent_;
  // By turn and peer.
  std::map<std::pair<Turn, int>, Range> sent_;
  std::map<std::pair<Turn, int>, int32_t> received_;
};

class Puller {
 public:
  Puller(const Graph& graph, const Turns& turns, Scribe& scribe)
      : graph_(graph),
        turns_(turns),
        scribe_(scribe),
        is_done_(turns.count()),
        awaited_(turns.count()) {
    for (Turn turn = 0; turn < turns.count(); ++turn) {
      const Value value = turns.place_of(turn).value;
      if (graph[value].role != Role::effect) continue;
      const Value anchor = graph.anchor(value);
      for (const auto& [input, source] : sources(turns.shares(turn))) {
        if (input != anchor) continue;
        effects_.emplace_back(source, turn);
        ++awaited_[turn];
      }
    }
    std::ranges::sort(effects_);
  }

  void pull(Turn turn) {
    if (is_done_[turn]) return;
    const std::vector<Turns::Share> shares = turns_.shares(turn);
    for (const auto& [input, source] : sources(shares)) pull(source);
    if (is_done_[turn]) return;  // an effect, which its anchor has set off
    is_done_[turn] = true;
    scribe_.take(turn, turns_.place_of(turn).value, shares);
    for (const auto& [anchor, effect] : std::ranges::equal_range(effects_, turn, {}, &Link::first))
      if (--awaited_[effect] == 0) pull(effect);
  }

 private:
  using Link = std::pair<Turn, Turn>;

  // The deepest come first, so that little waits while they are made.
  std::vector<std::pair<Value, Turn>> sources(const std::vector<Turns::Share>& shares) const {
    std::vector<std::pair<Value, Turn>> all;
    for (const Turns::Share& share : shares)
      for (const Turns::Read& read : share.reads) all.emplace_back(read.value, read.turn);
    std::ranges::sort(all, {}, [&](const auto& each) {
      return std::pair{-graph_[each.first].origin, each.second};
    });
    all.erase(std::ranges::unique(all).begin(), all.end());
    return all;
  }

  const Graph& graph_;
  const Turns& turns_;
  Scribe& scribe_;
  std::vector<bool> is_done_;
  std::vector<int32_t> awaited_;
  std::vector<Link> effects_;  // an anchor's turn, and an effect's that waits for it
};

}  // namespace

Steps Ordering::steps_for(const Graph& graph, const Tiling& tiling, int64_t chunk) {
  const Turns turns(graph, tiling, stream);
  Scribe scribe(*this, graph, tiling, turns.count());
  Puller puller(graph, turns, scribe);

  // Backward goes through time from the end.
  const auto sweep = [&](Value target, int64_t round, bool is_backward) {
    const int64_t frames = graph[target].extent.frames;
    const auto chunk_of = [&](int64_t frame) {
      return divide_up(frame * (latent_frames - 1), std::max<int64_t>(frames - 1, 1)) / chunk;
    };
    const auto frame_at = [&](int64_t place) { return is_backward ? frames - 1 - place : place; };
    for (int64_t first = 0, end = 0; first < frames; first = end) {
      while (end < frames && chunk_of(frame_at(end)) == chunk_of(frame_at(first))) ++end;
      for (int64_t index = 0; index < turns.in_a_frame(target); ++index)
        for (int64_t place = first; place < end; ++place)
          puller.pull(turns.at({target, round, frame_at(place), index}));
    }
  };
  const auto add_part = [&](size_t first, size_t end) {
    for (int64_t round = 0; round < tiling.mesh().rounds(); ++round)
      for (size_t target = first; target < end; ++target)
        sweep(graph.targets[target], round, first >= graph.forward_targets);
    scribe.end_part();
  };
  add_part(0, 1);
  add_part(1, graph.forward_targets);
  if (graph.has_backward()) add_part(graph.forward_targets, graph.targets.size());
  return scribe.finish();
}

}  // namespace ht::vae
