// One rank of a job that makes seeded collectives and checks each result. One rank, the victim, may
// go wrong at some call. It prints a line an event, with the time on the host's monotonic clock.
//
//   test_rank SEED CALLS [FAULT VICTIM CALL MICROSECONDS_INTO_IT]
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <thread>

#include "tests/comm/collective_cases.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

void tell(const char* event, const std::string& details = "") {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  std::printf("%s %.6f %s\n", event, now.count(), details.c_str());
  std::fflush(stdout);
}

struct Plan {
  uint64_t seed = 0;
  int64_t calls = 0;
  std::string fault;
  int victim = -1;
  int64_t at = -1, delay = 0;
};

ht_status all_reduce(const Rank& rank, const Tensor& tensor,
                     ht_reduction reduction = HT_REDUCE_SUM) {
  return rank.outcome(ht_all_reduce(rank, tensor, reduction, rank.stream));
}

// Returns the first failure, having told of any result that could pass for good.
ht_status disagree(const Rank& rank, const std::string& about, bool is_odd) {
  const ht_dtype dtype = about != "dtype" ? HT_FLOAT32 : is_odd ? HT_FLOAT16 : HT_BFLOAT16;
  const Array values =
      Array({about == "count" && !is_odd ? 4094 : 4096}, 1 + rank.index).rounded(dtype);
  const Tensor tensor(values), part = tensor.sliced(0, 0, even_counts(4096, rank.size)[rank.index]);
  const Tensor whole = Tensor::like(values);
  const bool gathers = about == "op" && is_odd;
  const ht_status queued =
      gathers ? ht_all_gather(rank, part, whole, nullptr, rank.stream)
              : ht_all_reduce(rank, tensor,
                              about == "reduction" && is_odd ? HT_REDUCE_MAX : HT_REDUCE_SUM,
                              rank.stream);
  const ht_status status = rank.outcome(queued);
  if (status == HT_OK) tell("wrong", "a mismatched call succeeded");
  if (queued != HT_OK || test_device.type != HT_DEVICE_CUDA) return status;
  // As a program would that uses CUDA's own sync, which reports nothing.
  for (const double value : (gathers ? whole : tensor).read().values)
    if (!std::isnan(value)) return tell("wrong", "an output is not poisoned"), status;
  tell("poisoned");
  return ht_group_check(rank);
}

// False if the rank is to leave.
bool go_wrong(const Rank& rank, const Plan& plan) {
  const auto raise_later = [&plan](int signal) {
    std::thread([signal, delay = plan.delay] {
      std::this_thread::sleep_for(std::chrono::microseconds(delay));
      tell("fault");
      kill(getpid(), signal);
    }).detach();
  };
  // As a data loader's worker does, it outlives its parent.
  if (plan.fault == "kill_with_child" && fork() == 0) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    sleep(4);
    _exit(0);
  }
  if (plan.fault.starts_with("kill")) return raise_later(SIGKILL), true;
  if (plan.fault == "stop") return raise_later(SIGSTOP), true;
  tell("fault");
  if (plan.fault == "exit") _exit(0);
  if (plan.fault == "leave") return false;
  if (plan.fault == "abort") check(ht_group_abort(rank, "the disk is full"));
  if (plan.fault == "idle")
    while (ht_group_check(rank) == HT_OK)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (plan.fault == "busy") {
    check(ht_group_busy(rank, "precomputing embeddings"));
    std::this_thread::sleep_for(std::chrono::microseconds(plan.delay));
    check(ht_group_busy(rank, nullptr));
  }
  return true;
}

ht_status run_call(const Rank& rank, const Plan& plan, int64_t call) {
  CollectiveCases cases(rank.size, plan.seed * 1'000'003 + call);
  // Some are longer than any transport's buffers.
  cases.add_random(call % 8 == 7 && test_device.type == HT_DEVICE_CPU ? 100'000 : 2'000);
  const ht_status status = rank.outcome(cases.latest().call(rank, rank.stream));
  if (status != HT_OK) {
    ht_stream_sync(rank.stream);  // before the tensors go
    return ht_group_check(rank) == status ? status : HT_INTERNAL;
  }
  if (const auto right = cases.latest().has_gone_right(rank.index); !right)
    tell("wrong", right.message());
  return HT_OK;
}

void run(const Plan& plan) {
  const ht_group_listener listen = [](ht_status status, const char* message, void*) {
    tell(status == HT_OK ? "warned" : "told", message);
  };
  Rank rank(join_launched_job({.buffer_bytes = 64 << 10, .listener = listen}));
  tell("joined");
  const bool is_mismatch = plan.fault == "count" || plan.fault == "dtype" || plan.fault == "op" ||
                           plan.fault == "reduction";
  ht_status status = HT_OK;
  for (int64_t call = 0; call < plan.calls && status == HT_OK; ++call) {
    const bool is_odd = call == plan.at && rank.index == plan.victim;
    if (is_odd && !go_wrong(rank, plan)) break;
    status = call == plan.at && is_mismatch ? disagree(rank, plan.fault, is_odd)
                                            : run_call(rank, plan, call);
  }
  if (status != HT_OK) {
    tell("failed", std::to_string(status) + " " + ht_last_error());
    if (all_reduce(rank, Tensor(HT_FLOAT32, {1})) != status)
      tell("wrong", "a later call fared otherwise");
  }
  rank.leave();
  tell("left");
}

}  // namespace
}  // namespace ht::test

int main(int count, char** words) try {
  ht::test::Plan plan{std::stoull(words[1]), std::stoll(words[2])};
  if (count == 7)
    plan = {plan.seed,           plan.calls,           words[3],
            std::stoi(words[4]), std::stoll(words[5]), std::stoll(words[6])};
  ht::test::run(plan);
} catch (const std::exception& error) {
  ht::test::tell("refused", error.what());
}
