// Streams, and the captures that turn their work into graphs.
#pragma once

#include <set>
#include <thread>

#include "tests/gpusim/runtime/api.hpp"
#include "tests/gpusim/runtime/queue.hpp"

namespace gpusim {

struct Node {
  Action action;
  int device;
  std::set<size_t> after;  // earlier nodes
};
using Graph = std::vector<Node>;

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  Graph graph;
  bool spoilt = false, ended = false;
};

// The stream that a handle names, the default ones included.
CUstream_st& find_stream(cudaStream_t handle);
// All that exist, and those destroyed with work still queued.
const std::vector<CUstream_st*>& streams();

// For calls that wait or allocate, which a capture in progress may forbid.
void require_no_strict_capture();
void synchronize_device();

}  // namespace gpusim

struct CUstream_st {
  int device;
  uint64_t lane;
  bool is_legacy, waits_for_legacy, destroyed = false;
  std::shared_ptr<gpusim::Work> last;
  std::shared_ptr<gpusim::Capture> capture;
  std::set<size_t> last_nodes;

  // Queues the action, or adds it to the capture.
  void submit(gpusim::Action action, gpusim::Works after = {});
  void synchronize();
  // Throws `error`, and spoils the capture if there is one.
  [[noreturn]] void refuse(cudaError_t error) const;
};
