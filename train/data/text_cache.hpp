// The text embeddings that `python -m halotile.embed` has written.
#pragma once

#include <optional>

#include "train/data/store.hpp"

namespace train {

class TextCache {
 public:
  // Checks that every text has its embedding, and that they are `width` wide.
  TextCache(const fs::path& cache, int64_t width);

  const std::string& maker() const { return maker_; }
  int64_t length() const { return shape_[0]; }
  int64_t width() const { return shape_[1]; }
  // Those that were given for samples.
  const std::vector<std::string>& prompts() const { return prompts_; }
  // The first distinct ones that are not empty, those of held-out pictures first.
  std::vector<std::string> captions(int64_t most) const;

  bool has(const std::string& text) const { return embeddings_.contains(text); }
  void require_prompts(const std::vector<std::string>& prompts) const;
  // The command that adds what is missing.
  std::string command() const;
  // [length, width]. Any thread may call it.
  std::vector<float> embedding(const std::string& text) const;

 private:
  fs::path cache_;
  std::optional<FolderLock> lock_;
  std::string maker_;
  Shape shape_;
  std::vector<std::string> prompts_;
  std::unordered_map<std::string, StoredTensor> embeddings_;
  std::vector<const std::string*> captions_;  // the keys above, in the index's order
};

}  // namespace train
