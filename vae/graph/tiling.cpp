#include "vae/graph/tiling.hpp"

#include "kernels/conv/correlation.hpp"

namespace ht::vae {
namespace {

// A cut inside one of Winograd's tiles has it computed on both sides.
constexpr int64_t kRowUnit = kWinogradTile;

std::map<int64_t, int64_t> widest_row_by_height(const Graph& graph) {
  std::map<int64_t, int64_t> widest;
  for (const Node& node : graph.nodes)
    if (node.role != Role::pooled)
      widest[node.extent.rows] = std::max(widest[node.extent.rows], node.extent.row_bytes());
  return widest;
}

}  // namespace

Level::Level(int64_t rows, int parts, int64_t band_rows, bool is_exact) {
  const int64_t unit = rows >= 2 * kRowUnit * parts ? kRowUnit : 1;
  for (int part = 0; part < parts; ++part) {
    const Range units = even_part(divide_up(rows, unit), parts, part);
    const int64_t first = std::min(units.first * unit, rows);
    parts_.push_back({first, std::min(units.end() * unit, rows) - first});
  }
  const int64_t longest = parts_.front().count;
  band_rows_ = is_exact
                   ? band_rows
                   : Blocks::balanced(
                         longest, std::max(band_rows / kRowUnit, int64_t{1}) * kRowUnit, kRowUnit)
                         .size;
  turns_ = divide_up(longest, band_rows_);
}

Range Level::band(int part, int64_t turn) const {
  const Blocks bands{parts_[part].count, band_rows_};
  if (turn >= bands.count()) return {};
  const Range rows = bands[part % 2 == 0 ? turn : bands.count() - 1 - turn];
  return {parts_[part].first + rows.first, rows.count};
}

Level::Piece Level::first_piece(Range rows) const {
  const auto owner = std::ranges::upper_bound(parts_, rows.first, {}, &Range::end);
  const int part = static_cast<int>(owner - parts_.begin());
  const Blocks bands{owner->count, band_rows_};
  const int64_t index = (rows.first - owner->first) / band_rows_;
  return {part,
          part % 2 == 0 ? index : bands.count() - 1 - index,
          {rows.first, std::min(rows.end(), owner->first + bands[index].end()) - rows.first}};
}

Tiling Tiling::by_rows(const Graph& graph, const Mesh& mesh, int64_t latent_band,
                       int64_t latent_rows) {
  Tiling tiling;
  tiling.mesh_ = mesh;
  for (const auto& [rows, widest] : widest_row_by_height(graph))
    tiling.levels_.try_emplace(rows, rows, mesh.spatial,
                               std::min(latent_band, latent_rows) * (rows / latent_rows), true);
  return tiling;
}

Tiling Tiling::by_bytes(const Graph& graph, const Mesh& mesh, int64_t bytes) {
  Tiling tiling;
  tiling.mesh_ = mesh;
  for (const auto& [rows, widest] : widest_row_by_height(graph))
    tiling.levels_.try_emplace(rows, rows, mesh.spatial, bytes / widest, false);
  return tiling;
}

int64_t Tiling::all_turns() const {
  int64_t turns = 0;
  for (const auto& [rows, level] : levels_) turns += level.turns();
  return turns;
}

}  // namespace ht::vae
