// Owners of streams and events, which convert to their handles.
#pragma once

#include <memory>

#include "tests/support/status.hpp"

namespace ht::test {

// Fills in struct_size, so that a struct can be written with designated initialisers.
template <class Struct>
Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

class Stream {
 public:
  explicit Stream(ht_stream_desc desc = {}) {
    desc = sized(desc);
    ht_stream* stream = nullptr;
    check(ht_stream_create(&desc, &stream));
    handle_.reset(stream, ht_stream_destroy);
  }

  operator ht_stream*() const { return handle_.get(); }

  void sync() const { check(ht_stream_sync(*this)); }

  // Takes the status of a call that queued work here, and waits for that work.
  void finish(ht_status status) const {
    check(status);
    sync();
  }

 private:
  std::shared_ptr<ht_stream> handle_;
};

class Event {
 public:
  Event() {
    ht_event* event = nullptr;
    check(ht_event_create(&event));
    handle_.reset(event, ht_event_destroy);
  }

  // Recorded after the stream's work so far.
  explicit Event(const Stream& stream) : Event() { check(ht_event_record(*this, stream)); }

  operator ht_event*() const { return handle_.get(); }

  bool done() const {
    int32_t done = 0;
    check(ht_event_query(*this, &done));
    return done != 0;
  }

 private:
  std::shared_ptr<ht_event> handle_;
};

}  // namespace ht::test
