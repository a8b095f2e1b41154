// Mistakes in host code: in the order of streams, and between the host and its devices.
#include "tests/gpusim/examples/examples.hpp"

__global__ void set(int* to, int value) { *to = value; }
__global__ void add(int* to, const int* from) { *to += *from; }

cudaStream_t make_stream() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

cudaEvent_t make_event() {
  cudaEvent_t event;
  CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return event;
}

void wait_for(cudaStream_t earlier, cudaStream_t later) {
  const cudaEvent_t event = make_event();
  CHECK(cudaEventRecord(event, earlier));
  CHECK(cudaStreamWaitEvent(later, event));
}

void print_result(const int* value) {
  CHECK(cudaDeviceSynchronize());
  std::printf("%d\n", fetch(value));
}

// These print 7 when they are right.

void two_streams(bool broken) {
  int *made = zeros(1), *used = zeros(1);
  const cudaStream_t producer = make_stream(), consumer = make_stream();
  set<<<1, 1, 0, producer>>>(made, 7);
  if (!broken) wait_for(producer, consumer);
  add<<<1, 1, 0, consumer>>>(used, made);
  print_result(used);
}

void host_reads_early(bool broken) {
  int* pinned;
  CHECK(cudaMallocHost(&pinned, sizeof(int)));
  *pinned = 0;
  set<<<1, 1>>>(pinned, 7);
  if (!broken) CHECK(cudaStreamSynchronize(nullptr));
  std::printf("%d\n", *pinned);
}

void host_reuses_early(bool broken) {
  int *pinned, *copy = zeros(1);
  CHECK(cudaMallocHost(&pinned, sizeof(int)));
  *pinned = 7;
  CHECK(cudaMemcpyAsync(copy, pinned, sizeof(int), cudaMemcpyHostToDevice));
  if (!broken)
    while (cudaStreamQuery(nullptr) == cudaErrorNotReady) continue;
  *pinned = 0;
  print_result(copy);
}

void graph(bool broken) {
  int *made = zeros(1), *sum = zeros(1);
  const cudaStream_t main = make_stream(), side = make_stream();
  CHECK(cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal));
  CHECK(cudaMemsetAsync(made, 0, sizeof(int), main));
  wait_for(main, side);
  set<<<1, 1, 0, side>>>(made, 1);
  if (!broken) wait_for(side, main);
  add<<<1, 1, 0, main>>>(sum, made);
  wait_for(side, main);
  cudaGraph_t captured;
  cudaGraphExec_t replay;
  CHECK(cudaStreamEndCapture(main, &captured));
  CHECK(cudaGraphInstantiate(&replay, captured));
  for (int i = 0; i < 7; ++i) CHECK(cudaGraphLaunch(replay, main));
  print_result(sum);
}

void two_devices(bool broken) {
  int* made = zeros(1);
  const cudaStream_t producer = make_stream();
  const cudaEvent_t ready = make_event();
  set<<<1, 1, 0, producer>>>(made, 7);
  CHECK(cudaEventRecord(ready, producer));
  CHECK(cudaSetDevice(1));
  int* copy = unwritten(1);
  if (!broken) CHECK(cudaStreamWaitEvent(nullptr, ready));
  CHECK(cudaMemcpyAsync(copy, made, sizeof(int), cudaMemcpyDefault));
  print_result(copy);
}

// These are faults.

void host_access(bool broken) {
  const int* value = zeros(1);
  std::printf("%d\n", broken ? *value : fetch(value));
}

void foreign_stream(bool broken) {
  const cudaStream_t stream = make_stream();
  CHECK(cudaSetDevice(broken));
  set<<<1, 1, 0, stream>>>(unwritten(1), 7);
}

void foreign_event(bool broken) {
  const cudaEvent_t event = make_event();
  CHECK(cudaSetDevice(broken));
  CHECK(cudaEventRecord(event, make_stream()));
}

void foreign_time(bool broken) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) {
    CHECK(cudaEventCreate(&event));
    CHECK(cudaEventRecord(event));
    CHECK(cudaEventSynchronize(event));
    CHECK(cudaSetDevice(broken));
  }
  float time;
  CHECK(cudaEventElapsedTime(&time, events[0], events[1]));
}

// A newer handle must not take the place of the destroyed one.
template <class Handle>
Handle outlive(Handle (*make)(), cudaError_t (*destroy)(Handle), bool broken) {
  const Handle handle = make();
  if (broken) CHECK(destroy(handle));
  make();
  return handle;
}

cudaGraph_t make_graph() {
  const cudaStream_t stream = make_stream();
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaStreamEndCapture(stream, &graph));
  return graph;
}

cudaGraphExec_t make_replay() {
  cudaGraphExec_t replay;
  CHECK(cudaGraphInstantiate(&replay, make_graph()));
  return replay;
}

void destroyed_stream(bool broken) {
  CHECK(cudaStreamSynchronize(outlive(make_stream, cudaStreamDestroy, broken)));
}

void destroyed_event(bool broken) {
  CHECK(cudaEventRecord(outlive(make_event, cudaEventDestroy, broken)));
}

void destroyed_graph(bool broken) {
  CHECK(cudaGraphDestroy(outlive(make_graph, cudaGraphDestroy, broken)));
}

void destroyed_replay(bool broken) {
  CHECK(cudaGraphLaunch(outlive(make_replay, cudaGraphExecDestroy, broken), nullptr));
}

void freed_too_early(bool broken) {
  int* value = unwritten(1);
  const cudaStream_t user = make_stream(), freer = make_stream();
  set<<<1, 1, 0, user>>>(value, 7);
  if (!broken) wait_for(user, freer);
  CHECK(cudaFreeAsync(value, freer));
}

void long_copy(bool broken) {
  const int values[2] = {};
  CHECK(cudaMemcpy(unwritten(1), values, sizeof(int) + broken, cudaMemcpyHostToDevice));
}

void unknown_call(bool broken) {
  int* value;
  if (broken) CHECK(cudaMallocManaged(&value, sizeof(int)));
}

__device__ int target;
__device__ int* pointer = &target;

void address_in_symbol(bool broken) {
  void* address;
  CHECK(broken ? cudaGetSymbolAddress(&address, pointer) : cudaGetSymbolAddress(&address, target));
}

int main(int argc, char** argv) {
#define EXAMPLE(name) \
  { #name, name }
  return run_example(
      argc, argv,
      {EXAMPLE(two_streams), EXAMPLE(host_reads_early), EXAMPLE(host_reuses_early), EXAMPLE(graph),
       EXAMPLE(two_devices), EXAMPLE(host_access), EXAMPLE(foreign_stream), EXAMPLE(foreign_event),
       EXAMPLE(foreign_time), EXAMPLE(destroyed_stream), EXAMPLE(destroyed_event),
       EXAMPLE(destroyed_graph), EXAMPLE(destroyed_replay), EXAMPLE(freed_too_early),
       EXAMPLE(long_copy), EXAMPLE(unknown_call), EXAMPLE(address_in_symbol)});
}
