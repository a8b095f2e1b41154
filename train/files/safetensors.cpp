#include "train/files/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "train/files/json.hpp"

namespace train {
namespace {

constexpr uint64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxTableBytes = uint64_t{4} << 20;

size_t width_of(ht_dtype dtype) { return dtype == HT_FLOAT32 ? 4 : 2; }

// Json::get would cut 2.5 to 2, and has no defined result for 1e300.
Shape whole_numbers(const Json& description, const char* key) {
  const Json& list = description.at(key);
  for (const Json& number : list)
    if (!number.is_number_unsigned() || number.get<uint64_t>() > INT64_MAX)
      fail("has ", json_line(number).substr(0, 40), " in its ", key,
           ", which must hold whole numbers from 0 to 2^63 - 1");
  return list.get<Shape>();
}

// Throws the reason why the description is wrong.
SafetensorsReader::Entry parse_entry(const Json& description, uint64_t data_start) {
  const auto dtype_name = description.at("dtype").get<std::string>();
  const std::map<std::string, ht_dtype> dtypes{
      {"F32", HT_FLOAT32}, {"F16", HT_FLOAT16}, {"BF16", HT_BFLOAT16}};
  if (!dtypes.contains(dtype_name)) fail("is ", dtype_name, ", but must be F32, F16 or BF16");
  const Shape offsets = whole_numbers(description, "data_offsets");
  if (offsets.size() != 2) fail("has data_offsets ", shape_text(offsets), ", but needs two");
  const uint64_t first = offsets[0], end = offsets[1];
  SafetensorsReader::Entry entry{dtypes.at(dtype_name), whole_numbers(description, "shape"),
                                 data_start + first, end - first};
  // Sizes of 0 are left out of this, since even an empty tensor's strides must not overflow.
  auto room = static_cast<int64_t>(width_of(entry.dtype));
  for (const int64_t size : entry.shape)
    if (size != 0 && __builtin_mul_overflow(room, size, &room))
      fail("has shape ", shape_text(entry.shape), ", which is too large for any tensor");
  if (first > end || element_count(entry.shape) * width_of(entry.dtype) != entry.bytes)
    fail("has shape ", shape_text(entry.shape), ", which does not fit its bytes ", first, " to ",
         end);
  return entry;
}

void read_exactly(std::FILE* file, const fs::path& path, uint64_t offset, std::span<std::byte> to) {
  if (fseeko(file, static_cast<off_t>(offset), SEEK_SET) != 0 ||
      (!to.empty() && std::fread(to.data(), 1, to.size(), file) != to.size()))
    fail("could not read ", to.size(), " bytes at ", offset, " in ", path,
         "; has it been changed?");
}

float from_fp16(uint16_t bits) {
  // The same bits in a float's place are 2^112 times too small, subnormals included.
  const float size = std::bit_cast<float>((bits & 0x7fffU) << 13) * 0x1p112F;
  const float value = size < 0x1p16F ? size : size == 0x1p16F ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -value : value;
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const fs::path& path, const Contents& contents,
                                     const SafetensorsNotes& notes)
    : file_(path) {
  Json table{{"__metadata__", {{"format", "pt"}}}};
  for (const auto& [key, text] : notes) table["__metadata__"][key] = text;
  int64_t offset = 0;
  for (const auto& [name, shape] : contents) {
    const int64_t end = offset + element_count(shape) * int64_t{sizeof(float)};
    table[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = json_line(table);
  text.append(-text.size() % 8, ' ');  // so that readers can map the data aligned
  const uint64_t length = text.size();
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(std::as_bytes(std::span(text)));
}

SafetensorsReader::SafetensorsReader(fs::path path)
    : path_(std::move(path)), file_(open_file(path_, "rb")) {
  const uint64_t size = fs::file_size(path_);
  uint64_t length = 0;
  if (size >= kLengthBytes) std::memcpy(&length, read_at(0, kLengthBytes).data(), kLengthBytes);
  if (length == 0 || length > kMaxTableBytes || kLengthBytes + length > size)
    fail(path_, " is cut short or is not a safetensors file: it has ", size,
         " bytes and claims a table of ", length, " (the limit is 4 MiB); fetch it again");
  const std::vector<std::byte> text = read_at(kLengthBytes, length);
  const Json table = parse_json(std::string(reinterpret_cast<const char*>(text.data()), length),
                                concat("the table in ", path_));

  std::vector<std::pair<uint64_t, uint64_t>> extents;
  for (const auto& [name, description] : table.items()) {
    if (name == "__metadata__") {
      for (const auto& [key, note] : description.items())
        if (note.is_string()) notes_[key] = note.get<std::string>();
      continue;
    }
    try {
      const Entry& entry = entries_[name] = parse_entry(description, kLengthBytes + length);
      extents.emplace_back(entry.offset, entry.bytes);
    } catch (const Json::exception&) {
      fail(path_, ": tensor ", name, " lacks a sound dtype, shape or data_offsets");
    } catch (const Error& error) {
      fail(path_, ": tensor ", name, " ", error.what());
    }
  }
  std::ranges::sort(extents);
  uint64_t end = kLengthBytes + length;
  for (const auto& [offset, bytes] : extents) {
    if (offset != end) fail(path_, " is damaged: its tensors overlap or leave a gap at byte ", end);
    end += bytes;
  }
  if (end != size)
    fail(path_, " is damaged: it has ", size, " bytes, but its table needs ", end,
         "; fetch it again");
}

std::vector<std::byte> SafetensorsReader::read(const Entry& entry) const {
  return read_at(entry.offset, entry.bytes);
}

bool SafetensorsReader::is_finite(const Entry& entry) const {
  // The exponent lies in the last two bytes of each value, and is all ones for NaN and infinity.
  const uint16_t exponent = entry.dtype == HT_FLOAT16 ? 0x7c00 : 0x7f80;
  const size_t width = width_of(entry.dtype);
  const std::vector<std::byte> bytes = read(entry);
  for (size_t end = width; end <= bytes.size(); end += width) {
    uint16_t top = 0;
    std::memcpy(&top, &bytes[end - sizeof top], sizeof top);
    if ((top & exponent) == exponent) return false;
  }
  return true;
}

std::vector<std::byte> SafetensorsReader::read_at(uint64_t offset, uint64_t count) const {
  std::vector<std::byte> bytes(count);
  read_at(offset, bytes);
  return bytes;
}

void SafetensorsReader::read_at(uint64_t offset, std::span<std::byte> to) const {
  read_exactly(file_.get(), path_, offset, to);
}

fs::path find_weights(const fs::path& folder) {
  for (const char* variant : {"", ".fp32", ".bf16", ".fp16"})
    if (fs::path file = folder / concat("diffusion_pytorch_model", variant, ".safetensors");
        fs::exists(file))
      return file;
  return {};
}

std::vector<float> read_floats(const fs::path& path, const SafetensorsReader::Entry& entry) {
  const File file = open_file(path, "rb");
  std::vector<float> values(entry.bytes / width_of(entry.dtype));
  if (entry.dtype == HT_FLOAT32) {
    read_exactly(file.get(), path, entry.offset, std::as_writable_bytes(std::span(values)));
    return values;
  }
  std::vector<uint16_t> halves(values.size());
  read_exactly(file.get(), path, entry.offset, std::as_writable_bytes(std::span(halves)));
  std::ranges::transform(halves, values.begin(), [&](uint16_t bits) {
    return entry.dtype == HT_FLOAT16 ? from_fp16(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
  });
  return values;
}

}  // namespace train
