#include "vae/schedule/planner.hpp"

#include <cmath>
#include <utility>

#include "vae/schedule/order.hpp"
#include "vae/schedule/recompute.hpp"
#include "vae/schedule/turns.hpp"

namespace ht::vae {
namespace {

// A schedule takes a few seconds to weigh for each million turns.
constexpr int64_t kCheapTurns = 1 << 14, kUsualTurns = 1 << 18, kTurnsAFrame = 1 << 12,
                  kMostTurns = 1 << 24;

std::string amount(int64_t bytes) {
  constexpr int64_t kMiB = 1 << 20;
  return bytes < kMiB ? concat(bytes, " bytes")
                      : concat(bytes, " bytes (", divide_up(bytes, kMiB), " MiB)");
}

// The most of any rank, so that all judge alike.
struct Figures {
  int64_t memory, spill, unspilled_memory, untiled_memory;
  double seconds, compute_seconds;
};

struct Candidate {
  Schedule schedule;
  Figures figures;
};

class Planner {
 public:
  Planner(const Pass& pass, const Wishes& wishes, const Bindings& rehearsal, const Stream& stream,
          const Council& council)
      : pass_(pass),
        wishes_(wishes),
        council_(council),
        machine_(settle_on_the_weakest(stream)),
        ordering_{stream, machine_, rehearsal, pass.latent.frames} {}

  Schedule find() {
    const std::vector<Mesh> meshes = meshes_by_speed();
    for (const Mesh& mesh : meshes)
      if (search(mesh); best_) return std::move(best_->schedule);
    const Figures least = try_the_leanest(std::ranges::max(meshes, {}, &Mesh::spatial));
    if (best_) return std::move(best_->schedule);
    fail(HT_OUT_OF_MEMORY, "the memory limit is ", amount(wishes_.memory_bytes),
         ", but this size needs ", amount(least.memory),
         pass_.graph.has_backward() ? " with its backward" : "", "; raise the limit",
         least.spill > 0           ? ""
         : wishes_.spill_bytes > 0 ? ", allow more spilling"
                                   : ", allow spilling",
         wishes_.band_rows > 0 ? ", lower band_rows" : "", " or use more ranks");
  }

 private:
  enum class Spilling { none, to_fit, all };

  Machine settle_on_the_weakest(const Stream& stream) {
    const auto least =
        council_.largest({-wishes_.memory_bytes, -wishes_.spill_bytes, -stream.desc().threads});
    wishes_.memory_bytes = -least[0];
    wishes_.spill_bytes = -least[1];
    return stream.is_gpu() ? Machine::gpu(pass_.input.dtype) : Machine::cpu(-least[2]);
  }

  std::vector<Mesh> meshes_by_speed() const {
    if (wishes_.mesh.spatial > 0) return {wishes_.mesh};
    std::vector<Mesh> meshes;
    for (Mesh mesh = wishes_.mesh; ++mesh.spatial <= mesh.size;)
      if (mesh.size % mesh.spatial == 0) meshes.push_back(mesh);
    // Each cut costs about as much as a row of latents.
    std::ranges::stable_sort(meshes, {}, [&](const Mesh& mesh) {
      return mesh.rounds() *
             (pass_.latent.rows * mesh.teams() + (mesh.spatial > 1 ? mesh.teams() : 0));
    });
    return meshes;
  }

  // From the largest bands to the smallest.
  std::vector<Tiling> tilings(const Mesh& mesh) const {
    const Graph& graph = pass_.graph;
    std::vector all{wishes_.band_rows > 0
                        ? Tiling::by_rows(graph, mesh, wishes_.band_rows, pass_.latent.rows)
                        : Tiling::by_bytes(graph, mesh, machine_.largest_band)};
    if (const int64_t turns = Turns::count(graph, all.front()); turns > kMostTurns)
      fail(HT_UNSUPPORTED, "the input takes ", turns, " steps, but a plan holds at most ",
           kMostTurns, "; split the batch, or raise band_rows");
    const int64_t affordable =
        std::clamp(kTurnsAFrame * pass_.latent.frames * mesh.rounds(), kUsualTurns, kMostTurns);
    for (int64_t bytes = machine_.largest_band / 2; wishes_.band_rows == 0 && bytes > 0;
         bytes /= 2) {
      Tiling tiling = Tiling::by_bytes(graph, mesh, bytes);
      if (Turns::count(graph, tiling) > affordable) break;
      if (tiling.all_turns() > all.back().all_turns()) all.push_back(std::move(tiling));
    }
    return all;
  }

  // One frame at a time holds two whole frames for each layer, and more at a time holds only bands.
  std::vector<int64_t> chunks() const {
    const int64_t frames = pass_.latent.frames;
    if (wishes_.chunk_frames > 0) return {std::min(wishes_.chunk_frames, frames)};
    return frames > 1 ? std::vector<int64_t>{1, frames} : std::vector<int64_t>{1};
  }

