// What one group of NCCL calls does once its stream reaches it.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "tests/gpusim/runtime/nccl_wires.hpp"

namespace gpusim {

struct DeviceBytes {
  const void* data;
  uint64_t size;
  int device;

  DeviceBytes cut(uint64_t first, uint64_t count) const;
  void check() const;
  // In a dry run, memory has no bytes.
  std::string read() const;
  void write(std::string_view bytes) const;
};

class NcclKernel {
 public:
  using Arrivals = std::vector<std::string>;

  // One call: what it sends and expects, and what it makes of all that it has received.
  struct Operation {
    Channel channel;
    std::vector<std::pair<int, DeviceBytes>> sends;
    std::vector<std::pair<int, uint64_t>> receives;
    std::optional<DeviceBytes> output;
    std::function<void(const Arrivals&)> finish;
  };

  void add(Operation operation);
  // Whether all the peers that it needs have asked for their connections too.
  bool connect(Wires& wires) const;

  void start();
  // True once it is done. Otherwise `lost` gets a peer that it waits for and that has exited.
  bool advance(Wires& wires, std::optional<int>& lost);
  // Leaves plausible rubbish in the outputs.
  void abandon() const;

 private:
  struct Flow {
    Channel channel;
    int peer;
    bool receives;
    std::string frame;  // a length, and that many bytes
    size_t moved = 0;
    uint64_t expected = 0;
    std::string* arrival = nullptr;

    bool advance(Wires& wires);
  };

  std::vector<Operation> operations_;
  std::vector<Arrivals> arrivals_;
  std::list<Flow> flows_;
};

}  // namespace gpusim
