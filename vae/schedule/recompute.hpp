// Chooses which values are dropped and computed again.
//
// Each target is a sweep over the image, within which bands come and go. What a later sweep needs
// is held whole in between, and that is what a mark avoids: it has the value made anew in the sweep
// that reads it.
#pragma once

#include "vae/graph/tiling.hpp"
#include "vae/schedule/machine.hpp"

namespace ht::vae {

class Recomputer {
 public:
  using Marks = std::vector<bool>;  // by value, then by sweep

  Recomputer(const Graph& graph, const Mesh& mesh, const Machine& machine);

  Marks none() const { return Marks(graph_.nodes.size() * graph_.targets.size()); }
  // The most that a rank holds between two sweeps.
  double held(const Marks& marks) const;
  // Greedily, the marks that save the most above `budget` for their time. None costs more than
  // `price` seconds for each byte that it saves.
  Marks choose(double budget, double price) const;
  Graph rewrite(const Marks& marks) const;

 private:
  class Trace;
  class Search;

  const Graph& graph_;
  int64_t rounds_;
  std::vector<double> bytes_, seconds_;
  std::vector<std::vector<Value>> effects_;  // by anchor
};

}  // namespace ht::vae
