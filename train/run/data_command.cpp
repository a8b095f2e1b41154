#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "train/base/console.hpp"
#include "train/data/buckets.hpp"
#include "train/data/dataset.hpp"
#include "train/data/resize.hpp"
#include "train/files/json.hpp"
#include "train/files/png.hpp"
#include "train/run/commands.hpp"

namespace train {
namespace {

class Dump {
 public:
  explicit Dump(fs::path folder) : folder_(std::move(folder)) {
    make_folders(folder_);
    if (!fs::is_empty(folder_) && !fs::exists(folder_ / kOwnFolderMark))
      fail("--dump is ", folder_, ", whose files it might overwrite; choose a new folder");
    write_file(folder_ / kOwnFolderMark, "");
  }

  fs::path add(const Sample& sample, const Picture& picture, Size size) {
    if (!fits_png(picture.channels))
      fail("the pictures have ", picture.channels, " channels, but a PNG needs 1 or 3");
    const std::vector<float> planes =
        as_planes(fit_picture(picture, size, picture.channels), picture.channels);
    const fs::path path = folder_ / name_for(sample);
    write_png(path, planes.data(), {picture.channels, size.height, size.width},
              size.height * size.width);
    return path;
  }

 private:
  // In one flat folder, so that no key can lead out of it.
  std::string name_for(const Sample& sample) {
    constexpr size_t kLongest = 200;
    std::string stem =
        sample.place.bytes < 0 ? fs::path(sample.key).replace_extension().string() : sample.key;
    std::ranges::replace(stem, '/', '_');
    stem.resize(std::min(stem.size(), kLongest));
    std::string name = stem + ".png";
    while (!taken_.insert(name).second) name = concat(stem, "-", ++clashes_, ".png");
    return name;
  }

  fs::path folder_;
  std::set<std::string> taken_;
  int64_t clashes_ = 0;
};

}  // namespace

int data_command(const DataOptions& options) {
  const Dataset dataset =
      Dataset::open(options.path, {.labels = Dataset::Labels::if_any, .ignored = options.dump});
  if (!options.dump.empty() || options.size > 0) dataset.require_pictures("--dump or --size");
  std::optional<Dump> dump;
  if (!options.dump.empty()) dump.emplace(options.dump);
  const Size square{options.size, options.size};
  const Buckets buckets = options.buckets ? Buckets::around(square, options.step) : Buckets(square);
  for (int64_t index = 0; index < dataset.size() && std::cout; ++index) {
    const Sample sample = dataset.sample(index);
    const Size size = options.size > 0 ? buckets.nearest(sample.size) : sample.size;
    Json line{{"key", sample.key},
              {"width", size.width},
              {"height", size.height},
              {"caption", nullptr},
              {"label", nullptr}};
    if (sample.description.caption) line["caption"] = *sample.description.caption;
    if (!dataset.labels().empty()) line["label"] = dataset.labels()[index];
    if (!dataset.classes().empty()) line["class"] = dataset.classes()[dataset.labels()[index]];
    if (dump) line["file"] = dump->add(sample, dataset.picture(index), size).string();
    std::cout << json_line(line) << '\n';
  }
  // A reader that has seen enough, such as head, is no failure.
  if (!std::cout.flush() && errno != EPIPE) fail_on_file("write", "the list");
  return 0;
}

}  // namespace train
