// Pictures or their latents, with optional captions and labels. Those in files are read when they
// are asked for.
#pragma once

#include "train/data/buckets.hpp"
#include "train/data/idx_set.hpp"
#include "train/data/latent_cache.hpp"
#include "train/data/text_cache.hpp"

namespace train {

class Dataset {
 public:
  // Those that are `as_written` stay in the samples' descriptions, and are not numbered.
  enum class Labels { unwanted, as_written, if_any, required };
  struct Options {
    Labels labels = Labels::unwanted;
    bool skips_bad_files = true;
    fs::path ignored;        // a folder of our own output
    int64_t text_width = 0;  // of the embeddings that are wanted; 0 wants none
  };

  // `data` is a folder of pictures or of tar files, one tar file, an IDX file or its folder, or a
  // cache.
  // Every picture is read once now, so that none can fail later.
  static Dataset open(const fs::path& data, const Options& options);
  // What lies beside it for testing, with the same classes.
  std::optional<Dataset> held_out(const Options& options) const;
  // Takes so many, evenly spread, out of this one.
  Dataset split_off(int64_t count);

  const fs::path& source() const { return source_; }
  int64_t size() const { return idx_ ? idx_->shape[0] : std::ssize(samples_); }
  // [H,W,C], if all are stored alike and are to be used as they are.
  std::optional<Shape> fixed_shape() const;
  const std::vector<int64_t>& labels() const { return labels_; }        // one each, or none
  const std::vector<std::string>& classes() const { return classes_; }  // if labels have names
  // Changes if any picture, caption or label does.
  const std::string& fingerprint() const { return fingerprint_; }

  // Null unless it is a cache, and unless text was wanted.
  const LatentCache* latents() const { return latents_.get(); }
  const TextCache* texts() const { return texts_.get(); }
  void require_pictures(const char* command) const;

  Sample sample(int64_t index) const;
  Size size_of(int64_t index) const;
  Size fitted_size(int64_t index, const Buckets& buckets) const {
    return latents_ ? size_of(index) : buckets.nearest(size_of(index));
  }
  Picture picture(int64_t index) const;

 private:
  static Dataset of_idx(const fs::path& pictures, Labels labels);
  static Dataset of_files(const fs::path& path, const Options& options, const Dataset* training);
  void take_cached(bool held_out, const Options& options, const Dataset* training);
  void check_captions(bool warns) const;
  void add_labels(Labels wanted, const Dataset* training);

  fs::path source_;
  std::optional<IdxSet> idx_;
  std::shared_ptr<const LatentCache> latents_;
  std::shared_ptr<const TextCache> texts_;
  std::vector<Sample> samples_;
  std::vector<int64_t> labels_;
  std::vector<std::string> classes_;
  std::string fingerprint_;
};

}  // namespace train
