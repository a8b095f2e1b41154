// Entry points of shards.h and agenda.h.
#include "comm/shards/shards.hpp"

#include "capi/handles.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

struct ht_shards : ht::Shards {
  using Shards::Shards;
  ht::Origin origin;
};

struct ht_agenda {
  std::shared_ptr<ht::Agenda> shared;
  ht::Origin origin;
};

namespace {

template <class Method, class... Arguments>
ht_status on_shards(const char* entry, ht_shards* shards, ht_stream* stream, Method method,
                    Arguments... arguments) {
  return guard(entry, [&] {
    ht::Shards& self = required(shards, "shards");
    self.require_own_device(required(stream, "stream"));
    (self.*method)(arguments..., *stream);
  });
}

}  // namespace

ht_status ht_shards_create(ht_group* group, const ht_shards_desc* desc, const ht_stream* stream,
                           ht_shards** shards) {
  return guard(__func__, [&] {
    ht_shards*& result = required(shards, "shards");
    const ht_shards_desc own = ht::read_struct(desc, "desc");
    result = new ht_shards(own, required(group, "group"),
                           ht::optional(own.agenda, "agenda") ? own.agenda->shared : nullptr,
                           required(stream, "stream"));
  });
}

ht_status ht_shards_destroy(ht_shards* shards) { return ht::destroy(__func__, shards); }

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

ht_status ht_shards_overwrite_gradients(ht_shards* shards, int32_t unit, int32_t is_first,
                                        ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::overwrite_gradients, unit, is_first != 0);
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

ht_status ht_shards_measure(const ht_shards_desc* desc, int32_t ranks, ht_shards_needs* needs) {
  return guard(__func__, [&] {
    ht::write_struct(ht::ShardLayout(ht::read_struct(desc, "desc"), ranks).needs(), needs, "needs");
  });
}

ht_status ht_shards_place(const ht_shards* shards, int32_t parameter, ht_parameter_place* place) {
  return guard(__func__, [&] {
    ht::write_struct(required(shards, "shards").place(parameter), place, "place");
  });
}

ht_status ht_shards_expire(ht_shards* shards, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::expire);
}

ht_status ht_shards_copy(ht_shards* shards, int32_t unit, void* data, size_t bytes,
                         ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::copy, unit, data, bytes);
}

ht_status ht_shards_offer_gradients(ht_shards* shards, int32_t unit, const uint8_t* used,
                                    ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::offer_gradients, unit, used);
}

ht_status ht_shards_finish_gradients(ht_shards* shards, uint8_t* used, ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::finish_gradients, used);
}

ht_status ht_shards_norm(ht_shards* shards, const void* const* arrays, const ht_tensor* norm,
                         ht_stream* stream) {
  return on_shards(__func__, shards, stream, &ht::Shards::norm_of, arrays, norm);
}

ht_status ht_agenda_create(ht_group* group, ht_agenda** agenda) {
  return guard(__func__, [&] {
    ht_agenda*& result = required(agenda, "agenda");
    result = new ht_agenda{std::make_shared<ht::Agenda>(required(group, "group"))};
  });
}

ht_status ht_agenda_destroy(ht_agenda* agenda) { return ht::destroy(__func__, agenda); }

ht_status ht_agenda_declare(ht_agenda* agenda, int64_t steps, int64_t microbatches) {
  return guard(__func__, [&] { required(agenda, "agenda").shared->declare(steps, microbatches); });
}

ht_status ht_agenda_settle(ht_agenda* agenda, ht_stage stage, ht_stream* stream) {
  return guard(__func__, [&] {
    required(agenda, "agenda").shared->settle(stage, required(stream, "stream"));
  });
}
