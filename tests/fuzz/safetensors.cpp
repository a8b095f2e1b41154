#include "train/files/safetensors.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>

#include "tests/fuzz/target.hpp"

namespace fuzz {
namespace {

void try_file(std::string_view bytes) {
  std::optional<train::SafetensorsReader> file;
  try {
    file.emplace(file_of(bytes));
  } catch (const train::Error&) {
    return;
  }
  // Once the table has been accepted, even an Error is a finding.
  for (const auto& [name, entry] : file->entries()) {
    require(entry.offset <= bytes.size() && entry.bytes <= bytes.size() - entry.offset,
            "a tensor lies inside the file");
    require(std::ranges::equal(file->read(entry),
                               std::as_bytes(std::span(bytes.substr(entry.offset, entry.bytes)))),
            "a tensor is read from its place");
    const std::vector<float> values = train::read_floats(file->path(), entry);
    require(std::ssize(values) == train::element_count(entry.shape), "values fill the shape");
    require(file->is_finite(entry) ==
                std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
            "is_finite agrees with the values");
    int64_t stride = 1;
    for (const int64_t size : std::views::reverse(entry.shape))
      require(!__builtin_mul_overflow(stride, size, &stride), "a shape has strides");
  }
}

}  // namespace

void try_input(std::string_view input) {
  try_file(input);
  // Few mutations of a table keep its length right. So try it too as a table, a zero byte and data.
  const std::string table(input.substr(0, input.find('\0')));
  const uint64_t length = table.size();
  try_file(std::string(reinterpret_cast<const char*>(&length), sizeof length) + table +
           std::string(input.substr(std::min(table.size() + 1, input.size()))));
}

}  // namespace fuzz
