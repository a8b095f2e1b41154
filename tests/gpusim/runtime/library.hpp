// What the doubles of NVIDIA's libraries share. `library` names one in a report.
#pragma once

#include <cstring>
#include <span>

#include "tests/gpusim/base/formats.hpp"
#include "tests/gpusim/runtime/span.hpp"
#include "tests/gpusim/runtime/stream.hpp"

namespace gpusim {

inline Span device_span(const void* data, uint64_t bytes, int device, const char* library) {
  const Span span(data, bytes, text("a ", library, " access").c_str());
  if (!span.on_device() || !allocations().may_access(device, *span.allocation))
    stop(text("wrong device: ", library, " on GPU ", device, " is given ",
              allocations().describe(span.address)));
  return span;
}

inline std::vector<float> read_floats(const Span& span, Format format, uint64_t count,
                                      const char* library) {
  const uint64_t size = format.bits() / 8;
  if (span.region->run_end(span.offset, count * size, true) < span.offset + count * size)
    stop(text("unwritten memory: ", library, " reads from ", allocations().describe(span.address)));
  std::vector<float> values(count);
  for (uint64_t i = 0; i < count; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, span.data + i * size, size);
    values[i] = decode(format, bits);
  }
  return values;
}

inline void write_floats(const Span& span, Format format, std::span<const float> values) {
  const uint64_t size = format.bits() / 8;
  for (uint64_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = encode(format, values[i]);
    std::memcpy(span.data + i * size, &bits, size);
  }
  span.region->set_written(span.offset, values.size() * size);
}

inline CUstream_st& stream_for_library(cudaStream_t stream, int device, const char* library) {
  CUstream_st& queue = find_stream(stream);
  if (queue.device != device || current_device() != device)
    stop(text("wrong device: ", library, "'s handle is of GPU ", device, ", the stream of GPU ",
              queue.device, ", and GPU ", current_device(), " is current"));
  return queue;
}

}  // namespace gpusim
