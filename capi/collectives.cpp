// Entry points of collectives.h.
#include "comm/collectives.hpp"

#include "capi/handles.hpp"

using ht::required;

namespace {

// `call` takes the group and the stream.
template <class Call>
ht_status on_group(const char* entry, ht_group* group, ht_stream* stream, const Call& call) {
  return ht::guard(entry, [&] { call(required(group, "group"), required(stream, "stream")); });
}

template <class Entry>
std::span<const Entry> list(const Entry* entries, int32_t count, const char* name) {
  constexpr int32_t kMost = 1 << 20;
  ht::require_range("count", count, 0, kMost);
  return {count > 0 ? &required(entries, name) : nullptr, static_cast<size_t>(count)};
}

}  // namespace

ht_status ht_all_gather(ht_group* group, const ht_tensor* part, const ht_tensor* whole,
                        const int64_t* counts, ht_stream* stream) {
  const ht_split split{whole, part, counts};
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::all_gather(among, {&split, 1}, on);
  });
}

ht_status ht_all_gather_many(ht_group* group, const ht_split* splits, int32_t count,
                             ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::all_gather(among, list(splits, count, "splits"), on);
  });
}

ht_status ht_reduce_scatter(ht_group* group, const ht_tensor* whole, const ht_tensor* part,
                            const int64_t* counts, ht_reduction reduction, ht_stream* stream) {
  const ht_split split{whole, part, counts};
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::reduce_scatter(among, {&split, 1}, reduction, on);
  });
}

ht_status ht_reduce_scatter_many(ht_group* group, const ht_split* splits, int32_t count,
                                 ht_reduction reduction, ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::reduce_scatter(among, list(splits, count, "splits"), reduction, on);
  });
}

ht_status ht_all_reduce(ht_group* group, const ht_tensor* tensor, ht_reduction reduction,
                        ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::all_reduce(among, list(tensor, 1, "tensor"), reduction, on);
  });
}

ht_status ht_all_reduce_many(ht_group* group, const ht_tensor* tensors, int32_t count,
                             ht_reduction reduction, ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::all_reduce(among, list(tensors, count, "tensors"), reduction, on);
  });
}

ht_status ht_broadcast(ht_group* group, const ht_tensor* tensor, int32_t root, ht_stream* stream) {
  return on_group(__func__, group, stream,
                  [&](auto& among, auto& on) { ht::broadcast(among, tensor, root, on); });
}

ht_status ht_all_to_all(ht_group* group, const ht_tensor* x, const int64_t* send_counts,
                        const ht_tensor* y, const int64_t* receive_counts, ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::all_to_all(among, x, send_counts, y, receive_counts, on);
  });
}

ht_status ht_barrier(ht_group* group, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::barrier);
}

ht_status ht_send_receive(ht_group* group, const ht_message* messages, int32_t count,
                          ht_stream* stream) {
  return on_group(__func__, group, stream, [&](auto& among, auto& on) {
    ht::send_receive(among, list(messages, count, "messages"), on);
  });
}