  Figures weigh(Graph graph, const Tiling& tiling, int64_t chunk, Spilling spilling) {
    if (Turns::count(graph, tiling) > kMostTurns) return {INT64_MAX, 0, INT64_MAX, INT64_MAX};
    Steps steps = ordering_.steps_for(graph, tiling, chunk);
    const int64_t untiled = wishes_.fixed_bytes + steps.scratch_bytes;
    const int64_t room = wishes_.memory_bytes - untiled;
    Placement placement = place_all(steps);
    const int64_t unspilled = untiled + placement.bytes;
    if (spilling == Spilling::all)
      placement = place_fewest(steps);
    else if (spilling == Spilling::to_fit && placement.bytes > room && room > 0)
      placement = place_within(steps, room, machine_.spilled_bytes);

    constexpr double kTicks = 1e9;
    const double seconds = steps.seconds + placement.spill_traffic / machine_.spilled_bytes;
    const auto most =
        council_.largest({untiled + placement.bytes, placement.spill_bytes, unspilled, untiled,
                          std::llround(seconds * kTicks), std::llround(steps.seconds * kTicks)});
    const Figures figures{most[0],
                          most[1],
                          most[2],
                          most[3],
                          static_cast<double>(most[4]) / kTicks,
                          static_cast<double>(most[5]) / kTicks};
    if (figures.memory <= wishes_.memory_bytes && figures.spill <= wishes_.spill_bytes &&
        (!best_ || figures.seconds < best_->figures.seconds))
      best_ = {{std::move(graph), tiling, chunk, std::move(steps), std::move(placement)}, figures};
    return figures;
  }

  bool cannot_win(const Figures& figures) const {
    return best_ && figures.compute_seconds >= best_->figures.seconds;
  }

  void search(const Mesh& mesh) {
    const Recomputer recomputer(pass_.graph, mesh, machine_);
    const Spilling spilling = wishes_.spill_bytes > 0 ? Spilling::to_fit : Spilling::none;
    int64_t earlier = INT64_MAX;
    for (const Tiling& tiling : tilings(mesh)) {
      int64_t least = INT64_MAX;
      for (const int64_t chunk : chunks()) {
        const Figures plain = weigh(pass_.graph, tiling, chunk, spilling);
        if (cannot_win(plain)) return;  // nor can smaller bands
        if (plain.untiled_memory >= wishes_.memory_bytes) break;
        least = std::min(least, try_recomputing(recomputer, tiling, chunk, spilling, plain));
      }
      // Each halving of the bands saves about half of what the last one did.
      const bool is_out_of_reach =
          least < INT64_MAX && earlier - least < (least - wishes_.memory_bytes) / 2;
      if (is_out_of_reach && (best_ || spilling == Spilling::none) && is_costly(tiling)) return;
      earlier = least;
    }
  }

  bool is_costly(const Tiling& tiling) const {
    return Turns::count(pass_.graph, tiling) > kCheapTurns;
  }

  // The recomputer sees only what is held between sweeps, so its budget is found by trial. Returns
  // the least memory that was seen without spilling.
  int64_t try_recomputing(const Recomputer& recomputer, const Tiling& tiling, int64_t chunk,
                          Spilling spilling, Figures figures) {
    constexpr int kTries = 4;
    // Where too much would be spilled, only that excess has to go, and at any price.
    const bool spills_too_much = figures.spill > wishes_.spill_bytes;
    const double price =
        spilling == Spilling::none || spills_too_much ? HUGE_VAL : 2 / machine_.spilled_bytes;
    const auto excess = [&] {
      return spills_too_much ? figures.spill - wishes_.spill_bytes
                             : figures.unspilled_memory - wishes_.memory_bytes;
    };
    double held = recomputer.held(recomputer.none());
    int64_t least = figures.unspilled_memory;
    for (int tries = 0; tries < kTries && excess() > 0; ++tries) {
      const double budget = held - static_cast<double>(excess());
      const Recomputer::Marks marks = recomputer.choose(std::max(budget, 0.0), price);
      const double before = std::exchange(held, recomputer.held(marks));
      if (held >= before) break;
      figures = weigh(recomputer.rewrite(marks), tiling, chunk, spilling);
      least = std::min(least, figures.unspilled_memory);
      if (held > budget || cannot_win(figures)) break;
    }
    return least;
  }

  // These do not depend on the limit, so the amount that a refusal names is always enough.
  Figures try_the_leanest(const Mesh& mesh) {
    const Tiling tiling = tilings(mesh).back();
    Figures least{INT64_MAX};
    const auto improves = [&](const Graph& graph, int64_t chunk, Spilling spilling) {
      if (spilling == Spilling::all && wishes_.spill_bytes == 0) return false;
      const Figures figures = weigh(graph, tiling, chunk, spilling);
      const bool is_better = figures.spill <= wishes_.spill_bytes && figures.memory < least.memory;
      if (is_better) least = figures;
      return is_better;
    };
    int64_t chunk = chunks().front();
    if (improves(pass_.graph, chunk, Spilling::all)) return least;
    for (const int64_t each : chunks())
      if (improves(pass_.graph, each, Spilling::none)) chunk = each;
    const Recomputer recomputer(pass_.graph, mesh, machine_);
    const double divisor = is_costly(tiling) ? 8 : 2;
    for (double held = recomputer.held(recomputer.none()); held > 0;) {
      const Recomputer::Marks marks = recomputer.choose(held / divisor, HUGE_VAL);
      const Graph graph = recomputer.rewrite(marks);
      if (improves(graph, chunk, Spilling::all) || !improves(graph, chunk, Spilling::none)) break;
      held = std::min(held / divisor, recomputer.held(marks));
    }
    return least;
  }

  const Pass& pass_;
  Wishes wishes_;
  const Council& council_;
  const Machine machine_;
  Ordering ordering_;
  std::optional<Candidate> best_;
};

}  // namespace

Schedule find_schedule(const Pass& pass, const Wishes& wishes, const Bindings& rehearsal,
                       const Stream& stream, const Council& council) {
  return Planner(pass, wishes, rehearsal, stream, council).find();
}

}  // namespace ht::vae
