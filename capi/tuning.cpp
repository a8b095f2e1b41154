// Entry points for watching and changing the choice of kernels.
#include "capi/boundary.hpp"
#include "runtime/tuning_text.hpp"

using ht::guard;
using ht::required;

namespace {

int gpu_of(const ht_stream* stream) {
  if (!required(stream, "stream").is_gpu())
    ht::refuse(
        "the stream is on the CPU, but only a GPU's kernels can be tuned; leave the tuning out");
  return stream->device().index;
}

}  // namespace

ht_status ht_stream_watch(ht_stream* stream, ht_kernel_watcher watcher, void* data) {
  return guard(__func__, [&] {
    required(stream, "stream").tuning().watcher = watcher;
    stream->tuning().watcher_data = data;
  });
}

ht_status ht_stream_prefer(ht_stream* stream, const char* problem, const char* kernel) {
  return guard(__func__, [&] {
    gpu_of(stream);
    if (problem != nullptr) ht::check_problem(problem);
    const std::string key = problem != nullptr ? problem : "";
    if (kernel == nullptr)
      stream->tuning().preferences.erase(key);
    else
      stream->tuning().preferences.insert_or_assign(key, ht::kernel_named(kernel));
  });
}

ht_status ht_stream_save_tuning(const ht_stream* stream, char* text, size_t capacity,
                                size_t* bytes) {
  return guard(__func__, [&] {
    const int gpu = gpu_of(stream);
    const std::string written =
        ht::write_tuning(stream->tuning().preferences, ht::gpu_backend().describe(gpu));
    required(bytes, "bytes") = written.size();
    if (capacity > 0) written.copy(&required(text, "text"), capacity);
  });
}

ht_status ht_stream_load_tuning(ht_stream* stream, const char* text, size_t bytes) {
  return guard(__func__, [&] {
    const int gpu = gpu_of(stream);
    ht::Preferences loaded =
        ht::read_tuning({&required(text, "text"), bytes}, ht::gpu_backend().describe(gpu));
    loaded.insert(stream->tuning().preferences.extract(""));
    stream->tuning().preferences = std::move(loaded);
  });
}
