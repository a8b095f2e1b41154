// Entry points for memory, streams and events.
#include "capi/boundary.hpp"
#include "runtime/memory.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

struct ht_event {
  ht::Marker marker;
  ht::Origin origin;
};

ht_status ht_allocate(ht_device device, size_t bytes, void** data) {
  return guard(__func__, [&] {
    void*& result = required(data, "data");
    result = ht::allocate(device, bytes);
  });
}

ht_status ht_free(ht_device device, void* data) {
  return guard(__func__, [&] { ht::release(device, data); });
}

ht_status ht_stream_create(const ht_stream_desc* desc, ht_stream** stream) {
  return guard(__func__, [&] {
    ht_stream*& result = required(stream, "stream");
    result = new ht_stream(ht::read_optional_struct(desc, "desc"));
  });
}

ht_status ht_stream_destroy(ht_stream* stream) { return ht::destroy(__func__, stream); }

ht_status ht_stream_describe(const ht_stream* stream, ht_stream_desc* desc) {
  return guard(__func__,
               [&] { ht::write_struct(required(stream, "stream").desc(), desc, "desc"); });
}

ht_status ht_stream_sync(ht_stream* stream) {
  return guard(__func__, [&] {
    ht_stream& own = required(stream, "stream");
    try {
      own.record().sync();
    } catch (const std::bad_alloc&) {
      own.sync_quietly();  // whatever the status, the caller may now free what the work used
      throw;
    }
  });
}

ht_status ht_stream_wait(ht_stream* stream, const ht_event* event) {
  return guard(__func__, [&] { required(stream, "stream").wait(required(event, "event").marker); });
}

ht_status ht_range_push(const char* name, const ht_stream* stream) {
  return guard(__func__, [&] {
    required(name, "name");
    if (required(stream, "stream").is_gpu()) ht::gpu_backend().push_range(name);
  });
}

ht_status ht_range_pop(const ht_stream* stream) {
  return guard(__func__, [&] {
    if (required(stream, "stream").is_gpu()) ht::gpu_backend().pop_range();
  });
}

ht_status ht_event_create(ht_event** event) {
  return guard(__func__, [&] {
    ht_event*& result = required(event, "event");
    result = new ht_event;
  });
}

ht_status ht_event_destroy(ht_event* event) { return ht::destroy(__func__, event); }

ht_status ht_event_record(ht_event* event, ht_stream* stream) {
  return guard(__func__, [&] {
    ht::Marker& marker = required(event, "event").marker;
    marker = required(stream, "stream").record();
  });
}

ht_status ht_event_record_time(ht_event* event, ht_stream* stream) {
  return guard(__func__, [&] {
    ht::Marker& marker = required(event, "event").marker;
    marker = required(stream, "stream").record(ht::Timing::noted);
  });
}

ht_status ht_event_seconds(const ht_event* first, const ht_event* second, double* seconds) {
  return guard(__func__, [&] {
    double& result = required(seconds, "seconds");
    result = required(second, "second").marker.seconds_since(required(first, "first").marker);
  });
}

ht_status ht_event_sync(const ht_event* event) {
  return guard(__func__, [&] { required(event, "event").marker.sync(); });
}

ht_status ht_event_query(const ht_event* event, int32_t* done) {
  return guard(__func__,
               [&] { required(done, "done") = required(event, "event").marker.done() ? 1 : 0; });
}
