#include "train/data/listing.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <set>

#include "train/base/error.hpp"
#include "train/base/text.hpp"
#include "train/data/tar.hpp"

namespace train {
namespace {

constexpr int kDeepestFolder = 32;
constexpr int64_t kMostCaptionMib = 1, kMostMetadataMib = 1024;

// Those that halotile cannot decode are listed too, so that none is passed over in silence.
bool names_a_picture(const std::string& extension) {
  constexpr std::string_view kExtensions[] = {".png",  ".jpg",  ".jpeg", ".jpe", ".jfif",
                                              ".webp", ".gif",  ".bmp",  ".tif", ".tiff",
                                              ".heic", ".avif", ".jxl"};
  return std::ranges::count(kExtensions, extension) > 0;
}

bool is_hidden(const fs::path& name) {
  return (name.string().starts_with('.') && name != ".." && name != ".") || name == "__MACOSX";
}

bool names_metadata(const fs::path& path) {
  const std::string name = in_lower_case(path.filename());
  return name == "metadata.jsonl" || name == "metadata.csv";
}

// Whether it is a kind of file that lies beside pictures, and is nobody's picture.
bool names_text(const std::string& extension) {
  constexpr std::string_view kExtensions[] = {".txt", ".caption", ".cls", ".json", ".jsonl",
                                              ".csv", ".md",      ".xmp", ".yaml"};
  return std::ranges::count(kExtensions, extension) > 0;
}

bool is_a_runs_folder(const fs::path& folder) {
  std::error_code absent;
  return fs::exists(folder / "metrics.jsonl", absent) &&
         fs::is_directory(folder / "checkpoints", absent);
}

// What lies beside a picture, by extension.
using Companions = std::map<std::string, Place>;

// A caption file that is too large or not text leaves its picture out.
void add_sample(Listing& listing, Sample sample, const Companions& beside) {
  Description& known = sample.description;
  for (const std::string extension : {".txt", ".caption", ".cls", ".json"}) {
    const auto found = beside.find(extension);
    const bool is_known = extension == ".json"
                              ? known.caption && known.label
                              : (extension == ".cls" ? known.label : known.caption).has_value();
    if (found == beside.end() || is_known) continue;
    try {
      std::string bytes = found->second.read(kMostCaptionMib);
      if (extension == ".json") {
        const Description more = read_description(std::move(bytes));
        known = {known.caption ? known.caption : more.caption,
                 known.label ? known.label : more.label};
      } else {
        (extension == ".cls" ? known.label : known.caption) = read_caption(std::move(bytes));
      }
    } catch (const Error& error) {
      listing.problems.push_back(
          concat(sample.name(), " has a ", extension, " file that ", error.what()));
      return;
    }
  }
  listing.samples.push_back(std::move(sample));
}

// Those of `first`, and then what `second` has besides.
Companions merged(Companions first, const Companions& second) {
  first.insert(second.begin(), second.end());
  return first;
}

// Up to the name's first dot, which is WebDataset's key.
std::string short_key(const std::string& key) {
  return key.substr(0, key.find('.', key.rfind('/') + 1));
}

void add_tar(Listing& listing, const fs::path& path) {
  const TarListing tar = list_tar(open_file(path, "rb").get());
  std::map<std::string, Companions> by_key, by_short_key;
  std::set<std::string> keys_of_pictures;
  for (const auto& [name, offset, bytes] : tar.files) {
    const fs::path member = fs::path(name).lexically_normal();
    if (std::ranges::any_of(member, is_hidden)) continue;
    if (names_metadata(member))
      listing.problems.push_back(
          concat(name, " in ", path.string(), " is read only from a folder; unpack the tar file"));
    const std::string key = fs::path(member).replace_extension();
    if (names_a_picture(extension_of(member))) keys_of_pictures.insert(key);
    if (!by_key[key].try_emplace(extension_of(member), Place{path, offset, bytes}).second)
      listing.problems.push_back(
          concat(path.string(), " has ", name, " twice; the second is left out"));
  }
  // Such as a.caption.txt for a.image.png; but a.1.txt is a.1.png's alone.
  for (const auto& [key, members] : by_key)
    if (!keys_of_pictures.contains(key))
      by_short_key[short_key(key)].insert(members.begin(), members.end());
  // The last sample of a damaged file may have lost its caption.
  const int64_t doubtful = tar.damage.empty() || tar.files.empty() ? -1 : tar.files.back().offset;
  for (const auto& [key, members] : by_key) {
    if (std::ranges::any_of(members,
                            [&](const auto& each) { return each.second.offset == doubtful; }))
      continue;
    for (const auto& [extension, place] : members)
      if (names_a_picture(extension))
        add_sample(listing, {key, place}, merged(members, by_short_key[short_key(key)]));
  }
  if (!tar.damage.empty())
    listing.problems.push_back(
        concat(path.string(), " ", tar.damage, "; its samples from there on are left out"));
}

class Walker {
 public:
  Walker(fs::path root, fs::path ignored) : root_(std::move(root)), ignored_(std::move(ignored)) {}

