// Who owns which rows, and where they are cut into bands. Values of one height are cut alike.
#pragma once

#include <map>

#include "vae/graph/graph.hpp"

namespace ht::vae {

// `spatial` consecutive ranks share a sample's rows. Samples are dealt among such teams in rounds.
struct Mesh {
  int size = 1, spatial = 1, rank = 0;
  int64_t samples = 1;
  bool only_rank_0 = false;

  int teams() const { return size / spatial; }
  int64_t rounds() const { return divide_up(samples, teams()); }
  int64_t sample_of(int someone, int64_t round) const {
    return round * teams() + someone / spatial;
  }
};

class Level {
 public:
  struct Piece {
    int part;  // the owner's place in its team
    int64_t turn;
    Range rows;
  };

  // With `is_exact`, bands have just that many rows, and otherwise up to about that many.
  Level(int64_t rows, int parts, int64_t band_rows, bool is_exact);

  int64_t turns() const { return turns_; }
  // Every second rank works upwards, so that neighbours reach their common edge together. Empty
  // where a rank has fewer bands than there are turns.
  Range band(int part, int64_t turn) const;
  // The rows from `rows.first` to the end of its band, or of `rows`.
  Piece first_piece(Range rows) const;

  template <class Visit>
  void for_each_piece(Range rows, const Visit& visit) const {
    while (rows.count > 0) {
      const Piece piece = first_piece(rows);
      visit(piece);
      rows = {piece.rows.end(), rows.count - piece.rows.count};
    }
  }

 private:
  std::vector<Range> parts_;
  int64_t band_rows_, turns_;
};

class Tiling {
 public:
  // Bands of `latent_band` rows at the level that has `latent_rows`, and in proportion elsewhere.
  static Tiling by_rows(const Graph& graph, const Mesh& mesh, int64_t latent_band,
                        int64_t latent_rows);
  // Bands of about `bytes` at every level, or the thinnest that waste no work.
  static Tiling by_bytes(const Graph& graph, const Mesh& mesh, int64_t bytes);

  const Mesh& mesh() const { return mesh_; }
  const Level& of(const Node& node) const { return levels_.at(node.extent.rows); }
  int64_t finest_turns() const { return levels_.rbegin()->second.turns(); }
  int64_t all_turns() const;

 private:
  Mesh mesh_;
  std::map<int64_t, Level> levels_;
};

}  // namespace ht::vae
