#include "train/data/dataset.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "train/base/console.hpp"
#include "train/data/workers.hpp"

namespace train {
namespace {

constexpr int64_t kMostPictureMib = 512, kLargestLabel = 1 << 24;
constexpr const char* kTrainingFolder = "train";

// A spreadsheet may have written 3 as 3.0.
std::optional<int64_t> as_number(const std::string& label) {
  double number = 0;
  const auto parsed = std::from_chars(label.data(), label.data() + label.size(), number);
  const bool is_whole = parsed.ec == std::errc{} && parsed.ptr == label.data() + label.size() &&
                        number == std::floor(number);
  if (!is_whole || number < 0 || number >= kLargestLabel) return std::nullopt;
  return static_cast<int64_t>(number);
}

// The first part of its path, if it lies in a folder of its own.
std::optional<std::string> folder_of(const std::string& key) {
  const size_t slash = key.find('/');
  return slash == std::string::npos ? std::nullopt : std::optional(key.substr(0, slash));
}

// The length of the folders that hold all the classes' folders, as in a tar file of pets/.
size_t shared_folders(const std::vector<Sample>& samples) {
  const std::string& first = samples.front().key;
  size_t length = 0;
  for (size_t slash = first.find('/'); slash != std::string::npos;
       slash = first.find('/', length)) {
    const auto lies_deeper = [&](const Sample& each) {
      return each.key.compare(0, slash + 1, first, 0, slash + 1) == 0 &&
             each.key.find('/', slash + 1) != std::string::npos;
    };
    if (!std::ranges::all_of(samples, lies_deeper)) break;
    length = slash + 1;
  }
  return length;
}

// Such as a backup that lies beside what was unpacked from it. A few may be meant.
void warn_of_copies(const std::vector<Sample>& samples) {
  std::map<std::pair<uint32_t, Size>, const Sample*> firsts;
  std::string example;
  for (const Sample& sample : samples)
    if (const auto [first, is_new] = firsts.try_emplace({sample.crc32, sample.size}, &sample);
        !is_new && example.empty())
      example = concat(sample.name(), " of ", first->second->name());
  if (const size_t copies = samples.size() - firsts.size();
      copies > 3 && 10 * copies > samples.size())
    say("warning: ", copies, " of the ", samples.size(), " pictures are copies, such as ", example);
}

void add_text(Checksum& checksum, const std::string& text) {
  checksum.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
}

// Returns what is wrong with each, if anything.
std::vector<std::string> check_each(std::vector<Sample>& samples) {
  std::vector<std::string> all(samples.size());
  std::atomic<size_t> next = 0;
  const auto check_some = [&] {
    for (size_t index = next++; index < samples.size(); index = next++) {
      try {
        const std::string bytes = samples[index].place.read(kMostPictureMib);
        samples[index].size = check_picture(bytes);
        Checksum checksum;
        add_text(checksum, bytes);
        samples[index].crc32 = checksum.crc32;
      } catch (const Error& error) {
        all[index] = concat(samples[index].name(), " ", error.what());
      }
    }
  };
  std::vector<std::future<void>> threads(workers_for(1));
  for (auto& thread : threads) thread = std::async(std::launch::async, check_some);
  std::optional<ProgressBar> bar;
  for (auto& thread : threads) {
    while (thread.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      if (!bar) bar.emplace("checking pictures", 0, std::ssize(samples), true);
      if (const size_t begun = next; begun < samples.size())
        bar->update(static_cast<int64_t>(begun));
    }
    thread.get();
  }
  if (bar) bar->update(std::ssize(samples));
  return all;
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
  dataset.check_pictures(list_pictures(path, options.ignored), options);
  if (dataset.samples_.empty())
    fail(path,
         " has no whole PNG, JPEG or WebP picture, and no file named like "
         "train-images-idx3-ubyte.gz");
  dataset.add_labels(options.labels, training);
  return dataset;
}

void Dataset::add_labels(Labels wanted, const Dataset* training) {
  number_labels(wanted, training);
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(labels_)));
  if (!labels_.empty()) fingerprint_ += concat(", and labels with ", checksum.crc32);
}

void Dataset::check_pictures(Listing listing, const Options& options) {
  const std::vector<std::string> problems = check_each(listing.samples);
  Checksum checksum;
  for (size_t index = 0; index < problems.size(); ++index) {
    if (!problems[index].empty()) {
      listing.problems.push_back(problems[index]);
      continue;
    }
    checksum.add(std::as_bytes(std::span(&listing.samples[index].crc32, 1)));
    add_text(
        checksum,
        samples_.emplace_back(std::move(listing.samples[index])).description.caption.value_or(""));
  }
  fingerprint_ = concat(samples_.size(), " pictures with crc32 ", checksum.crc32);
  for (const std::string& problem : listing.problems)
    say(options.skips_bad_files ? "skipped: " : "bad: ", problem);
  if (!listing.strangers.empty())
    say("passed over ", listing.strangers.size(),
        " files that are not named like pictures, such as ", listing.strangers.front());
  warn_of_copies(samples_);
  if (!options.skips_bad_files && !listing.problems.empty())
    fail("the ", listing.problems.size(),
         " above must be mended or removed; or set bad_files or --bad-files to skip");
}

void Dataset::number_labels(Labels wanted, const Dataset* training) {
  if (wanted == Labels::unwanted || wanted == Labels::as_written) return;
  const size_t shared = training == nullptr ? shared_folders(samples_) : 0;
  const bool are_given = std::ranges::any_of(
      samples_, [](const Sample& each) { return each.description.label.has_value(); });
  std::vector<std::string> names;
  for (const Sample& sample : samples_) {
    const auto name = are_given ? sample.description.label : folder_of(sample.key.substr(shared));
    if (name) {
      names.push_back(*name);
    } else if (are_given || wanted == Labels::required) {
      fail(sample.name(), " has no label, but ",
           are_given ? "others have; give it one"
                     : "the model has num_class_embeds; put each class in a sub-folder, or remove "
                       "num_class_embeds");
    } else {
      return;
    }
  }
  const bool are_numbers = are_given && as_number(names.front());
  for (size_t index = 0; are_given && index < names.size(); ++index)
    if (as_number(names[index]).has_value() != are_numbers)
      fail(samples_.front().name(), " has the label ", names.front(), " and ",
           samples_[index].name(), " has ", names[index],
           ", but labels must be all names, or all whole numbers from 0");
  if (training != nullptr) {
    classes_ = training->classes_;
  } else if (!are_numbers) {
    const std::set<std::string> distinct(names.begin(), names.end());
    classes_.assign(distinct.begin(), distinct.end());
  }
  for (const std::string& name : names) {
    const auto found = std::ranges::lower_bound(classes_, name);
    const bool is_named = found != classes_.end() && *found == name;
    if (!is_named && !(are_numbers && classes_.empty()))
      fail(source_, " has the class ", name, ", which the training pictures lack");
    labels_.push_back(is_named ? found - classes_.begin() : as_number(name).value());
  }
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
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(levels)));
  Sample sample{std::to_string(index), {source_, 0, 0}, {}, size_of(index), checksum.crc32};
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
