#include "train/data/text_cache.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "train/files/encodings.hpp"

namespace train {
namespace {

// For a command that the user may paste into a shell.
std::string quoted_word(const std::string& text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

}  // namespace

TextCache::TextCache(const fs::path& cache, int64_t width) : cache_(cache) {
  const fs::path folder = cache / "text";
  if (!has_index(folder))
    fail("the model takes text, but ", cache, " has no finished text embeddings; run ", command());
  lock_.emplace(folder, FolderLock::Use::reading);
  std::optional<StoredShards> shards;
  int64_t caption_count = 0;
  const auto on_header = [&](const Json& header) {
    maker_ = header.at("maker").get<std::string>();
    prompts_ = header.at("notes").at("prompts").get<std::vector<std::string>>();
    caption_count = header.at("notes").at("captions").get<int64_t>();
    shards.emplace(folder, maker_);
  };
  read_index(folder, on_header, [&](const Json& line) {
    const StoredTensor tensor = shards->find(line.at("entry"), "embedding");
    if (!tensor)
      fail("the cache in ", cache, " lacks the embedding of ", json_line(line.at("key")), "; run ",
           command());
    if (shape_.empty()) shape_ = tensor.entry.shape;
    if (tensor.entry.shape != shape_ || shape_.size() != 2 || shape_[0] == 0 || shape_[1] != width)
      fail(*tensor.file, " has an embedding of ", shape_text(tensor.entry.shape),
           ", but the model's cross_attention_dim is ", width,
           ", so all must be alike and [tokens,", width,
           "]; take the model's own text encoder, or change cross_attention_dim");
    const std::string& text =
        embeddings_.try_emplace(line.at("key").get<std::string>(), tensor).first->first;
    if (caption_count-- > 0 && !text.empty()) captions_.push_back(&text);
  });
  require_prompts({""});
  for (const char* part : {"text_encoder", "tokenizer"})
    if (const fs::path stamp = cache / part / kOwnFolderMark;
        fs::exists(stamp) && read_text(stamp) != maker_)
      fail(cache / part,
           " is not the one that made the embeddings; run python -m halotile.embed again");
}

std::vector<std::string> TextCache::captions(int64_t most) const {
  std::vector<std::string> texts(std::min(most, std::ssize(captions_)));
  for (size_t index = 0; index < texts.size(); ++index) texts[index] = *captions_[index];
  return texts;
}

void TextCache::require_prompts(const std::vector<std::string>& prompts) const {
  std::string options;
  for (const std::string& prompt : prompts)
    if (!has(prompt)) options += " --prompt=" + quoted_word(prompt);
  if (!options.empty()) fail("a prompt has no embedding in ", cache_, "; run ", command(), options);
}

std::string TextCache::command() const {
  const fs::path encoder = cache_ / "text_encoder";
  return concat("python -m halotile.embed ",
                fs::exists(encoder) ? quoted_word(cache_) : "TEXT_ENCODER", " ",
                quoted_word(cache_));
}

std::vector<float> TextCache::embedding(const std::string& text) const {
  const StoredTensor& tensor = embeddings_.at(text);
  std::vector<float> values = tensor.read();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    fail(*tensor.file, " holds NaN or infinity; remove that file, and run ", command());
  return values;
}

}  // namespace train
