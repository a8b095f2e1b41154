// Streams and events.
#include "tests/gpusim/runtime/stream.hpp"

#include <algorithm>
#include <array>

#include "tests/gpusim/runtime/handles.hpp"

struct CUevent_st {
  int device;
  bool is_timed;
  std::shared_ptr<gpusim::Work> recorded;
  std::shared_ptr<gpusim::Capture> capture;
  std::set<size_t> nodes;
};

namespace gpusim {
namespace {

// These outlive exit handlers.
auto& all_streams = *new std::vector<CUstream_st*>;
auto& stream_handles = *new Handles<CUstream_st>("a stream");
auto& events = *new Handles<CUevent_st>("an event");

CUstream_st* make_stream(bool is_legacy, bool waits_for_legacy) {
  static uint64_t lanes = 0;
  std::erase_if(all_streams,
                [](const auto& s) { return s->destroyed && (!s->last || s->last->done); });
  return all_streams.emplace_back(
      stream_handles.make({current_device(), ++lanes, is_legacy, waits_for_legacy}));
}

// One that the host may ask about.
CUevent_st& find_uncaptured_event(cudaEvent_t handle) {
  CUevent_st& event = events.find(handle);
  if (event.capture) event.capture->spoilt = true;
  require(!event.capture, cudaErrorCapturedEvent);
  return event;
}

}  // namespace

const std::vector<CUstream_st*>& streams() { return all_streams; }

CUstream_st& find_stream(cudaStream_t handle) {
  static std::array<CUstream_st*, kMaxGpus> legacy{};
  static thread_local std::array<CUstream_st*, kMaxGpus> per_thread{};
  const bool is_legacy = handle == nullptr || handle == cudaStreamLegacy;
  if (is_legacy || handle == cudaStreamPerThread) {
    CUstream_st*& stream = (is_legacy ? legacy : per_thread)[current_device()];
    return *(stream != nullptr ? stream : stream = make_stream(is_legacy, true));
  }
  return stream_handles.find(handle);
}

static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void require_no_strict_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return;
  for (const auto& stream : all_streams) {
    if (!stream->capture || stream->capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (stream->capture->mode == cudaStreamCaptureModeGlobal ||
        stream->capture->thread == std::this_thread::get_id())
      stream->refuse(cudaErrorStreamCaptureUnsupported);
  }
}

void synchronize_device() {
  for (const auto& stream : all_streams)
    if (stream->capture && stream->device == current_device())
      stream->refuse(cudaErrorStreamCaptureUnsupported);
  queue().finish_device(current_device());
  require_unspoilt(current_device());
}

}  // namespace gpusim

using namespace gpusim;

void CUstream_st::refuse(cudaError_t error) const {
  if (capture) capture->spoilt = true;
  throw cudaError_t{error};
}

void CUstream_st::submit(Action action, Works after) {
  require_unspoilt(device);
  if (capture) {
    require(!capture->spoilt, cudaErrorStreamCaptureInvalidated);
    capture->graph.push_back({std::move(action), device, last_nodes});
    last_nodes = {capture->graph.size() - 1};
    return;
  }
  after.push_back(last);
  for (const auto& other : all_streams) {
    const bool tied =
        (is_legacy && other->waits_for_legacy) || (waits_for_legacy && other->is_legacy);
    if (!tied || other->device != device) continue;
    if (other->capture) other->refuse(cudaErrorStreamCaptureImplicit);
    after.push_back(other->last);
  }
  last = queue().submit(device, lane, std::move(action), after);
}

void CUstream_st::synchronize() {
  if (capture) refuse(cudaErrorStreamCaptureUnsupported);
  require_no_strict_capture();
  if (is_legacy) submit(nullptr);
  queue().finish(last);
  require_unspoilt(device);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, thread_mode); });
}

cudaError_t cudaDeviceSynchronize() { return call(synchronize_device); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] { *stream = make_stream(false, (flags & cudaStreamNonBlocking) == 0); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

// A priority is only a hint, so no order may depend on it.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    require(&find_stream(stream) == stream, cudaErrorInvalidResourceHandle);
    stream_handles.destroy(stream).destroyed = true;
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return call([&] { *device = find_stream(stream).device; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] { find_stream(stream).synchronize(); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call([&] {
    const CUstream_st& stream = find_stream(handle);
    if (stream.capture) stream.refuse(cudaErrorStreamCaptureUnsupported);
    require(queue().is_done(stream.last), cudaErrorNotReady);
    require_unspoilt(stream.device);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t event_handle, unsigned) {
  return call([&] {
    CUstream_st& stream = find_stream(stream_handle);
    const CUevent_st& event = events.find(event_handle);
    if (!event.capture) {
      if (stream.capture && event.recorded) stream.refuse(cudaErrorStreamCaptureIsolation);
      return stream.submit(nullptr, {event.recorded});
    }
    require(!event.capture->ended);
    require(!stream.is_legacy, cudaErrorStreamCaptureImplicit);
    if (stream.capture && stream.capture != event.capture)
      stream.refuse(cudaErrorStreamCaptureMerge);
    stream.capture = event.capture;
    stream.last_nodes.insert(event.nodes.begin(), event.nodes.end());
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return call([&] { find_stream(stream).submit([=] { function(argument); }); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] {
    *event = events.make({current_device(), (flags & cudaEventDisableTiming) == 0});
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { events.destroy(event) = {}; });
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t stream_handle) {
  return call([&] {
    CUstream_st& stream = find_stream(stream_handle);
    CUevent_st& event = events.find(event_handle);
    if (event.device != stream.device)
      stop(text("wrong device: an event of GPU ", event.device, " is recorded on a stream of GPU ",
                stream.device));
    stream.submit(nullptr);
    event = {event.device, event.is_timed, stream.last, stream.capture, stream.last_nodes};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    queue().finish(find_uncaptured_event(event).recorded);
    require_unspoilt(event->device);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] {
    require(queue().is_done(find_uncaptured_event(event).recorded), cudaErrorNotReady);
    require_unspoilt(event->device);
  });
}

// There is no clock. The time is NaN, which cannot pass for a measurement.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    if (events.find(start).device != events.find(end).device)
      stop(text("wrong device: the time between an event of GPU ", start->device,
                " and one of GPU ", end->device));
    for (cudaEvent_t event : {start, end}) {
      require(find_uncaptured_event(event).is_timed && event->recorded,
              cudaErrorInvalidResourceHandle);
      require(queue().is_done(event->recorded), cudaErrorNotReady);
    }
    *milliseconds = std::numeric_limits<float>::quiet_NaN();
  });
}
