// The mbarrier as a state machine. sm_90a. One thread runs a script; after each operation it
// records whether parities 0 and 1 pass: test_wait in bits 0 and 1, try_wait in bits 4 and 5.
#include "barrier.h"

enum Kind { kInit, kArrive, kArriveExpecting, kExpect, kComplete, kDrop };

struct Operation {
  Kind kind;
  uint32_t amount;  // arrivals, or bytes
};

// The host model. A wait on a parity passes unless that is the current phase's, so on a new barrier
// parity 1 passes at once.
struct Barrier {
  int expected, pending, bytes, phase;

  void apply(Operation op) {
    const int amount = op.amount;
    if (op.kind == kInit) *this = {amount, amount, 0, 0};
    if (op.kind == kExpect || op.kind == kArriveExpecting) bytes += amount;
    if (op.kind == kComplete) bytes -= amount;  // may go below zero while arrivals are pending
    if (op.kind == kDrop) expected -= amount;
    if (op.kind == kArrive || op.kind == kDrop) pending -= amount;
    if (op.kind == kArriveExpecting) pending -= 1;
    if (pending == 0 && bytes == 0) pending = expected, phase ^= 1;
  }
  uint32_t passing() const { return phase ? 0x11 : 0x22; }
};

#define APPLY(instruction) \
  asm volatile(instruction " [%0], %1;" ::"r"(barrier), "r"(op.amount) : "memory")

__device__ uint32_t try_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, 100; selp.u32 %0, 1, "
      "0, p;}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

__global__ void run_script(const Operation* script, int length, uint32_t* passing) {
  __shared__ uint64_t state;
  const uint32_t barrier = shared_address(&state);
  for (int i = 0; i < length; ++i) {
    const Operation op = script[i];
    if (op.kind == kInit) barrier_init(barrier, op.amount);
    if (op.kind == kArrive) APPLY("mbarrier.arrive.shared::cta.b64 _,");
    if (op.kind == kArriveExpecting) arrive_expecting(barrier, op.amount);
    if (op.kind == kExpect) APPLY("mbarrier.expect_tx.relaxed.cta.shared::cta.b64");
    if (op.kind == kComplete) complete_bytes(barrier, op.amount);
    if (op.kind == kDrop) APPLY("mbarrier.arrive_drop.shared::cta.b64 _,");
    passing[i] = phase_done(barrier, 0) | phase_done(barrier, 1) << 1 | try_wait(barrier, 0) << 4 |
                 try_wait(barrier, 1) << 5;
  }
}

void script_case(const char* name, const std::vector<Operation>& script) {
  Barrier barrier{};
  Words want;
  for (Operation op : script) barrier.apply(op), want.push_back(barrier.passing());
  const DeviceArray<Operation> device_script(script);
  const DeviceArray<uint32_t> passing(script.size());
  run_script<<<1, 1>>>(device_script.get(), script.size(), passing.get());
  report(text("mbarrier.%s", name), passing.read(), want);
}

std::vector<Operation> random_script() {
  Random random("script");
  std::vector<Operation> script{{kInit, 3}};
  Barrier barrier{};
  barrier.apply(script[0]);
  while (script.size() < 500) {
    Operation op{Kind(random.between(kArrive, kComplete)), 16u * random.between(1, 4)};
    if (op.kind == kArrive) op.amount = 1;
    if (barrier.pending == 0) op = {barrier.bytes > 0 ? kComplete : kExpect, 16};
    barrier.apply(op);
    script.push_back(op);
  }
  return script;
}

// With .noinc, cp.async's arrival is one of those that the barrier was set up to expect. Without
// it, the arrival only delays the phase, and the thread must still arrive itself.
__global__ void arrive_after_copy(bool noinc, const uint32_t* source, uint32_t* out) {
  __shared__ uint32_t words[32];
  __shared__ uint64_t state;
  const uint32_t barrier = shared_address(&state), lane = threadIdx.x;
  if (lane == 0) barrier_init(barrier, 32);
  __syncwarp();
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&words[lane])),
               "l"(source + lane)
               : "memory");
  if (noinc) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  } else {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
    if (done_within(barrier, 0, 200)) __trap();
    __syncwarp();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
  wait_or_trap(barrier, 0);
  out[lane] = words[31 - lane];
}

void copy_case(bool noinc) {
  Words source(32);
  for (int i = 0; i < 32; ++i) source[i] = 100 + i;
  const DeviceArray<uint32_t> device_source(source), out(32);
  arrive_after_copy<<<1, 32>>>(noinc, device_source.get(), out.get());
  report(noinc ? "cp.async.mbarrier.arrive.noinc" : "cp.async.mbarrier.arrive", out.read(),
         Words(source.rbegin(), source.rend()));
}

int main() {
  script_case("parity_alternates", {{kInit, 1}, {kArrive, 1}, {kArrive, 1}, {kArrive, 1}});
  script_case("counted_arrivals",
              {{kInit, 5}, {kArrive, 2}, {kArrive, 2}, {kArrive, 1}, {kArrive, 5}});
  script_case("bytes_hold_the_phase",
              {{kInit, 1}, {kArriveExpecting, 64}, {kComplete, 48}, {kComplete, 16}});
  script_case("arrivals_hold_the_phase",
              {{kInit, 2}, {kArriveExpecting, 64}, {kComplete, 64}, {kArrive, 1}});
  script_case("bytes_before_expect", {{kInit, 1}, {kComplete, 64}, {kArriveExpecting, 64}});
  script_case("expect_zero_bytes", {{kInit, 1}, {kArriveExpecting, 0}, {kArriveExpecting, 0}});
  script_case("too_many_bytes",
              {{kInit, 1}, {kArriveExpecting, 64}, {kComplete, 80}, {kExpect, 16}});
  script_case("drop", {{kInit, 2}, {kDrop, 1}, {kArrive, 1}, {kArrive, 1}, {kArrive, 1}});
  script_case("random", random_script());
  script_case(
      "largest_counts",
      {{kInit, 0xfffff}, {kArrive, 0xffffe}, {kArriveExpecting, 0xfffff}, {kComplete, 0xfffff}});
  copy_case(true);
  copy_case(false);
}
