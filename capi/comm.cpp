// Entry points for groups, collectives and shards.
#include "capi/boundary.hpp"
#include "comm/collectives.hpp"
#include "comm/shards.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

struct ht_group : ht::Group {
  using Group::Group;
};

struct ht_shards : ht::Shards {
  using Shards::Shards;
};

namespace {

template <class Collective, class... Arguments>
ht_status on_group(const char* entry, ht_group* group, ht_stream* stream, Collective collective,
                   Arguments... arguments) {
  return guard(entry, [&] {
    collective(required(group, "group"), arguments..., required(stream, "stream"));
  });
}

template <class Method, class... Arguments>
ht_status on_shards(const char* entry, ht_shards* shards, ht_stream* stream, Method method,
                    Arguments... arguments) {
  return guard(entry, [&] {
    ht::Shards& self = required(shards, "shards");
    (self.*method)(arguments..., required(stream, "stream"));
  });
}

}  // namespace

ht_status ht_group_create(const ht_group_desc* desc, ht_group** group) {
  return guard(__func__, [&] {
    ht_group*& result = required(group, "group");
    result = new ht_group(ht::read_struct(desc, "desc"));
  });
}

ht_status ht_group_destroy(ht_group* group) {
  return guard(__func__, [&] { delete group; });
}

ht_status ht_group_abort(ht_group* group, const char* reason) {
  return guard(__func__, [&] { required(group, "group").abort(&required(reason, "reason")); });
}

ht_status ht_all_gather(ht_group* group, const ht_tensor* part, const ht_tensor* whole,
                        const int64_t* counts, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::all_gather, part, whole, counts);
}

ht_status ht_reduce_scatter(ht_group* group, const ht_tensor* whole, const ht_tensor* part,
                            const int64_t* counts, ht_reduction reduction, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::reduce_scatter, whole, part, counts, reduction);
}

ht_status ht_all_reduce(ht_group* group, const ht_tensor* tensor, ht_reduction reduction,
                        ht_stream* stream) {
  return on_group(__func__, group, stream, ht::all_reduce, tensor, reduction);
}

ht_status ht_broadcast(ht_group* group, const ht_tensor* tensor, int32_t root, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::broadcast, tensor, root);
}

ht_status ht_all_to_all(ht_group* group, const ht_tensor* x, const int64_t* send_counts,
                        const ht_tensor* y, const int64_t* receive_counts, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::all_to_all, x, send_counts, y, receive_counts);
}

ht_status ht_barrier(ht_group* group, ht_stream* stream) {
  return on_group(__func__, group, stream, ht::barrier);
}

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
