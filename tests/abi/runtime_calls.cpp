// A sound call of each entry of memory.h, stream.h, gpu.h and tuning.h.
#include "tests/abi/trial.hpp"

namespace ht::test {
namespace {

ht_device cpu(Trial& t) { return {t.number<int32_t>(HT_DEVICE_CPU), 0}; }

ht_event* timed_event(Trial& t) {
  ht_event*& event = t.owned(ht_event_destroy);
  check(ht_event_create(&event));
  check(ht_event_record_time(event, t.sound_stream()));
  return t.pointer(event);
}

// It holds that work back until the host waits.
ht_stream*& about_to_fill(Trial& t, const ht_tensor* y) {
  const ht_stream_desc desc{.struct_size = sizeof desc, .shuffle_seed = 1};
  ht_stream*& stream = t.owned(ht_stream_destroy);
  check(ht_stream_create(&desc, &stream));
  check(ht_fill(1, y, stream));
  return stream;
}

// Null without a GPU.
ht_graph*& empty_graph(Trial& t) {
  ht_stream* stream = t.sound_gpu_stream();
  ht_graph*& graph = t.owned(ht_graph_destroy);
  if (ht_graph_begin(stream) == HT_OK) check(ht_graph_end(stream, &graph));
  return graph;
}

ht_stream* gpu_stream(Trial& t) { return t.pointer(t.sound_gpu_stream()); }

void end_any_graph(Trial& t) {
  t.at_end([stream = t.sound_gpu_stream()] {
    ht_graph* graph = nullptr;
    ht_graph_end(stream, &graph);
    ht_graph_destroy(graph);
  });
}

}  // namespace

std::vector<Scenario> runtime_scenarios() {
  return {
      [](Trial& t) {
        void** data = t.keep<void*>(nullptr);
        t.at_end([=] { ht_free({HT_DEVICE_CPU, 0}, *data); });
        HT_CALL(ht_allocate, cpu(t), static_cast<size_t>(t.number<int64_t>(8)), t.pointer(data));
      },
      [](Trial& t) { HT_CALL(ht_free, cpu(t), nullptr); },
      [](Trial& t) {
        const ht_stream_desc desc{.device = cpu(t),
                                  .threads = t.number(3),
                                  .isa = t.number<int32_t>(HT_ISA_PORTABLE),
                                  .shuffle_seed = 1};
        HT_CALL(ht_stream_create, t.sized(desc, kOptional), t.pointer(&t.owned(ht_stream_destroy)));
      },
      [](Trial& t) {
        const ht_tensor* y = t.sound({2});
        HT_CALL(ht_stream_destroy, std::exchange(about_to_fill(t, y), nullptr));
        EXPECT_EQ(*static_cast<float*>(y->data), 1);
      },
      [](Trial& t) { HT_CALL(ht_stream_describe, t.stream(), t.sized(ht_stream_desc{})); },
      [](Trial& t) { HT_CALL(ht_stream_sync, t.stream()); },
      [](Trial& t) {
        const ht_tensor* y = t.sound({2});
        HT_CALL(ht_stream_sync, about_to_fill(t, y));
        EXPECT_EQ(*static_cast<float*>(y->data), 1);
      },
      [](Trial& t) { HT_CALL(ht_stream_wait, t.stream(), timed_event(t)); },
      [](Trial& t) { HT_CALL(ht_stream_watch, t.stream(), nullptr, nullptr); },
      [](Trial& t) { HT_CALL(ht_range_push, t.pointer("name"), t.stream()); },
      [](Trial& t) { HT_CALL(ht_range_pop, t.stream()); },
      [](Trial& t) { HT_CALL(ht_event_create, t.pointer(&t.owned(ht_event_destroy))); },
      [](Trial& t) { HT_CALL(ht_event_destroy, nullptr); },
      [](Trial& t) { HT_CALL(ht_event_record, timed_event(t), t.stream()); },
      [](Trial& t) { HT_CALL(ht_event_record_time, timed_event(t), t.stream()); },
      [](Trial& t) {
        HT_CALL(ht_event_seconds, timed_event(t), timed_event(t), t.result<double>());
      },
      [](Trial& t) { HT_CALL(ht_event_sync, timed_event(t)); },
      [](Trial& t) { HT_CALL(ht_event_query, timed_event(t), t.result<int32_t>()); },
  };
}

std::vector<Scenario> gpu_scenarios() {
  return {
      [](Trial& t) {
        t.sound_gpu_stream();
        HT_CALL(ht_gpu_count, t.result<int32_t>());
      },
      [](Trial& t) {
        t.sound_gpu_stream();
        HT_CALL(ht_gpu_describe, t.number(0), t.sized(ht_gpu_info{}));
      },
      [](Trial& t) {
        end_any_graph(t);
        HT_CALL(ht_graph_begin, gpu_stream(t));
      },
      [](Trial& t) {
        end_any_graph(t);
        ht_graph_begin(t.sound_gpu_stream());
        HT_CALL(ht_graph_end, gpu_stream(t), t.pointer(&t.owned(ht_graph_destroy)));
      },
      [](Trial& t) { HT_CALL(ht_graph_launch, t.pointer(empty_graph(t)), gpu_stream(t)); },
      [](Trial& t) { HT_CALL(ht_graph_destroy, std::exchange(empty_graph(t), nullptr)); },
      [](Trial& t) {
        HT_CALL(ht_stream_prefer, gpu_stream(t), nullptr, t.pointer("sm80", kOptional));
      },
      [](Trial& t) {
        std::string& text = *t.keep(std::string(4096, ' '));
        HT_CALL(ht_stream_save_tuning, gpu_stream(t), t.pointer(text.data()), text.size(),
                t.result<size_t>());
      },
      [](Trial& t) {
        std::string& text = *t.keep(std::string(4096, ' '));
        size_t bytes = 0;
        ht_stream_save_tuning(t.sound_gpu_stream(), text.data(), text.size(), &bytes);
        HT_CALL(ht_stream_load_tuning, gpu_stream(t), t.pointer(text.data()),
                static_cast<size_t>(t.number(static_cast<int64_t>(bytes))));
      },
  };
}

}  // namespace ht::test
