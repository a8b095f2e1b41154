#include "train/files/file.hpp"

#include <iconv.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>
#include <vector>

#include "train/base/error.hpp"

namespace train {
namespace {

template <class Consume>
void read_in_pieces(const fs::path& path, const Consume& consume) {
  const File file = open_file(path, "rb");
  std::vector<std::byte> piece(size_t{1} << 18);
  while (const size_t count = std::fread(piece.data(), 1, piece.size(), file.get()))
    consume(std::span<const std::byte>(piece.data(), count));
  if (std::ferror(file.get()) != 0) fail_on_file("read", path);
}

std::optional<std::string> to_utf8(std::string text, const char* encoding) {
  std::string result(3 * text.size(), '\0');
  char* in = text.data();
  char* out = result.data();
  size_t in_left = text.size();
  size_t out_left = result.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  result.resize(result.size() - out_left);
  return in_left == 0 ? std::optional(std::move(result)) : std::nullopt;
}

bool starts_as_utf16(const std::string& text) {
  return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
}

std::string without_mark(std::string text) {
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : std::move(text);
}

// So that one row in a legacy encoding spoils no other.
std::optional<std::string> decode_each_line(const std::string& bytes) {
  std::string text;
  for (size_t start = 0, end = 0; start < bytes.size(); start = end) {
    end = std::min(bytes.find('\n', start), bytes.size() - 1) + 1;
    const std::string line = bytes.substr(start, end - start);
    const bool is_ascii = std::ranges::all_of(line, [](unsigned char each) { return each < 0x80; });
    std::optional<std::string> decoded = is_ascii ? line : to_utf8(line, "UTF-8");
    if (!decoded) decoded = to_utf8(line, "WINDOWS-1252");
    if (!decoded) return std::nullopt;
    text += *decoded;
  }
  return text;
}

}  // namespace

void fail_on_file(const std::string& action, const fs::path& path) {
  const std::string reason = std::strerror(errno);
  fail("could not ", action, " ", path, ": ", reason);
}

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode));
  if (!file) fail_on_file(*mode == 'r' ? "open" : "write", path);
  return file;
}

std::string read_text(const fs::path& path, int most_mib) {
  std::string text;
  read_in_pieces(path, [&](std::span<const std::byte> piece) {
    text.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    if (text.size() > static_cast<size_t>(most_mib) << 20)
      fail(path, " is larger than ", most_mib,
           " MiB, the limit for such a file; is it the right one?");
  });
  if (starts_as_utf16(text)) {
    const auto converted = to_utf8(text, "UTF-16");
    if (!converted) fail(path, " starts as UTF-16 but cannot be read as that; save it as UTF-8");
    text = *converted;
  }
  for (size_t i = 0; i < text.size(); ++i)
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  return without_mark(text);
}

std::string decode_typed_text(std::string bytes) {
  std::optional<std::string> text = to_utf8(bytes, starts_as_utf16(bytes) ? "UTF-16" : "UTF-8");
  if (!text && !starts_as_utf16(bytes)) text = decode_each_line(without_mark(std::move(bytes)));
  if (!text || text->find('\0') != std::string::npos)
    fail("is not text in UTF-8, marked UTF-16 or Windows-1252; save it as UTF-8");
  return without_mark(*text);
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
