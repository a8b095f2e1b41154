#include "tests/gpusim/runtime/module.hpp"

#include <algorithm>

#include "tests/gpusim/isa/decoder.hpp"
#include "tests/gpusim/machine/report.hpp"
#include "tests/gpusim/ptx/fat_binary.hpp"
#include "tests/gpusim/runtime/api.hpp"
#include "tests/gpusim/runtime/queue.hpp"

namespace gpusim {
namespace {

// Nothing is read until it is first used.
struct Module {
  const void* wrapper;
  Image image;
  std::optional<ptx::Module> syntax;
  std::map<int, Symbols> variables;  // by device

  const Symbols& load();
};

struct Registered {
  Module* module;
  std::string_view name;
  std::map<int, Function> loaded;  // by device
};

// By host address. Made on first use, since registration runs among static constructors.
std::map<const void*, Registered>& registry() {
  static auto* const all = new std::map<const void*, Registered>;
  return *all;
}

const Symbols& Module::load() {
  if (!syntax) {
    image = choose_image(wrapper, settings().arch);
    require(!image.ptx.empty(), cudaErrorNoKernelImageForDevice);
    syntax = ptx::parse_module(image.ptx);
  }
  const auto [entry, is_new] = variables.try_emplace(current_device());
  for (const ptx::Variable& variable : syntax->variables) {
    if (!is_new || variable.external || variable.space == ".shared") continue;
    if (variable.starts_as_address) continue;
    const Allocation* made = allocations().allocate(current_device(), variable.bytes);
    require(made != nullptr, cudaErrorMemoryAllocation);
    entry->second[variable.name] = made->address;
    if (!made->region) continue;
    std::ranges::copy(variable.initial, reinterpret_cast<uint8_t*>(made->region->data()));
    made->region->set_written(0, variable.bytes);
  }
  return entry->second;
}

// Without machine code to read it from: the most that the kernel's bounds let the assembler use.
int guess_registers(const ptx::Function& function) {
  constexpr uint32_t kUnbounded = 32, kMost = 255;
  const auto product = [&](std::string_view name, uint32_t otherwise) {
    const auto found = function.directives.find(name);
    if (found == function.directives.end()) return otherwise;
    return found->second[0] * found->second[1] * found->second[2];
  };
  const uint64_t warps =
      round_up(product(".maxntid", 0), kLanes) / kLanes * product(".minnctapersm", 1);
  const uint32_t bounded =
      warps == 0 ? kUnbounded : kRegistersPerSm / kLanes / round_up(warps, 4) / 8 * 8;
  return static_cast<int>(product(".maxnreg", std::min(bounded, kMost)));
}

}  // namespace

Function& find_function(const void* stub) {
  require(registry().contains(stub), cudaErrorInvalidDeviceFunction);
  auto& [module, name, loaded] = registry().at(stub);
  if (loaded.contains(current_device())) return loaded.at(current_device());
  const Symbols& globals = module->load();
  require(module->syntax->kernels.contains(name), cudaErrorInvalidDeviceFunction);
  Function function{decode_kernel(*module->syntax, name, globals)};
  const auto counted = module->image.registers.find(name);
  function.registers = counted != module->image.registers.end()
                           ? counted->second
                           : guess_registers(function.kernel->function);
  function.ptx_architecture = module->image.ptx_architecture;
  function.max_dynamic_shared =
      kSharedWithoutOptIn - static_cast<int>(function.kernel->static_shared_bytes);
  return loaded[current_device()] = std::move(function);
}

std::byte* find_variable(const void* symbol) {
  require(registry().contains(symbol), cudaErrorInvalidSymbol);
  const Registered& variable = registry().at(symbol);
  const Symbols& addresses = variable.module->load();
  for (const ptx::Variable& each : variable.module->syntax->variables)
    if (each.starts_as_address && each.name == variable.name) stop(describe_unsupported(each));
  require(addresses.contains(variable.name), cudaErrorInvalidSymbol);
  const uint64_t address = addresses.at(variable.name);
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace gpusim

using namespace gpusim;

// What nvcc's generated code calls. A module's handle is the module.
extern "C" {

Module* __cudaRegisterFatBinary(const void* wrapper) { return new Module{wrapper}; }
void __cudaRegisterFatBinaryEnd(Module*) {}
char __cudaInitModule(Module*) { return 1; }

void __cudaRegisterFunction(Module* module, const void* stub, const char*, const char* name) {
  call([&] { registry()[stub] = {module, name}; });
}

void __cudaRegisterVar(Module* module, const void* symbol, const char*, const char* name) {
  call([&] { registry()[symbol] = {module, name}; });
}

// Work that nobody waited for still runs, so that its faults are seen.
void __cudaUnregisterFatBinary(Module* module) {
  if (!module->syntax) return;
  call([&] { queue().drain(); });
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

}  // extern "C"
