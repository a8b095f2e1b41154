#include "train/data/dataset.hpp"

#include <utility>

#include "train/base/console.hpp"
#include "train/data/labels.hpp"
#include "train/data/whole_pictures.hpp"

namespace train {
namespace {

constexpr const char* kTrainingFolder = "train";

void add_text(Checksum& checksum, const std::string& text) {
  checksum.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
}

}  // namespace

Dataset Dataset::open(const fs::path& data, const Options& options) {
  if (!fs::exists(data))
    fail("data is ", data, ", which does not exist; it must be ",
         options.text_width > 0 ? "" : "a folder of pictures, a tar file, an IDX file or ",
         "a cache from halotile precompute");
  if (LatentCache::lies_in(data)) {
    Dataset dataset;
    dataset.source_ = data;
    dataset.latents_ = std::make_shared<LatentCache>(data);
    if (options.text_width > 0)
      dataset.texts_ = std::make_shared<TextCache>(data, options.text_width);
    dataset.take_cached(false, options, nullptr);
    if (dataset.samples_.empty()) fail("the cache in ", data, " has nothing to train on");
    return dataset;
  }
  if (options.text_width > 0)
    fail("the model takes text, so data must be a cache, but ", data,
         " is not; make one with halotile precompute and python -m halotile.embed");
  if (const auto idx = is_tar(data) ? std::nullopt : find_idx_pictures(data))
    return of_idx(*idx, options.labels);
  const bool is_split = fs::is_directory(data / kTrainingFolder) &&
                        !fs::exists(data / "metadata.jsonl") && !fs::exists(data / "metadata.csv");
  if (is_split) say("only what is in ", data / kTrainingFolder, " is for training");
  return of_files(is_split ? data / kTrainingFolder : data, options, nullptr);
}

std::optional<Dataset> Dataset::held_out(const Options& options) const {
  if (idx_) {
    const auto path = find_held_out_idx(source_);
    return path ? std::optional(of_idx(*path, options.labels)) : std::nullopt;
  }
  if (latents_) {
    Dataset dataset;
    dataset.source_ = source_, dataset.latents_ = latents_, dataset.texts_ = texts_;
    dataset.take_cached(true, options, this);
    return dataset.samples_.empty() ? std::nullopt : std::optional(std::move(dataset));
  }
  const fs::path folder = (source_ / "").parent_path();
  for (const char* name : {"validation", "val", "test"})
    if (folder.filename() == kTrainingFolder && fs::is_directory(folder.parent_path() / name) &&
        !fs::is_empty(folder.parent_path() / name))
      return of_files(folder.parent_path() / name, options, this);
  return std::nullopt;
}

Dataset Dataset::split_off(int64_t count) {
  if (idx_)
    fail("hold_out is ", count, ", but an IDX set holds out its t10k or test file; remove it");
  if (count >= size())
    fail("hold_out is ", count, ", but must be less than the ", size(), " pictures in ", source_);
  const std::vector<Sample> samples = std::exchange(samples_, {});
  const std::vector<int64_t> labels = std::exchange(labels_, {});
  Dataset part = *this;
  for (int64_t index = 0, total = std::ssize(samples); index < total; ++index) {
    Dataset& owner = (index + 1) * count / total > index * count / total ? part : *this;
    owner.samples_.push_back(samples[index]);
    if (!labels.empty()) owner.labels_.push_back(labels[index]);
  }
  return part;
}

void Dataset::require_pictures(const char* command) const {
  if (latents_) fail(source_, " is a cache of latents, but ", command, " needs the pictures");
}

void Dataset::take_cached(bool held_out, const Options& options, const Dataset* training) {
  Checksum checksum;
  for (const LatentCache::Row& row : latents_->rows()) {
    if (row.is_held_out != held_out) continue;
    add_text(checksum, row.entry);
    add_text(checksum, samples_.emplace_back(row.sample).description.caption.value_or(""));
  }
  if (samples_.empty()) return;
  fingerprint_ = concat(samples_.size(), " latents with crc32 ", checksum.crc32, " from ",
                        latents_->maker(), ", times ", latents_->notes().scaling_factor);
  add_labels(options.labels, training);
  if (texts_) check_captions(!held_out);
}

void Dataset::check_captions(bool warns) const {
  std::vector<const Sample*> silent;
  for (const Sample& sample : samples_) {
    const std::string caption = sample.description.caption.value_or("");
    if (!texts_->has(caption))
      fail("the caption of ", sample.name(), " has no embedding; run ", texts_->command());
    if (caption.empty()) silent.push_back(&sample);
  }
  if (warns && !silent.empty())
    say("warning: ", silent.size(), " of the ", size(), " pictures, such as ", silent.front()->key,
        ", have no caption, and are trained with the empty one");
}

Dataset Dataset::of_idx(const fs::path& pictures, Labels labels) {
  Dataset dataset;
  dataset.source_ = pictures;
  const IdxSet& set = dataset.idx_.emplace(load_idx_set(
      pictures,
      labels == Labels::required || (labels != Labels::unwanted && has_idx_labels(pictures))));
  dataset.labels_.assign(set.labels.begin(), set.labels.end());
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(set.pixels)));
  checksum.add(std::as_bytes(std::span(set.labels)));
  dataset.fingerprint_ = concat(shape_text(set.shape), " with crc32 ", checksum.crc32);
  return dataset;
}

