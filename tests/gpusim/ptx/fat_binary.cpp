#include "tests/gpusim/ptx/fat_binary.hpp"

#include <elf.h>

#include "tests/gpusim/base/bits.hpp"
#include "tests/gpusim/base/fault.hpp"

namespace gpusim {
namespace {

struct Wrapper {
  int32_t magic, version;
  const char* data;
};

struct Header {
  uint32_t magic;
  uint16_t version, bytes;
  uint64_t entries_bytes;
};

struct Entry {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t compressed_bytes, options_offset, isa_version, architecture;
  uint64_t name, flags;
};

constexpr uint16_t kPtx = 1, kMachineCode = 2;
constexpr uint64_t kArchitectureSpecific = 0x100000;

// .nv.info is a list of (format, attribute, size, value). A register count's value names a symbol.
void read_register_counts(const char* elf, Image& image) {
  constexpr uint8_t kSized = 4, kRegisterCount = 0x2f;
  const auto header = load<Elf64_Ehdr>(elf);
  const auto section = [&](size_t index) {
    return load<Elf64_Shdr>(elf + header.e_shoff + index * header.e_shentsize);
  };
  const auto name = [&](size_t table, size_t at) {
    return std::string_view(elf + section(table).sh_offset + at);
  };
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr info = section(index);
    if (name(header.e_shstrndx, info.sh_name) != ".nv.info") continue;
    const Elf64_Shdr symbols = section(info.sh_link);
    for (const char* at = elf + info.sh_offset; at < elf + info.sh_offset + info.sh_size;
         at += 4 + (at[0] == kSized ? load<uint16_t>(at + 2) : 0)) {
      if (at[0] != kSized || at[1] != kRegisterCount) continue;
      const auto symbol =
          load<Elf64_Sym>(elf + symbols.sh_offset + load<uint32_t>(at + 4) * sizeof(Elf64_Sym));
      image.registers.emplace(name(symbols.sh_link, symbol.st_name), load<int32_t>(at + 8));
    }
  }
}

}  // namespace

Image choose_image(const void* wrapper, const Architecture& arch) {
  const char* start = load<Wrapper>(wrapper).data;
  const auto header = load<Header>(start);
  Image image;
  int best_ptx = 0, best_code = 0;
  const char* code = nullptr;
  bool has_ptx = false;
  for (const char* at = start + header.bytes; at < start + header.bytes + header.entries_bytes;) {
    const auto entry = load<Entry>(at);
    const char* payload = at + entry.header_bytes;
    at = payload + entry.bytes;
    has_ptx |= entry.kind == kPtx;
    if (entry.compressed_bytes != 0)
      stop("unsupported: this program's GPU code is compressed; give nvcc --no-compress");
    const auto number = static_cast<int>(entry.architecture);
    const bool specific = (entry.flags & kArchitectureSpecific) != 0;
    if (specific ? number != arch.number : number > arch.number) continue;
    const int merit = 2 * number + (specific ? 1 : 0);
    if (entry.kind == kMachineCode && merit > best_code) best_code = merit, code = payload;
    if (entry.kind == kPtx && merit > best_ptx) {
      best_ptx = merit;
      image.ptx = {payload, strnlen(payload, entry.bytes)};
      image.ptx_architecture = number;
    }
  }
  if (!has_ptx || (code != nullptr && image.ptx.empty()))
    stop(
        text("unsupported: this program holds no PTX for ", arch.name,
             "; build it without -rdc and with, for example, -gencode arch=compute_80,code=[sm_80,",
             "compute_80]"));
  if (code != nullptr) read_register_counts(code, image);
  return image;
}

}  // namespace gpusim
