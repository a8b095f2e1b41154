// What one rank says in a vote on the next transfers.
#pragma once

#include <vector>

#include "comm/shards/layout.hpp"

namespace ht {

// From `after_forward` on, in the order of ht_stage.
enum class Stage {
  forward,
  backward,
  held,  // in backward, with no buffer until one of its offers is taken
  after_forward,
  after_backward,
  after_microbatches,
  after_all
};

// A request for a unit's values, or an offer of its gradients.
struct Motion {
  uint64_t key, digest;  // of the shards
  int unit;
  Form form;
  std::vector<int64_t> unused;  // the unit's parameters that have no gradient, in order

  bool is_offer() const { return form == kGradients; }
};

struct Ballot {
  Stage stage;
  int64_t steps, microbatches;
  std::vector<Motion> motions;

  std::vector<int64_t> words() const {
    std::vector<int64_t> all{static_cast<int64_t>(stage), steps, microbatches};
    for (const Motion& motion : motions) {
      all.insert(all.end(), {static_cast<int64_t>(motion.key), static_cast<int64_t>(motion.digest),
                             motion.unit, motion.form, std::ssize(motion.unused)});
      all.insert(all.end(), motion.unused.begin(), motion.unused.end());
    }
    return all;
  }

  static Ballot of(const std::vector<int64_t>& words) {
    size_t at = 0;
    const auto next = [&] { return words.at(at++); };
    Ballot ballot{static_cast<Stage>(next()), next(), next()};
    while (at < words.size()) {
      Motion motion{static_cast<uint64_t>(next()), static_cast<uint64_t>(next()),
                    static_cast<int>(next()), static_cast<Form>(next())};
      for (int64_t left = next(); left > 0; --left) motion.unused.push_back(next());
      ballot.motions.push_back(std::move(motion));
    }
    return ballot;
  }
};

}  // namespace ht
