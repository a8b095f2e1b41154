#include "train/files/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "train/base/error.hpp"
#include "train/base/text.hpp"

namespace train {

void fail_on_file(const std::string& action, const fs::path& path) {
  const std::string reason = std::strerror(errno);
  fail("could not ", action, " ", path, ": ", reason);
}

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode));
  if (!file) fail_on_file(*mode == 'r' ? "open" : "write", path);
  return file;
}

File open_nameless_file(const fs::path& folder) {
  std::string name = folder / ".halotile-XXXXXX";
  const int number = mkostemp(name.data(), O_CLOEXEC);
  if (number < 0) fail_on_file("make a temporary file in", folder);
  unlink(name.c_str());
  return File(fdopen(number, "w+b"));
}

std::string extension_of(const fs::path& path) { return in_lower_case(path.extension()); }

void read_in_pieces(const fs::path& path,
                    const std::function<void(std::span<const std::byte>)>& consume) {
  const File file = open_file(path, "rb");
  std::vector<std::byte> piece(size_t{1} << 18);
  while (const size_t count = std::fread(piece.data(), 1, piece.size(), file.get()))
    consume(std::span<const std::byte>(piece.data(), count));
  if (std::ferror(file.get()) != 0) fail_on_file("read", path);
}

void Checksum::add(std::span<const std::byte> data) {
  if (data.empty()) return;
  bytes += data.size();
  crc32 = crc32_z(crc32, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

Checksum checksum_of(const fs::path& path) {
  Checksum checksum;
  read_in_pieces(path, [&](std::span<const std::byte> piece) { checksum.add(piece); });
  return checksum;
}

AtomicFile::AtomicFile(fs::path target)
    : target_(std::move(target)),
      temporary_(target_.string() + ".partial"),
      file_(std::fopen(temporary_.c_str(), "wb")) {
  if (!file_) fail_on_file("write", target_);
}

AtomicFile::~AtomicFile() {
  if (file_) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> data) {
  if (!data.empty() && std::fwrite(data.data(), data.size(), 1, file_.get()) != 1)
    fail_on_file("write", target_);
  checksum_.add(data);
}

Checksum AtomicFile::commit() {
  if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0)
    fail_on_file("write", target_);
  rename_durably(temporary_, target_);
  file_.reset();
  return checksum_;
}

void write_file(const fs::path& path, const std::string& contents) {
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(contents)));
  file.commit();
}

void copy_file_atomically(const fs::path& from, const fs::path& to) {
  AtomicFile file(to);
  read_in_pieces(from, [&](std::span<const std::byte> piece) { file.write(piece); });
  file.commit();
}

void copy_if_changed(const fs::path& from, const fs::path& to) {
  if (fs::is_regular_file(to) && checksum_of(from) == checksum_of(to)) return;
  make_folders(to.parent_path());
  copy_file_atomically(from, to);
}

void make_folders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("could not make the folder ", path, ": ", error.message());
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_on_file("write", to);
  // Some file systems cannot sync a folder, and the rename stands either way.
  if (const File folder{std::fopen(fs::absolute(to).parent_path().c_str(), "r")})
    fsync(fileno(folder.get()));
}

FolderLock::FolderLock(const fs::path& folder, Use use) : folder_(open_file(folder, "r")) {
  // The ranks of a run that has just been killed take a moment to go.
  constexpr int kTries = 150;
  constexpr int kPauseMicroseconds = 20'000;
  for (int tries = 1;
       flock(fileno(folder_.get()), (use == Use::writing ? LOCK_EX : LOCK_SH) | LOCK_NB) != 0;
       ++tries) {
    if (errno != EWOULDBLOCK) return;  // a file system without locks
    if (tries == kTries)
      fail("another run is ", use == Use::writing ? "using " : "writing to ", folder,
           "; stop it, wait for it, or choose another folder");
    usleep(kPauseMicroseconds);
  }
}

}  // namespace train
