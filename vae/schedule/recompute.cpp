#include "vae/schedule/recompute.hpp"

#include <numeric>

namespace ht::vae {

// Goes through the sweeps, and makes an instance of a node each time that it is computed.
class Recomputer::Trace {
 public:
  struct Instance {
    Value value;
    int born, last;  // sweeps
    int earlier;     // instance of the same value
  };
  // A value that waits from an earlier sweep for this one.
  struct Wait {
    Value value;
    int since, sweep;
  };

  Trace(const Recomputer& owner, const Marks& marks, Graph* rewritten = nullptr)
      : owner_(owner), marks_(marks), rewritten_(rewritten), latest_(owner.graph_.size(), -1) {
    for (const Value target : owner.graph_.targets) {
      const int instance = need(target);
      if (rewritten != nullptr) rewritten->targets.push_back(instance);
      ++sweep_;
    }
  }

  // After each sweep.
  std::vector<double> held() const {
    std::vector<double> bytes(sweep_);
    for (const Instance& each : instances_) {
      bytes[each.born] += owner_.bytes_[each.value];
      bytes[each.last] -= owner_.bytes_[each.value];
    }
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    // The other samples wait between forward and backward.
    const double others =
        static_cast<double>(owner_.rounds_ - 1) * bytes[owner_.graph_.forward_targets - 1];
    for (double& each : bytes) each += others;
    return bytes;
  }

  bool is_there(Value value, int sweep) const {
    int index = latest_[value];
    while (index >= 0 && instances_[index].born > sweep) index = instances_[index].earlier;
    return index >= 0 && instances_[index].last >= sweep;
  }

  std::vector<Wait> waits;
  double seconds = 0;

 private:
  bool serves(int index, Value value) const {
    if (index < 0) return false;
    if (instances_[index].born == sweep_) return true;
    return owner_.graph_[value].role != Role::inlined &&
           !marks_[value * owner_.graph_.targets.size() + sweep_];
  }

  int need(Value value) {
    const Node& node = owner_.graph_[value];
    if (const int index = latest_[value]; serves(index, value)) {
      Instance& instance = instances_[index];
      if (node.role == Role::tiled && instance.last < sweep_)
        waits.push_back({value, instance.last, sweep_});
      instance.last = sweep_;
      return index;
    }
    std::vector<Value> inputs;
    for (const Value input : node.inputs)
      if (const int index = need(input); rewritten_ != nullptr) inputs.push_back(index);
    // An effect that is a target has just been set off by its anchor.
    if (node.role == Role::effect && latest_[value] >= 0) return latest_[value];
    if (rewritten_ != nullptr)
      rewritten_->nodes.push_back({node.role, node.extent, std::move(inputs), node.op, value});
    const int index = static_cast<int>(instances_.size()), earlier = latest_[value];
    instances_.push_back({value, sweep_, sweep_, earlier});
    latest_[value] = index;
    seconds += owner_.seconds_[value];
    if (earlier < 0)
      for (const Value effect : owner_.effects_[value]) need(effect);
    return index;
  }

  const Recomputer& owner_;
  const Marks& marks_;
  Graph* rewritten_;
  std::vector<Instance> instances_;
  std::vector<int> latest_;
  int sweep_ = 0;
};

class Recomputer::Search {
 public:
  Search(const Recomputer& owner, double budget, double price)
      : owner_(owner), budget_(budget), price_(price), marks_(owner.none()), now_(score(marks_)) {
    most_seconds_ = kMostSlowdown * now_.seconds;
  }

  Marks run() {
    while (now_.excess > 0 && take_best_moves()) {
    }
    drop_idle_marks();
    return marks_;
  }

 private:
  static constexpr double kMostSlowdown = 8;

  struct Score {
    double excess, seconds;
  };
  struct Move {
    std::vector<size_t> marks;
    double worth;  // bytes saved a second
  };

  Score score(const Marks& marks) const {
    const Trace trace(owner_, marks);
    double excess = 0;
    for (const double bytes : trace.held()) excess += std::max(bytes - budget_, 0.0);
    return {excess, trace.seconds};
  }

