#include "train/data/idx.hpp"

#include <zlib.h>

#include <algorithm>
#include <optional>

#include "tests/fuzz/target.hpp"

namespace fuzz {
namespace {

std::optional<train::IdxArray> array_in(std::string_view bytes) try {
  train::IdxArray array = train::read_idx(file_of(bytes));
  require(!array.values.empty() && std::ssize(array.values) == train::element_count(array.shape),
          "values fill the shape");
  return array;
} catch (const train::Error&) {
  return std::nullopt;
}

std::string gzipped(std::string bytes) {
  constexpr int kGzipWithSmallestWindow = 16 + 9;  // which is the quickest to set up
  z_stream stream{};
  deflateInit2(&stream, 1, Z_DEFLATED, kGzipWithSmallestWindow, 1, Z_DEFAULT_STRATEGY);
  std::string packed(2 * bytes.size() + 64, '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  require(deflate(&stream, Z_FINISH) == Z_STREAM_END, "the input can be gzipped");
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

}  // namespace

void try_input(std::string_view input) {
  const auto plain = array_in(input);
  if (input.starts_with("\x1f\x8b")) return;
  // No mutation of a gzipped file keeps its checksum right.
  const auto unpacked = array_in(gzipped(std::string(input)));
  require(plain.has_value() == unpacked.has_value(), "gzip does not change the verdict");
  if (!plain) return;
  require(plain->shape == unpacked->shape && plain->values == unpacked->values,
          "gzip does not change the array");
  const std::string values(plain->values.begin(), plain->values.end());
  require(input.substr(4 + 4 * plain->shape.size()) == values, "values are all after the header");
}

}  // namespace fuzz
