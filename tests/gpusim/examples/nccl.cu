// Situations in which NCCL was recorded on an H100. This runs the one that it is given, on ranks
// that share a GPU, and exits with 0 if NCCL, or its double, does as recorded.
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "tests/gpusim/examples/examples.hpp"

#define NCCL(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
#define EXPECT(condition) CHECK(!(condition))

constexpr size_t kSmall = 256, kLarge = 4 << 20;  // floats
constexpr double kHang = 0.3, kPatience = 30;     // seconds

void* library;
int rank, size;
struct Shared {
  ncclUniqueId id;
  std::atomic<int> arrivals;
  std::atomic<bool> has_returned;
} * shared;

bool within(double seconds, const std::function<bool()>& is_done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (; !is_done(); usleep(200))
    if (std::chrono::steady_clock::now() > end) return false;
  return true;
}

void meet() {
  const int all = (shared->arrivals++ / size + 1) * size;
  EXPECT(within(kPatience, [&] { return shared->arrivals >= all; }));
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

bool finishes(cudaStream_t stream, double seconds = kPatience) {
  return within(seconds, [&] { return cudaStreamQuery(stream) == cudaSuccess; });
}

float* upload(const std::vector<float>& values) {
  float* data = unwritten<float>(values.size());
  CHECK(cudaMemcpy(data, values.data(), 4 * values.size(), cudaMemcpyHostToDevice));
  CHECK(cudaDeviceSynchronize());
  return data;
}

float* filled(size_t count, float value) { return upload(std::vector<float>(count, value)); }

struct Comm {
  ncclComm_t handle;
  cudaStream_t stream = new_stream();
  const int peer = 1 - rank;

  explicit Comm(bool joins = true) {
    meet();
    if (rank == 0) CHECK(NCCL(ncclGetUniqueId)(&shared->id));
    meet();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (joins) NCCL(ncclCommInitRankConfig)(&handle, size, shared->id, rank, &config);
  }

  ncclResult_t state() const {
    ncclResult_t found;
    CHECK(NCCL(ncclCommGetAsyncError)(handle, &found));
    return found;
  }
  ncclResult_t settle(double seconds = kPatience) const {
    within(seconds, [&] { return state() != ncclInProgress; });
    return state();
  }
  ncclResult_t sum(float* data, size_t count = kSmall) const {
    return NCCL(ncclAllReduce)(data, data, count, ncclFloat, ncclSum, handle, stream);
  }
  void send(float* data, size_t count) const {
    NCCL(ncclSend)(data, count, ncclFloat, peer, handle, stream);
  }
  void receive(float* data, size_t count) const {
    NCCL(ncclRecv)(data, count, ncclFloat, peer, handle, stream);
  }
  void group(const std::function<void()>& calls) const {
    CHECK(NCCL(ncclGroupStart)());
    calls();
    NCCL(ncclGroupEnd)();
    CHECK(settle());
  }
  void abort() const { CHECK(NCCL(ncclCommAbort)(handle)); }
};

// With both kinds of connection made.
Comm connected() {
  const Comm comm;
  CHECK(comm.settle());
  float* data = filled(2 * kSmall, 0);
  comm.group([&] { comm.sum(data); });
  if (size == 2) comm.group([&] { comm.send(data, kSmall), comm.receive(data + kSmall, kSmall); });
  EXPECT(finishes(comm.stream));
  meet();
  return comm;
}

void expect_hang(const Comm& comm) {
  EXPECT(!finishes(comm.stream, kHang) && comm.state() == ncclSuccess);
}

void event_before_settling() {
  const Comm comm = connected();
  cudaEvent_t event;
  CHECK(cudaEventCreate(&event));
  if (rank == 0) {
    EXPECT(comm.sum(filled(kSmall, 1)) == ncclInProgress);
    CHECK(cudaEventRecord(event, comm.stream));
    CHECK(comm.settle());
    EXPECT(within(kPatience, [&] { return cudaEventQuery(event) == cudaSuccess; }));
    expect_hang(comm);
  }
}

void second_call_before_settling() {
  const Comm comm;
  CHECK(comm.settle());
  if (rank != 0) return;
  float* data = filled(kSmall, 1);
  comm.sum(data);
  EXPECT(comm.sum(data) == ncclInvalidArgument && comm.state() == ncclInvalidArgument);
}

void first_call_needs_the_peer() {
  const Comm comm;
  CHECK(comm.settle());
  float* data = filled(kSmall, 1);
  if (rank == 0) EXPECT((comm.sum(data), comm.settle(kHang)) == ncclInProgress);
  meet();
  if (rank == 1) comm.sum(data);
  CHECK(comm.settle());
  EXPECT(finishes(comm.stream) && fetch(data) == 2);
}

__global__ void never_launched_before() {}

// Rank 1 joins the sum only once it has seen whether the action returns without it.
void while_a_kernel_waits(bool blocks, void (*action)(float* spare)) {
  const Comm comm = connected();
  float *data = filled(kSmall, 1), *spare = filled(1, 0);
  if (rank == 0) {
    comm.group([&] { comm.sum(data); });
    meet();
    action(spare);
    shared->has_returned = true;
  } else {
    meet();
    EXPECT(within(blocks ? kHang : kPatience, [] { return shared->has_returned.load(); }) !=
           blocks);
    comm.group([&] { comm.sum(data); });
  }
  EXPECT(finishes(comm.stream));
}

void messages_match_in_order() {
  const Comm comm = connected();
  float *first = filled(kSmall, 1 - rank), *second = filled(kSmall, 2 - 2 * rank);
  comm.group([&] {
    for (float* data : {first, second})
      rank == 0 ? comm.send(data, kSmall) : comm.receive(data, kSmall);
  });
  EXPECT(finishes(comm.stream) && fetch(first) == 1 && fetch(second) == 2);
}

void empty_receive_with_no_send() {
  const Comm comm = connected();
  if (rank == 0) comm.group([&] { comm.receive(filled(1, 0), 0); }), expect_hang(comm);
}

void lengths_differ(size_t sent, size_t expected) {
  const Comm comm = connected();
  float* data = filled(std::max(sent, expected), 1 - rank);
  comm.group([&] { rank == 0 ? comm.send(data, sent) : comm.receive(data, expected); });
  if (rank == 0) return void(finishes(comm.stream, kHang));
  if (sent < expected) return expect_hang(comm);
  EXPECT(finishes(comm.stream) && comm.state() == ncclSuccess);
  std::vector<float> found(expected);
  CHECK(cudaMemcpy(found.data(), data, 4 * expected, cudaMemcpyDeviceToHost));
  EXPECT(std::count(found.begin(), found.end(), 1) < expected);
}

void both_send_first(size_t count) {
  const Comm comm = connected();
  float* data = filled(2 * count, 1);
  comm.group([&] { comm.send(data, count); });
  comm.group([&] { comm.receive(data + count, count); });
  if (count == kLarge) return expect_hang(comm);
  EXPECT(finishes(comm.stream));
}

void crossed_order(bool on_one_stream) {
  Comm comms[] = {connected(), connected()};
  if (on_one_stream) comms[1].stream = comms[0].stream;
  float* data = filled(2 * kSmall, 1);
  for (const int i : {rank, 1 - rank}) comms[i].group([&] { comms[i].sum(data + i * kSmall); });
  if (on_one_stream) return expect_hang(comms[0]);
  EXPECT(finishes(comms[0].stream) && finishes(comms[1].stream));
}

void abort_reports_success() {
  const Comm comm = connected();
  if (rank != 0) return;
  float* data = filled(kSmall, 1);
  comm.group([&] { comm.sum(data); });
  expect_hang(comm);
  std::jthread watchdog([&] { comm.abort(); });
  CHECK(cudaStreamSynchronize(comm.stream));
  EXPECT(fetch(data) != 2);
}

void peer_exits() {
  const Comm comm = connected();
  if (rank == 1) ++shared->arrivals, _exit(0);
  wait(nullptr);
  EXPECT(!within(kHang, [&] { return comm.state() != ncclSuccess; }));
  comm.sum(filled(kSmall, 1));
  comm.settle();
  EXPECT(within(kPatience, [&] {
    return cudaStreamQuery(comm.stream) == cudaErrorNotReady && comm.state() == ncclRemoteError;
  }));
  EXPECT(!finishes(comm.stream, kHang));
  comm.abort();
  EXPECT(finishes(comm.stream));
}

void peer_never_joins() {
  const Comm comm(rank == 0);
  if (rank != 0) return;
  EXPECT(comm.settle(kHang) == ncclInProgress);
  comm.abort();
}

void one_host_id() {
  setenv("NCCL_HOSTID", "both", 1);
  EXPECT(Comm().settle() == ncclInvalidUsage);
}

void sums_in_its_own_order() {
  const Comm comm = connected();
  constexpr size_t kCount = 1 << 18;
  std::vector<float> own(kCount), in_order(kCount), found(kCount);
  Random random("terms");
  for (int from = 0; from < size; ++from) {
    for (size_t i = 0; i < kCount; ++i) {
      const float term = random.bits() * 0x1p-32f;
      in_order[i] += term;
      if (from == rank) own[i] = term;
    }
  }
  float* data = upload(own);
  comm.group([&] { comm.sum(data, kCount); });
  EXPECT(finishes(comm.stream));
  CHECK(cudaMemcpy(found.data(), data, 4 * kCount, cudaMemcpyDeviceToHost));
  EXPECT(found != in_order);
  for (size_t i = 0; i < kCount; ++i) EXPECT(std::abs(found[i] - in_order[i]) < 1e-6);
}

const std::map<std::string, void (*)()> kSituations{
    {"event_before_settling", event_before_settling},
    {"second_call_before_settling", second_call_before_settling},
    {"first_call_needs_the_peer", first_call_needs_the_peer},
    {"free_blocks", [] { while_a_kernel_waits(true, [](float* spare) { cudaFree(spare); }); }},
    {"first_launch_blocks",
     [] { while_a_kernel_waits(true, [](float*) { never_launched_before<<<1, 1>>>(); }); }},
    {"malloc_does_not_block", [] { while_a_kernel_waits(false, [](float*) { unwritten(1); }); }},
    {"messages_match_in_order", messages_match_in_order},
    {"empty_receive_with_no_send", empty_receive_with_no_send},
    {"send_is_longer", [] { lengths_differ(2 * kSmall, kSmall); }},
    {"send_is_shorter", [] { lengths_differ(kSmall, 2 * kSmall); }},
    {"both_send_a_little_first", [] { both_send_first(kSmall); }},
    {"both_send_a_lot_first", [] { both_send_first(kLarge); }},
    {"crossed_order_on_two_streams", [] { crossed_order(false); }},
    {"crossed_order_on_one_stream", [] { crossed_order(true); }},
    {"abort_reports_success", abort_reports_success},
    {"peer_exits", peer_exits},
    {"peer_never_joins", peer_never_joins},
    {"one_host_id", one_host_id},
    {"sums_in_its_own_order", sums_in_its_own_order},
};

int main(int argc, char** argv) {
  EXPECT(argc == 2);
  void (*const situation)() = kSituations.at(argv[1]);
  size = situation == sums_in_its_own_order ? 3 : 2;
  shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (int next = 1; next < size && rank == 0; ++next)
    if (fork() == 0) rank = next, prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A failed check must not wait at exit for a kernel that hangs.
  std::atexit([] { std::fflush(stdout), _exit(1); });
  setenv("NCCL_HOSTID", text("rank%d", rank).c_str(), 1);
  for (const char* setting :
       {"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0", "NCCL_NET_PLUGIN=none"})
    putenv(const_cast<char*>(setting));
  library = dlopen("libnccl.so.2", RTLD_NOW);
  EXPECT(library != nullptr);
  situation();
  meet();
  for (int outcome = 0; wait(&outcome) > 0;) CHECK(outcome);
  _exit(0);
}
