// Reading and writing files, with errors that name them and writes that are whole or absent.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace train {

namespace fs = std::filesystem;

[[noreturn]] void fail_on_file(const std::string& action, const fs::path& path);  // with errno

struct FileCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, FileCloser>;
File open_file(const fs::path& path, const char* mode);
// Open to read and write. It goes when it is closed, even if the program is killed.
File open_nameless_file(const fs::path& folder);

// In lower case, with its dot.
std::string extension_of(const fs::path& path);

void read_in_pieces(const fs::path& path,
                    const std::function<void(std::span<const std::byte>)>& consume);

// An empty file in a folder whose contents halotile may replace.
constexpr const char* kOwnFolderMark = ".halotile";

struct Checksum {
  uint64_t bytes = 0;
  uint32_t crc32 = 0;
  void add(std::span<const std::byte> data);
  bool operator==(const Checksum&) const = default;
};
Checksum checksum_of(const fs::path& path);

template <class Array>
uint32_t crc32_of(const Array& array) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(array)));
  return checksum.crc32;
}

// Writes beside the target, and takes its place only on commit, once the bytes are on the disk.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path target);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> data);
  Checksum commit();

 private:
  fs::path target_, temporary_;
  File file_;
  Checksum checksum_;
};

void write_file(const fs::path& path, const std::string& contents);
void copy_file_atomically(const fs::path& from, const fs::path& to);
// Leaves a copy that is already there alone.
void copy_if_changed(const fs::path& from, const fs::path& to);
void make_folders(const fs::path& path);
// Renames, and makes the new name survive a power cut.
void rename_durably(const fs::path& from, const fs::path& to);

// Keeps writers out of a folder, and a writer's keeps readers out, until this process and its
// children have all ended.
class FolderLock {
 public:
  enum class Use { writing, reading };
  explicit FolderLock(const fs::path& folder, Use use = Use::writing);

 private:
  File folder_;
};

}  // namespace train
