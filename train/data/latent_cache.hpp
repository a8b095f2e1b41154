// The latents that `halotile precompute` has written.
#pragma once

#include "train/data/listing.hpp"
#include "train/data/store.hpp"

namespace train {

class LatentCache {
 public:
  static constexpr const char *kFolder = "latents", *kMean = "latents",
                              *kLogVariance = "log_variance";

  struct Notes {
    std::string encoder;  // the fingerprint of the VAE's
    int64_t channels = 0;
    int64_t scale = 0;  // pixels along a latent's side
    Size size;          // in latents; with buckets, that of a square picture
    double scaling_factor = 1;
    bool has_flips = false;

    Json to_json() const;
  };
  struct Row {
    Sample sample;  // with its size in latents
    bool is_held_out = false;
    std::string entry;
  };

  // Even an unfinished one.
  static bool lies_in(const fs::path& cache);
  static Notes read_notes(const fs::path& cache);
  static Json index_line(const Row& row, const std::string& flipped_entry);

  // Checks that every row has its tensors.
  explicit LatentCache(const fs::path& cache);

  const Notes& notes() const { return notes_; }
  const std::vector<Row>& rows() const { return rows_; }
  const std::string& maker() const { return maker_; }
  // A draw from the row's posterior, scaled, as [H,W,C].
  std::vector<float> sample(int64_t row, bool is_flipped, uint64_t seed, int64_t number) const;

 private:
  struct Posterior {
    StoredTensor mean, log_variance;
  };

  FolderLock lock_;
  Notes notes_;
  std::string maker_;
  std::vector<Row> rows_;
  std::vector<Posterior> plain_, flipped_;
};

}  // namespace train
