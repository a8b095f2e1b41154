#include "train/data/tar.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <utility>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr int64_t kBlock = 512, kLongestNote = 1 << 16;

std::string read_at(std::FILE* file, int64_t offset, int64_t count) {
  std::string bytes(count, '\0');
  bytes.resize(fseeko(file, offset, SEEK_SET) == 0 ? std::fread(bytes.data(), 1, count, file) : 0);
  return bytes;
}

std::string text_in(std::string_view field) {
  return std::string(field.substr(0, field.find('\0')));
}

// -1 if it is none.
int64_t number_in(std::string_view text, int base) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  int64_t value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value, base);
  return std::max<int64_t>(value, -1);
}

int64_t size_in(std::string_view header) {
  const std::string_view field = header.substr(124, 12);
  if (field.front() != '\x80') return number_in(field, 8);
  uint64_t size = 0;
  for (const char byte : field.substr(4)) size = size << 8 | static_cast<uint8_t>(byte);
  return size > INT64_MAX ? -1 : static_cast<int64_t>(size);
}

bool has_right_checksum(std::string header) {
  const int64_t stated = number_in(std::string_view(header).substr(148, 8), 8);
  header.replace(148, 8, 8, ' ');
  int64_t sum = 0;
  for (const char byte : header) sum += static_cast<uint8_t>(byte);
  return sum == stated;
}

std::string name_in(std::string_view header) {
  const bool has_prefix = text_in(header.substr(257, 6)) == "ustar" && header[345] != '\0';
  return (has_prefix ? text_in(header.substr(345, 155)) + "/" : "") +
         text_in(header.substr(0, 100));
}

// What the entries before a member say of it.
struct Notes {
  std::optional<std::string> name;
  std::optional<int64_t> bytes;

  // Each record is "LENGTH key=value\n".
  void read_pax(std::string_view records) {
    while (!records.empty()) {
      const int64_t length = number_in(records, 10);
      const size_t space = records.find(' ');
      if (length < 1 || length > std::ssize(records) || space >= static_cast<size_t>(length) - 1)
        fail("has a damaged pax header");
      const std::string_view record = records.substr(space + 1, length - space - 2);
      if (record.starts_with("path=")) name = text_in(record.substr(5));
      if (record.starts_with("size=")) bytes = number_in(record.substr(5), 10);
      records.remove_prefix(length);
    }
  }
};

// An archive ends in two blocks of zeros, and as many more as fill a record: of 20 blocks, or of a
// power of two. A download that made its file first, and then stopped, leaves more.
void check_ending(int64_t zeros, int64_t end) {
  if (zeros > kBlock + std::max(20 * kBlock, end & -end))
    fail("has ", zeros, " bytes of zeros at byte ", end - zeros,
         ", as if it had not been written whole");
}

void list_into(std::FILE* file, std::vector<TarMember>& files) {
  const int64_t end = fseeko(file, 0, SEEK_END) == 0 ? ftello(file) : 0;
  Notes notes;
  for (int64_t offset = 0, zeros = 0;;) {
    const std::string header = read_at(file, offset, kBlock);
    if (offset == 0 && header.starts_with("\x1f\x8b"))
      fail("is compressed; unpack it with gunzip, to a plain .tar");
    const bool is_zero = header.find_first_not_of('\0') == std::string::npos;
    if (std::ssize(header) < kBlock && is_zero && zeros > 0) return check_ending(zeros, end);
    if (std::ssize(header) < kBlock) fail(end == 0 ? "is empty" : "was cut short");
    if (is_zero) {  // another archive may follow, as cat leaves them
      zeros += kBlock, offset += kBlock;
      continue;
    }
    if (zeros > 0) check_ending(std::exchange(zeros, 0), offset);
    if (!has_right_checksum(header)) fail("is damaged at byte ", offset, ", or is not a tar file");
    const char kind = header[156];
    const bool is_note = kind == 'L' || kind == 'K' || kind == 'x' || kind == 'g';
    const int64_t bytes = is_note ? size_in(header) : notes.bytes.value_or(size_in(header));
    offset += kBlock;
    if (bytes < 0 || (is_note && bytes > kLongestNote))
      fail("is damaged at byte ", offset - kBlock);
    if (bytes > end - offset) fail("was cut short inside ", notes.name.value_or(name_in(header)));
    if (kind == 'L') notes.name = text_in(read_at(file, offset, bytes));
    if (kind == 'x') notes.read_pax(read_at(file, offset, bytes));
    // A link is listed as empty, so that whoever wants it says so.
    if (!is_note && kind != '5')
      files.push_back({notes.name.value_or(name_in(header)), offset, bytes});
    if (!is_note) notes = {};
    offset += (bytes + kBlock - 1) / kBlock * kBlock;
  }
}

}  // namespace

TarListing list_tar(std::FILE* file) {
  TarListing listing;
  try {
    list_into(file, listing.files);
  } catch (const Error& error) {
    listing.damage = error.what();
  }
  return listing;
}

}  // namespace train
