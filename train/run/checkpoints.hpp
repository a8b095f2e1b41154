// The checkpoints of a run: a folder a step, with weights, optimizer state and a manifest. A folder
// gets its name only once all of it is on the disk.
#pragma once

#include <map>
#include <optional>

#include "train/files/file.hpp"
#include "train/model/parameters.hpp"
#include "train/run/progress.hpp"

namespace train {

// The settings that decide a run's result, as text, by key.
using Recipe = std::map<std::string, std::string>;

struct Checkpoint {
  fs::path folder;
  Progress progress;
  Recipe recipe;
  bool has_average = false;

  fs::path weights() const;
  fs::path average() const;
  void load_into(Parameters& parameters) const;
};

// Such as "step-000600".
std::string step_name(int64_t step);

class Checkpoints {
 public:
  explicit Checkpoints(fs::path folder) : folder_(std::move(folder)) {}

  // The given step, or else the latest whole one, saying why it passes over any. Nothing only if
  // there is none at all.
  std::optional<Checkpoint> find(std::optional<int64_t> step) const;

  // Before a run goes on from `step`: removes half-written folders, and sets later ones aside.
  void rewind_to(int64_t step) const;

  // Collective.
  Checkpoint save(const Parameters& parameters, Progress progress, const Recipe& recipe) const;
  void keep_latest(int64_t count) const;

  std::vector<int64_t> steps_newest_first() const;

 private:
  fs::path folder_;
};

}  // namespace train
