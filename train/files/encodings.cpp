#include "train/files/encodings.hpp"

#include <iconv.h>

#include <algorithm>
#include <optional>

#include "train/base/error.hpp"

namespace train {
namespace {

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

}  // namespace train
