#include "tests/gpusim/runtime/nccl_kernel.hpp"

#include <set>

#include "tests/gpusim/runtime/library.hpp"

namespace gpusim {
namespace {

constexpr size_t kHead = sizeof(uint64_t);
constexpr char kRubbish = 0x3d;  // a small, finite number in every float format

uint64_t on_the_wire(uint64_t bytes) { return settings().dry ? 0 : bytes; }

}  // namespace

DeviceBytes DeviceBytes::cut(uint64_t first, uint64_t count) const {
  return {static_cast<const char*>(data) + first, count, device};
}

void DeviceBytes::check() const {
  if (size > 0) device_span(data, size, device, "NCCL");
}

std::string DeviceBytes::read() const {
  if (on_the_wire(size) == 0) return {};
  const Span span = device_span(data, size, device, "NCCL");
  if (span.region->run_end(span.offset, size, true) < span.offset + size)
    stop(text("unwritten memory: NCCL reads from ", allocations().describe(span.address)));
  return {reinterpret_cast<const char*>(span.data), size};
}

void DeviceBytes::write(std::string_view bytes) const {
  if (on_the_wire(size) == 0) return;
  const Span span = device_span(data, size, device, "NCCL");
  std::memcpy(span.data, bytes.data(), size);
  span.region->set_written(span.offset, size);
}

void NcclKernel::add(Operation operation) {
  for (const auto& [peer, bytes] : operation.sends) bytes.check();
  if (operation.output) operation.output->check();
  operations_.push_back(std::move(operation));
}

bool NcclKernel::connect(Wires& wires) const {
  bool all = true;
  for (const Operation& operation : operations_) {
    for (const auto& send : operation.sends) all &= wires.connect(operation.channel, send.first);
    for (const auto& from : operation.receives) all &= wires.connect(operation.channel, from.first);
  }
  return all;
}

void NcclKernel::start() {
  arrivals_.reserve(operations_.size());
  for (const Operation& operation : operations_) {
    for (const auto& [peer, source] : operation.sends) {
      const uint64_t length = on_the_wire(source.size);
      flows_.push_back(
          {operation.channel, peer, false,
           std::string(reinterpret_cast<const char*>(&length), kHead) + source.read()});
    }
    std::string* arrival = arrivals_.emplace_back(operation.receives.size()).data();
    for (const auto& [peer, bytes] : operation.receives)
      flows_.push_back(
          {operation.channel, peer, true, std::string(kHead, 0), 0, on_the_wire(bytes), arrival++});
  }
}

bool NcclKernel::Flow::advance(Wires& wires) {
  while (moved < frame.size()) {
    const size_t count = receives
                             ? wires.read(channel, peer, std::span(frame).subspan(moved))
                             : wires.write(channel, peer, std::string_view(frame).substr(moved));
    if (count == 0) return false;
    moved += count;
    if (!receives || moved != kHead) continue;
    uint64_t length = 0;
    std::memcpy(&length, frame.data(), kHead);
    frame.resize(kHead + length);
  }
  if (!receives) return true;
  // As recorded: a short message leaves its receiver waiting, and a long one spoils half of it.
  if (frame.size() - kHead < expected) return false;
  *arrival = frame.substr(kHead, frame.size() - kHead > expected ? expected / 2 : expected);
  arrival->resize(expected, kRubbish);
  return true;
}

bool NcclKernel::advance(Wires& wires, std::optional<int>& lost) {
  std::set<std::tuple<Channel, int, bool>> busy;  // messages on one ring go in order
  flows_.remove_if([&](Flow& flow) {
    const std::tuple ring{flow.channel, flow.peer, flow.receives};
    if (busy.contains(ring)) return false;
    const bool had_exited = wires.has_exited(flow.peer);  // first, as it may write and then go
    if (flow.advance(wires)) return true;
    if (had_exited) lost = flow.peer;
    busy.insert(ring);
    return false;
  });
  if (!flows_.empty()) return false;
  for (size_t i = 0; i < operations_.size() && !settings().dry; ++i)
    if (operations_[i].finish) operations_[i].finish(arrivals_[i]);
  return true;
}

void NcclKernel::abandon() const {
  for (const Operation& operation : operations_)
    if (const auto& output = operation.output)
      output->write(std::string(on_the_wire(output->size), kRubbish));
}

}  // namespace gpusim
