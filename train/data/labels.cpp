#include "train/data/labels.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr int64_t kLargestLabel = 1 << 24;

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

}  // namespace

Labelling number_labels(const std::vector<Sample>& samples, bool are_required,
                        const std::vector<std::string>* training_classes) {
  const size_t shared = training_classes == nullptr ? shared_folders(samples) : 0;
  const bool are_given = std::ranges::any_of(
      samples, [](const Sample& each) { return each.description.label.has_value(); });
  std::vector<std::string> names;
  for (const Sample& sample : samples) {
    const auto name = are_given ? sample.description.label : folder_of(sample.key.substr(shared));
    if (name) {
      names.push_back(*name);
    } else if (are_given || are_required) {
      fail(sample.name(), " has no label, but ",
           are_given ? "others have; give it one"
                     : "the model has num_class_embeds; put each class in a sub-folder, or remove "
                       "num_class_embeds");
    } else {
      return {};
    }
  }
  const bool are_numbers = are_given && as_number(names.front());
  for (size_t index = 0; are_given && index < names.size(); ++index)
    if (as_number(names[index]).has_value() != are_numbers)
      fail(samples.front().name(), " has the label ", names.front(), " and ", samples[index].name(),
           " has ", names[index], ", but labels must be all names, or all whole numbers from 0");
  std::vector<int64_t> labels;
  std::vector<std::string> classes;
  if (training_classes != nullptr) {
    classes = *training_classes;
  } else if (!are_numbers) {
    const std::set<std::string> distinct(names.begin(), names.end());
    classes.assign(distinct.begin(), distinct.end());
  }
  for (const std::string& name : names) {
    const auto found = std::ranges::lower_bound(classes, name);
    const bool is_named = found != classes.end() && *found == name;
    if (!is_named && !(are_numbers && classes.empty()))
      fail(samples[labels.size()].name(), " has the class ", name,
           ", which the training pictures lack");
    labels.push_back(is_named ? found - classes.begin() : as_number(name).value());
  }
  return {std::move(labels), std::move(classes)};
}

}  // namespace train