Dataset Dataset::of_files(const fs::path& path, const Options& options, const Dataset* training) {
  Dataset dataset;
  dataset.source_ = path;
  dataset.samples_ = whole_pictures(list_pictures(path, options.ignored), options.skips_bad_files);
  if (dataset.samples_.empty())
    fail(path,
         " has no whole PNG, JPEG or WebP picture, and no file named like "
         "train-images-idx3-ubyte.gz");
  Checksum checksum;
  for (const Sample& sample : dataset.samples_) {
    checksum.add(std::as_bytes(std::span(&sample.crc32, 1)));
    add_text(checksum, sample.description.caption.value_or(""));
  }
  dataset.fingerprint_ = concat(dataset.size(), " pictures with crc32 ", checksum.crc32);
  dataset.add_labels(options.labels, training);
  return dataset;
}

void Dataset::add_labels(Labels wanted, const Dataset* training) {
  if (wanted == Labels::unwanted || wanted == Labels::as_written) return;
  Labelling found = number_labels(samples_, wanted == Labels::required,
                                  training != nullptr ? &training->classes_ : nullptr);
  labels_ = std::move(found.labels), classes_ = std::move(found.classes);
  if (!labels_.empty()) fingerprint_ += concat(", and labels with ", crc32_of(labels_));
}

std::optional<Shape> Dataset::fixed_shape() const {
  return idx_ ? std::optional(Shape(idx_->shape.begin() + 1, idx_->shape.end())) : std::nullopt;
}

Size Dataset::size_of(int64_t index) const {
  return idx_ ? Size{idx_->shape[2], idx_->shape[1]} : samples_[index].size;
}

Sample Dataset::sample(int64_t index) const {
  if (!idx_) return samples_[index];
  const std::vector<uint8_t> levels = picture(index).levels;
  Sample sample{std::to_string(index), {source_, 0, 0}, {}, size_of(index), crc32_of(levels)};
  if (!labels_.empty()) sample.description.label = std::to_string(labels_[index]);
  return sample;
}

Picture Dataset::picture(int64_t index) const {
  if (idx_) {
    const int64_t elements = element_count(fixed_shape().value());
    const auto first = idx_->pixels.begin() + index * elements;
    return {size_of(index), idx_->shape[3], {first, first + elements}};
  }
  try {
    return decode_picture(samples_[index].place.read(kMostPictureMib));
  } catch (const Error& error) {
    fail(samples_[index].name(), " has changed since the start, and now ", error.what());
  }
}

}  // namespace train
