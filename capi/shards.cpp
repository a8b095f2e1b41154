// Entry points of shards.h.
#include "comm/shards.hpp"

#include "capi/handles.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

struct ht_shards : ht::Shards {
  using Shards::Shards;
};

namespace {

template <class Method, class... Arguments>
ht_status on_shards(const char* entry, ht_shards* shards, ht_stream* stream, Method method,
                    Arguments... arguments) {
  return guard(entry, [&] {
    ht::Shards& self = required(shards, "shards");
    (self.*method)(arguments..., required(stream, "stream"));
  });
}

}  // namespace

ht_status ht_shards_create(const ht_shards_desc* desc, ht_group* group, const ht_stream* stream,
                           ht_shards** shards) {
  return guard(__func__, [&] {
    ht_shards*& result = required(shards, "shards");
    result = new ht_shards(ht::read_struct(desc, "desc"), required(group, "group"),
                           required(stream, "stream"));
  });
}

ht_status ht_shards_destroy(ht_shards* shards) {
  return guard(__func__, [&] { delete shards; });
}

ht_status ht_shards_range(const ht_shards* shards, int32_t parameter, int32_t rank, int64_t* first,
                          int64_t* count) {
  return guard(__func__, [&] {
    int64_t& result_first = required(first, "first");
    int64_t& result_count = required(count, "count");
    const ht::Range range = required(shards, "shards").range(parameter, rank);
    result_first = range.first;
    result_count = range.count;
  });
}

ht_status ht_shards_local(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                          void** data) {
  return guard(__func__, [&] {
    required(data, "data") = required(shards, "shards").local(parameter, array);
  });
}

ht_status ht_shards_whole(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                          void** data) {
  return guard(__func__, [&] {
    required(data, "data") = required(shards, "shards").whole(parameter, array);
  });
}

ht_status ht_shards_prefetch(ht_shards* shards, int32_t unit, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::prefetch, unit);
}

ht_status ht_shards_acquire(ht_shards* shards, int32_t unit, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::acquire, unit);
}

ht_status ht_shards_release(ht_shards* shards, int32_t unit, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::release, unit);
}

ht_status ht_shards_begin_gradients(ht_shards* shards, int32_t unit, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::begin_gradients, unit);
}

ht_status ht_shards_reduce_gradients(ht_shards* shards, int32_t unit, int32_t contributors,
                                     ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::reduce_gradients, unit, contributors);
}

ht_status ht_shards_zero_gradients(ht_shards* shards, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::zero_gradients);
}

ht_status ht_shards_gradient_norm(ht_shards* shards, const ht_tensor* scale, const ht_tensor* norm,
                                  ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::gradient_norm, scale, norm);
}