  Listing list() {
    walk("", 0);
    for (auto& [key, row] : rows_)
      listing_.problems.push_back(
          concat(row.first, " names ", key, ", but no picture has exactly that name"));
    return std::move(listing_);
  }

 private:
  void walk(const fs::path& folder, int depth) {
    if (depth > kDeepestFolder)
      fail(root_ / folder, " lies more than ", kDeepestFolder,
           " folders deep, which is the limit; does a link lead in a circle?");
    std::vector<fs::path> files, folders;
    std::error_code error, not_there;
    for (const auto& entry : fs::directory_iterator(root_ / folder, error)) {
      if (is_hidden(entry.path().filename())) continue;
      const bool is_folder = entry.is_directory(not_there);
      if (is_folder && (fs::equivalent(entry, ignored_, not_there) || is_a_runs_folder(entry)))
        continue;
      (is_folder ? folders : files).push_back(folder / entry.path().filename());
    }
    if (error) fail("could not list ", root_ / folder, ": ", error.message());
    std::ranges::sort(files);
    std::ranges::sort(folders);
    add_files(folder, files);
    for (const fs::path& inner : folders) walk(inner, depth + 1);
  }

  void add_files(const fs::path& folder, const std::vector<fs::path>& files) {
    std::map<fs::path, Companions> by_stem;
    for (const fs::path& file : files) {
      if (names_metadata(file)) read_metadata(folder, root_ / file);
      // In a folder, a .json beside a picture is some program's own.
      if (extension_of(file) != ".json" && !names_a_picture(extension_of(file)))
        by_stem[file.stem()][extension_of(file)] = {root_ / file};
    }
    for (const fs::path& file : files) {
      if (is_tar(file)) add_tar(listing_, root_ / file);
      if (!is_tar(file) && !names_a_picture(extension_of(file)) && !names_text(extension_of(file)))
        listing_.strangers.push_back(root_ / file);
      if (!names_a_picture(extension_of(file))) continue;
      Sample sample{file, {root_ / file}};
      if (auto row = rows_.extract(sample.key)) sample.description = std::move(row.mapped().second);
      // a.txt, or else a.jpg.txt.
      add_sample(listing_, std::move(sample),
                 merged(by_stem[file.stem()], by_stem[file.filename()]));
    }
  }

  // Unlike one picture's, its damage would spoil them all, so that stops the listing.
  void read_metadata(const fs::path& folder, const fs::path& path) {
    std::vector<MetadataRow> rows;
    try {
      rows = (extension_of(path) == ".csv" ? read_csv
                                           : read_jsonl)(Place{path}.read(kMostMetadataMib));
    } catch (const Error& error) {
      fail(path, " ", error.what());
    }
    if (!rows.empty() && std::ranges::none_of(rows, [](const MetadataRow& row) {
          return row.description.caption || row.description.label;
        }))
      listing_.problems.push_back(
          concat(path.string(), " has no column named text, caption, prompt or label"));
    for (MetadataRow& row : rows) {
      const std::string where = concat(path.string(), ", line ", row.line, ",");
      fs::path key = (folder / row.file_name).lexically_normal();
      if (key.is_absolute()) key = key.lexically_proximate(fs::absolute(root_).lexically_normal());
      const auto [entry, is_new] = rows_.try_emplace(key, where, std::move(row.description));
      if (!is_new) fail(where, " and ", entry->second.first, " both describe ", key, "; keep one");
    }
  }

  fs::path root_, ignored_;
  Listing listing_;
  // By key: where a row is, and what it says. A folder's is read before what lies below it.
  std::map<std::string, std::pair<std::string, Description>> rows_;
};

}  // namespace

std::string Place::read(int64_t most_mib) const {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail("cannot be read: ", std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail("is not a regular file");
  const int64_t size = bytes < 0 ? status.st_size : bytes;
  if (size > most_mib << 20) fail("is larger than ", most_mib, " MiB, which is the limit");
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot be read: ", std::strerror(errno));
  std::string contents(size, '\0');
  if (fseeko(file.get(), offset, SEEK_SET) != 0 ||
      std::fread(contents.data(), 1, size, file.get()) != contents.size())
    fail("cannot be read whole");
  return contents;
}

std::string Sample::name() const {
  return place.bytes < 0 ? place.path : concat(key, " in ", place.path);
}

bool is_tar(const fs::path& path) {
  const std::string name = in_lower_case(path.filename());
  return name.ends_with(".tar") || name.ends_with(".tar.gz") || name.ends_with(".tgz");
}

Listing list_pictures(const fs::path& path, const fs::path& ignored) {
  if (fs::is_directory(path)) return Walker(path, ignored).list();
  Listing listing;
  add_tar(listing, path);
  return listing;
}

}  // namespace train
