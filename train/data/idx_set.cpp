#include "train/data/idx_set.hpp"

#include <algorithm>
#include <map>

#include "train/base/text.hpp"
#include "train/data/idx.hpp"

namespace train {
namespace {

// One spelling for the forms in which these files circulate: unpacked or not, in either case, and
// with a dot or a dash before "idx".
std::string plain_name(const fs::path& path) {
  std::string name = in_lower_case(path.filename());
  for (char& c : name) c = c == '.' || c == '_' ? '-' : c;
  if (name.ends_with("-gz")) name.resize(name.size() - 3);
  for (const char* suffix : {"-ubyte", "-idx1", "-idx3", "-idx4", "-idx"})
    if (name.ends_with(suffix)) name.erase(name.rfind(suffix));
  return name;
}

// By plain name. Of a gzipped file and its unpacked copy, the copy wins.
std::map<std::string, fs::path> files_in(const fs::path& folder) {
  std::map<std::string, fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
    if (!entry.is_regular_file() || entry.path().filename().string().starts_with('.')) continue;
    fs::path& chosen = files[plain_name(entry.path())];
    if (chosen.empty() || entry.path() < chosen) chosen = entry.path();
  }
  return files;
}

std::optional<fs::path> sibling(const fs::path& path, const std::string& word,
                                const std::string& replacement) {
  std::string name = plain_name(path);
  const size_t at = name.rfind(word);
  if (at == std::string::npos) return std::nullopt;
  const auto files = files_in(path.parent_path());
  const auto found = files.find(name.replace(at, word.size(), replacement));
  return found == files.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<fs::path> find_idx_pictures(const fs::path& data) {
  if (!fs::is_directory(data)) return data;
  std::vector<fs::path> found;
  for (const auto& [name, path] : files_in(data))
    if (name.ends_with("images") && name.find("train") != std::string::npos) found.push_back(path);
  if (found.empty()) return std::nullopt;
  if (found.size() > 1)
    fail("data is ", data, ", which has several sets: ", join(found), "; name one");
  return found.front();
}

std::optional<fs::path> find_held_out_idx(const fs::path& training) {
  const auto found = sibling(training, "train", "t10k");
  return found ? found : sibling(training, "train", "test");
}

bool has_idx_labels(const fs::path& pictures) {
  return sibling(pictures, "images", "labels").has_value();
}

IdxSet load_idx_set(const fs::path& pictures, bool with_labels) {
  IdxArray array = read_idx(pictures);
  if (array.shape.size() < 3)
    fail(pictures, " has the shape ", shape_text(array.shape),
         ", but pictures need [N,H,W] or [N,H,W,C]; is it the labels?");
  array.shape.resize(4, 1);
  IdxSet dataset{array.shape, std::move(array.values), {}};
  if (!with_labels) return dataset;

  const auto path = sibling(pictures, "images", "labels");
  if (!path)
    fail("the model has num_class_embeds, but ", pictures,
         " has no labels beside it; add a file "
         "named like train-labels-idx1-ubyte.gz, or remove num_class_embeds");
  IdxArray labels = read_idx(*path);
  if (labels.shape != Shape{dataset.shape[0]})
    fail(*path, " has the shape ", shape_text(labels.shape),
         ", but needs one label for each of the ", dataset.shape[0], " pictures in ", pictures);
  dataset.labels = std::move(labels.values);
  return dataset;
}

}  // namespace train