  Marks with(const Move& move) const {
    Marks marks = marks_;
    for (const size_t mark : move.marks) marks[mark] = true;
    return marks;
  }

  double worth_of(Score then) const {
    const double saved = now_.excess - then.excess, cost = then.seconds - now_.seconds;
    if (saved < 1 || cost > saved * price_ || then.seconds > most_seconds_) return 0;
    return saved / std::max(cost, 1e-12);
  }

  size_t mark_of(Value value, int sweep) const {
    return value * owner_.graph_.targets.size() + sweep;
  }

  // Also those ancestors that would otherwise have to be kept for it.
  void mark_ancestors(const Trace& trace, Value value, int sweep,
                      std::vector<size_t>& marks) const {
    for (const Value input : owner_.graph_[value].inputs) {
      const Role role = owner_.graph_[input].role;
      if (role == Role::pooled) continue;
      if (role == Role::tiled) {
        if (trace.is_there(input, sweep) || std::ranges::count(marks, mark_of(input, sweep)) > 0)
          continue;
        marks.push_back(mark_of(input, sweep));
      }
      mark_ancestors(trace, input, sweep, marks);
    }
  }

  std::vector<Move> list_moves() const {
    const Trace trace(owner_, marks_);
    const std::vector<double> held = trace.held();
    std::vector<Move> moves;
    const auto offer = [&](Move move) {
      move.worth = worth_of(score(with(move)));
      if (move.worth > 0) moves.push_back(std::move(move));
    };
    for (const auto& [value, since, sweep] : trace.waits) {
      if (*std::max_element(&held[since], &held[sweep]) <= budget_) continue;
      Move move{{mark_of(value, sweep)}};
      offer(move);
      mark_ancestors(trace, value, sweep, move.marks);
      if (move.marks.size() > 1) offer(move);
    }
    std::ranges::stable_sort(moves, std::greater{}, &Move::worth);
    return moves;
  }

  // Several at once, while they stay nearly as good as the best was.
  bool take_best_moves() {
    const std::vector<Move> moves = list_moves();
    for (const Move& move : moves) {
      const double least = moves.front().worth / 2;
      if (move.worth < least || now_.excess == 0) break;
      Marks marks = with(move);
      const Score then = score(marks);
      if (worth_of(then) < least) continue;
      marks_ = std::move(marks);
      now_ = then;
    }
    return !moves.empty();
  }

  void drop_idle_marks() {
    for (auto&& mark : marks_) {
      if (!mark) continue;
      mark = false;
      const Score then = score(marks_);
      if (then.excess <= now_.excess && then.seconds <= now_.seconds)
        now_ = then;
      else
        mark = true;
    }
  }

  const Recomputer& owner_;
  double budget_, price_, most_seconds_;
  Marks marks_;
  Score now_;
};

Recomputer::Recomputer(const Graph& graph, const Mesh& mesh, const Machine& machine)
    : graph_(graph), rounds_(mesh.rounds()), effects_(graph.nodes.size()) {
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    const int64_t rows = node.extent.frames * divide_up(node.extent.rows, mesh.spatial);
    bytes_.push_back(node.role == Role::tiled ? static_cast<double>(rows * node.extent.row_bytes())
                                              : 0);
    seconds_.push_back(static_cast<double>(rows) * machine.seconds_a_row(node));
    if (node.role == Role::effect) effects_[graph.anchor(value)].push_back(value);
  }
}

double Recomputer::held(const Marks& marks) const {
  return std::ranges::max(Trace(*this, marks).held());
}

Recomputer::Marks Recomputer::choose(double budget, double price) const {
  return Search(*this, budget, price).run();
}

Graph Recomputer::rewrite(const Marks& marks) const {
  Graph rewritten{.forward_targets = graph_.forward_targets};
  const Trace trace(*this, marks, &rewritten);
  return rewritten;
}

}  // namespace ht::vae
