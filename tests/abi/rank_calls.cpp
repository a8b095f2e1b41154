// A sound call of each entry of group.h, collectives.h, shards.h and agenda.h.
#include <unistd.h>

#include <atomic>
#include <thread>

#include "tests/abi/trial.hpp"

namespace ht::test {
namespace {

ht_group_desc one_of_two(Trial& t) {
  static std::atomic<int> jobs = 0;
  const std::string name = "abi-" + std::to_string(getpid()) + "-" + std::to_string(jobs++);
  return {.struct_size = sizeof(ht_group_desc),
          .size = 2,
          .name = t.keep(name)->c_str(),
          .join_seconds = 20};
}

// Rank 0 of two. Rank 1, on a thread, makes its own call and then leaves.
ht_group*& with_peer(Trial& t, void (*theirs)(ht_group*, const ht_tensor*, ht_stream*)) {
  const ht_group_desc own = one_of_two(t);
  auto* peer = t.keep(std::thread([desc = own, theirs, x = t.sound({2})]() mutable {
    never_fail_this_thread();
    const ht_stream_desc at_once{.struct_size = sizeof at_once, .threads = 1, .immediate = 1};
    ht_stream* stream = nullptr;
    ht_group* group = nullptr;
    desc.rank = 1;
    if (ht_stream_create(&at_once, &stream) == HT_OK && ht_group_create(&desc, &group) == HT_OK)
      theirs(group, x, stream);
    ht_group_destroy(group);
    ht_stream_destroy(stream);
  }));
  t.at_end([peer] { peer->join(); });
  ht_group*& group = t.owned(ht_group_destroy);
  check(ht_group_create(&own, &group));
  t.at_end([&group] { ht_group_abort(group, "the trial is over"); });
  return group;
}

template <int32_t kReceives>
void passes(ht_group* group, const ht_tensor* x, ht_stream* stream) {
  const ht_message message{x, 0, kReceives};
  ht_send_receive(group, &message, 1, stream);
}
void reduces(ht_group* group, const ht_tensor* x, ht_stream* stream) {
  ht_all_reduce(group, x, HT_REDUCE_SUM, stream);
}

const int64_t* counts(Trial& t) { return t.pointer(t.keep(t.number<int64_t>(4)), kOptional); }

const ht_split* split(Trial& t, bool gathers) {
  const ht_tensor *from = t.in({4}), *to = t.out({4});
  return t.pointer(t.keep(ht_split{gathers ? to : from, gathers ? from : to, counts(t)}));
}

const ht_shards_desc* shards_desc(Trial& t) {
  const auto dtype = [&] { return static_cast<ht_dtype>(t.number<int32_t>(HT_BFLOAT16)); };
  const ht_parameter_desc parameter{t.number<int64_t>(4),   dtype(), t.number(0),
                                    t.number(0, kOptional), dtype(), t.number(0, kOptional)};
  return t.sized(
      ht_shards_desc{0, t.length(1), t.pointer(t.keep(parameter)), t.number(2), t.number(0)});
}

ht_agenda*& agenda(Trial& t) {
  ht_group* group = t.sound_group();
  ht_agenda*& made = t.owned(ht_agenda_destroy);
  check(ht_agenda_create(group, &made));
  return made;
}

// Whole values of another dtype are gathered even by one rank.
ht_shards*& new_shards(Trial& t, ht_agenda* agenda = nullptr) {
  const ht_parameter_desc parameter{
      .elements = 4, .dtype = HT_FLOAT32, .compute_dtype = HT_BFLOAT16};
  const ht_shards_desc desc{
      .struct_size = sizeof desc, .parameter_count = 1, .parameters = &parameter, .agenda = agenda};
  ht_group* group = t.sound_group();
  ht_shards*& made = t.owned(ht_shards_destroy);
  check(ht_shards_create(group, &desc, t.sound_stream(), &made));
  return made;
}

ht_shards* shards(Trial& t) { return t.pointer(new_shards(t)); }

// With its unit acquired, and its gradients begun.
ht_shards* busy_shards(Trial& t, ht_agenda* agenda = nullptr) {
  ht_shards* made = new_shards(t, agenda);
  check(ht_shards_acquire(made, 0, t.sound_stream()));
  check(ht_shards_begin_gradients(made, 0, t.sound_stream()));
  return t.pointer(made);
}

void create_group(Trial& t) {
  const ht_group_desc desc{.rank = t.number(0),
                           .size = t.length(1),
                           .settings = t.pointer("seed=1", kOptional),
                           .device = {t.number(0), 0},
                           .buffer_bytes = t.number<int64_t>(0),
                           .late_seconds = t.real(0)};
  HT_CALL(ht_group_create, t.sized(desc), t.pointer(&t.owned(ht_group_destroy)));
}

}  // namespace

std::vector<Scenario> rank_scenarios() {
  return {
      create_group,
      [](Trial& t) { HT_CALL(ht_launcher_read, t.sized(ht_launcher_info{})); },
      [](Trial& t) {
        const ht_group_subset_desc desc{0, t.number(1), t.pointer(t.keep(t.number(0))),
                                        t.pointer("row", kOptional), t.real(0)};
        HT_CALL(ht_group_subset, t.group(), t.sized(desc), t.pointer(&t.owned(ht_group_destroy)));
      },
      [](Trial& t) { HT_CALL(ht_group_destroy, std::exchange(with_peer(t, reduces), nullptr)); },
      [](Trial& t) { HT_CALL(ht_group_describe, t.group(), t.sized(ht_group_info{})); },
      [](Trial& t) { HT_CALL(ht_group_check, t.group()); },
      [](Trial& t) { HT_CALL(ht_group_abort, t.group(), t.pointer("a reason")); },
      [](Trial& t) { HT_CALL(ht_group_busy, t.group(), t.pointer("some long work", kOptional)); },
      [](Trial& t) { HT_CALL(ht_group_mark, t.group(), t.pointer("step 1 of a long run")); },
      [](Trial& t) {
        HT_CALL(ht_group_history, t.group(), t.result<char>(), 1U, t.result<size_t>());
      },

      [](Trial& t) {
        HT_CALL(ht_all_gather, t.group(), t.in({4}), t.out({4}), counts(t), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_reduce_scatter, t.group(), t.in({4}), t.out({4}), counts(t), t.number(0),
                t.stream());
      },
      [](Trial& t) { HT_CALL(ht_all_reduce, t.group(), t.out({4}), t.number(0), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_all_gather_many, t.group(), split(t, true), t.number(1), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_reduce_scatter_many, t.group(), split(t, false), t.number(1), t.number(0),
                t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_all_reduce_many, t.group(), t.out({4}), t.number(1), t.number(0), t.stream());
      },
      [](Trial& t) { HT_CALL(ht_broadcast, t.group(), t.out({4}), t.number(0), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_all_to_all, t.group(), t.in({4}), counts(t), t.out({4}), counts(t), t.stream());
      },
      [](Trial& t) { HT_CALL(ht_barrier, t.group(), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_all_reduce, with_peer(t, reduces), t.sound({2}), HT_REDUCE_SUM,
                t.sound_stream());
      },
      [](Trial& t) {
        const ht_message message{t.in({2}), t.number(1), 0};
        HT_CALL(ht_send_receive, t.pointer(with_peer(t, passes<1>)), t.pointer(&message),
                t.number(1), t.stream());
      },
      [](Trial& t) {
        const ht_message message{t.out({2}), t.number(1), 1};
        HT_CALL(ht_send_receive, t.pointer(with_peer(t, passes<0>)), t.pointer(&message),
                t.number(1), t.stream());
      },

      [](Trial& t) {
        ht_group* group = t.group();
        HT_CALL(ht_shards_create, group, shards_desc(t), t.stream(),
                t.pointer(&t.owned(ht_shards_destroy)));
      },
      [](Trial& t) { HT_CALL(ht_shards_destroy, std::exchange(new_shards(t), nullptr)); },
      [](Trial& t) {
        HT_CALL(ht_shards_measure, shards_desc(t), t.number(2), t.sized(ht_shards_needs{}));
      },
      [](Trial& t) {
        HT_CALL(ht_shards_range, shards(t), t.number(0), t.number(0), t.result<int64_t>(),
                t.result<int64_t>());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_local, shards(t), t.number(0), t.number(1), t.result<void*>());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_whole, busy_shards(t), t.number(0), t.number(1), t.result<void*>());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_place, shards(t), t.number(0), t.sized(ht_parameter_place{}));
      },
      [](Trial& t) { HT_CALL(ht_shards_prefetch, shards(t), t.number(0), t.stream()); },
      [](Trial& t) { HT_CALL(ht_shards_acquire, shards(t), t.number(0), t.stream()); },
      [](Trial& t) { HT_CALL(ht_shards_release, busy_shards(t), t.number(0), t.stream()); },
      [](Trial& t) { HT_CALL(ht_shards_expire, shards(t), t.stream()); },
      [](Trial& t) {
        struct alignas(64) Block {
          char bytes[256];
        };
        static Block block;
        HT_CALL(ht_shards_copy, shards(t), t.number(0), t.pointer(&block),
                t.length(1) > 0 ? sizeof block : 1, t.stream());
      },
      [](Trial& t) { HT_CALL(ht_shards_begin_gradients, shards(t), t.number(0), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_shards_overwrite_gradients, shards(t), t.number(0), t.number(0, kOptional),
                t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_reduce_gradients, busy_shards(t), t.number(0), t.number(1), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_offer_gradients, busy_shards(t, agenda(t)), t.number(0),
                t.pointer(t.keep<uint8_t>(1), kOptional), t.stream());
      },
      [](Trial& t) {
        HT_CALL(ht_shards_finish_gradients, shards(t), t.pointer(t.keep<uint8_t>(0), kOptional),
                t.stream());
      },
      [](Trial& t) { HT_CALL(ht_shards_zero_gradients, shards(t), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_shards_gradient_norm, shards(t), t.in({1}, kOptional), t.out({1}), t.stream());
      },
      [](Trial& t) {
        const void* array = t.pointer(t.sound({4})->data, kOptional);
        HT_CALL(ht_shards_norm, shards(t), t.pointer(&array), t.out({1}), t.stream());
      },
      [](Trial& t) {
        ht_group* group = t.group();
        HT_CALL(ht_agenda_create, group, t.pointer(&t.owned(ht_agenda_destroy)));
      },
      [](Trial& t) { HT_CALL(ht_agenda_destroy, std::exchange(agenda(t), nullptr)); },
      [](Trial& t) {
        HT_CALL(ht_agenda_declare, t.pointer(agenda(t)), t.number<int64_t>(1, kOptional),
                t.length(1));
      },
      [](Trial& t) { HT_CALL(ht_agenda_settle, t.pointer(agenda(t)), t.number(3), t.stream()); },
  };
}

}  // namespace ht::test
