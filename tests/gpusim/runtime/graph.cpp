// Capturing a stream's work, and replaying it.
#include <algorithm>

#include "tests/gpusim/runtime/handles.hpp"
#include "tests/gpusim/runtime/stream.hpp"

using namespace gpusim;

struct CUgraph_st {
  Graph nodes;
};

struct CUgraphExec_st {
  Graph nodes;
  std::shared_ptr<Work> last_replay;  // replays of one graph never overlap
};

namespace {

// Both outlive exit handlers.
auto& graphs = *new Handles<CUgraph_st>("a graph");
auto& replays = *new Handles<CUgraphExec_st>("an instantiated graph");

bool all_lead_to(const Graph& graph, const std::set<size_t>& ends) {
  std::vector<bool> leads(graph.size());
  for (const size_t end : ends) leads[end] = true;
  for (size_t i = graph.size(); i-- > 0;) {
    if (!leads[i] && graph[i].action) return false;
    for (const size_t earlier : graph[i].after) leads[earlier] = leads[earlier] || leads[i];
  }
  return true;
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call([&] {
    CUstream_st& stream = find_stream(handle);
    require(!stream.is_legacy, cudaErrorStreamCaptureUnsupported);
    require(!stream.capture, cudaErrorIllegalState);
    stream.capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id(), &stream});
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call([&] {
    const auto& capture = find_stream(stream).capture;
    *status = !capture          ? cudaStreamCaptureStatusNone
              : capture->spoilt ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return call([&] {
    *graph = nullptr;
    const CUstream_st& stream = find_stream(handle);
    const std::shared_ptr<Capture> capture = stream.capture;
    require(capture != nullptr, cudaErrorIllegalState);
    if (capture->origin != &stream) stream.refuse(cudaErrorStreamCaptureUnmatched);
    const bool joined = all_lead_to(capture->graph, stream.last_nodes);
    for (const auto& member : streams())
      if (member->capture == capture) member->capture.reset(), member->last_nodes.clear();
    capture->ended = true;
    require(!capture->spoilt, cudaErrorStreamCaptureInvalidated);
    require(joined, cudaErrorStreamCaptureUnjoined);
    *graph = graphs.make({std::move(capture->graph)});
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* replay, cudaGraph_t graph, unsigned long long) {
  return call([&] {
    require(graph != nullptr);
    *replay = replays.make({graphs.find(graph).nodes});
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t handle) {
  return call([&] {
    require(replay != nullptr);
    CUstream_st& stream = find_stream(handle);
    if (stream.capture) stream.refuse(cudaErrorStreamCaptureUnsupported);
    stream.submit(nullptr, {replays.find(replay).last_replay});
    Works works;
    for (const Node& node : replay->nodes) {
      Works after{stream.last};
      for (const size_t earlier : node.after) after.push_back(works[earlier]);
      // Each node has a lane of its own, since only the graph's edges order them.
      works.push_back(queue().submit(node.device, ~works.size(), node.action, after));
    }
    stream.submit(nullptr, works);
    replay->last_replay = stream.last;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] {
    require(graph != nullptr);
    graphs.destroy(graph) = {};
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) {
  return call([&] {
    require(replay != nullptr);
    replays.destroy(replay) = {};
  });
}
