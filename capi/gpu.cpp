// Entry points for GPUs and their graphs.
#include "capi/boundary.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

struct ht_graph : ht::GpuGraph {
  ht::Origin origin;
};

ht_status ht_gpu_count(int32_t* count) {
  return guard(__func__, [&] { required(count, "count") = ht::gpu_backend().count(); });
}

ht_status ht_gpu_describe(int32_t index, ht_gpu_info* info) {
  return guard(__func__,
               [&] { ht::write_struct(ht::gpu_backend().describe(index), info, "info"); });
}

ht_status ht_graph_begin(ht_stream* stream) {
  return guard(__func__, [&] { required(stream, "stream").graphs().begin_graph(); });
}

ht_status ht_graph_end(ht_stream* stream, ht_graph** graph) {
  return guard(__func__, [&] {
    ht_graph*& result = required(graph, "graph");
    result = new ht_graph{required(stream, "stream").graphs().end_graph()};
  });
}

ht_status ht_graph_launch(const ht_graph* graph, ht_stream* stream) {
  return guard(__func__,
               [&] { required(stream, "stream").graphs().launch(required(graph, "graph")); });
}

ht_status ht_graph_destroy(ht_graph* graph) { return ht::destroy(__func__, graph); }
