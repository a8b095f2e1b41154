#include "train/data/dataset.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cmath>
#include <set>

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
std::optional<std::string> folder_of(const Sample& sample) {
  const size_t slash = sample.key.find('/');
  return slash == std::string::npos ? std::nullopt : std::optional(sample.key.substr(0, slash));
}

void add_text(Checksum& checksum, const std::string& text) {
  checksum.add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
}

struct Checked {
  uint32_t crc32 = 0;
  std::string problem;
};

std::vector<Checked> check_each(std::vector<Sample>& samples) {
  std::vector<Checked> all(samples.size());
  std::atomic<size_t> next = 0;
  const auto check_some = [&] {
    for (size_t index = next++; index < samples.size(); index = next++) {
      try {
        const std::string bytes = samples[index].place.read(kMostPictureMib);
        samples[index].size = check_picture(bytes);
        Checksum checksum;
        add_text(checksum, bytes);
        all[index].crc32 = checksum.crc32;
      } catch (const Error& error) {
        all[index].problem = concat(samples[index].name(), " ", error.what());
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
    fail("data is ", data,
         ", which does not exist; it must be a folder of pictures, a tar file or an IDX file");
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
  const fs::path folder = (source_ / "").parent_path();
  for (const char* name : {"validation", "val", "test"})
    if (folder.filename() == kTrainingFolder && fs::is_directory(folder.parent_path() / name))
      return of_files(folder.parent_path() / name, options, this);
  return std::nullopt;
}

Dataset Dataset::of_idx(const fs::path& pictures, Labels labels) {
  Dataset dataset;
  dataset.source_ = pictures;
  const IdxSet& set = dataset.idx_.emplace(load_idx_set(
      pictures,
      labels == Labels::required || (labels == Labels::if_any && has_idx_labels(pictures))));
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
  dataset.number_labels(options.labels, training);
  Checksum labels;
  labels.add(std::as_bytes(std::span(dataset.labels_)));
  if (!dataset.labels_.empty()) dataset.fingerprint_ += concat(", and labels with ", labels.crc32);
  return dataset;
}

void Dataset::check_pictures(Listing listing, const Options& options) {
  const std::vector<Checked> checked = check_each(listing.samples);
  Checksum checksum;
  for (size_t index = 0; index < checked.size(); ++index) {
    if (!checked[index].problem.empty()) {
      listing.problems.push_back(checked[index].problem);
      continue;
    }
    checksum.add(std::as_bytes(std::span(&checked[index].crc32, 1)));
    add_text(
        checksum,
        samples_.emplace_back(std::move(listing.samples[index])).description.caption.value_or(""));
  }
  fingerprint_ = concat(samples_.size(), " pictures with crc32 ", checksum.crc32);
  for (const std::string& problem : listing.problems)
    say(options.skips_bad_files ? "skipped: " : "bad: ", problem);
  if (!options.skips_bad_files && !listing.problems.empty())
    fail("the ", listing.problems.size(),
         " above must be mended or removed; or set bad_files=skip");
}

void Dataset::number_labels(Labels wanted, const Dataset* training) {
  if (wanted == Labels::unwanted) return;
  const bool are_given = std::ranges::any_of(
      samples_, [](const Sample& each) { return each.description.label.has_value(); });
  std::vector<std::string> names;
  for (const Sample& sample : samples_) {
    const auto name = are_given ? sample.description.label : folder_of(sample);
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
  return idx_ ? Sample{.key = std::to_string(index), .size = size_of(index)} : samples_[index];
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
