#include "comm/transport/seal_cuda.hpp"
#include "kernels/cuda/launcher.hpp"

namespace ht::cuda {
namespace {

constexpr int kStampsAtOnce = 32, kOutputsAtOnce = 32, kPoisonBlocks = 32, kPoisonThreads = 256;

struct StartArgs {
  Board* board;
  uint64_t serial;
};

__global__ void mark_started(const StartArgs a) { a.board->progress.started = a.serial; }

struct StampArgs {
  Seal seal;
  int count;
  uint64_t finishes;  // the call's serial number, with its last stamps
  Stamp stamps[kStampsAtOnce];
};

// One thread, for these two.
__global__ void write_stamps(const __grid_constant__ StampArgs a) {
  if (*static_cast<const volatile uint64_t*>(&a.seal.board->has_failed) != 0) *a.seal.failed = 1;
  const uint64_t spoiler = *a.seal.failed;
  for (int i = 0; i < a.count; ++i) a.seal.outgoing[a.stamps[i].peer] = a.stamps[i].out ^ spoiler;
}

__global__ void check_stamps(const __grid_constant__ StampArgs a) {
  Board& board = *a.seal.board;
  bool failed = *a.seal.failed != 0;
  for (int i = 0; i < a.count && !failed; ++i) {
    failed = a.seal.incoming[a.stamps[i].peer] != a.stamps[i].in;
    if (failed) board.fault.position = a.stamps[i].peer;
  }
  if (failed) {
    *a.seal.failed = 1;
    __threadfence_system();
    board.fault.kind = Fault::kCollective;
  } else if (a.finishes != 0) {
    board.progress.finished = a.finishes;
  }
}

struct PoisonArgs {
  const uint64_t* failed;
  int count;
  struct {
    std::byte* data;
    int64_t bytes;
  } outputs[kOutputsAtOnce];
};

// All bits set is NaN in every float format. Speed does not matter once the job has failed.
__global__ void __launch_bounds__(kPoisonThreads) poison(const __grid_constant__ PoisonArgs a) {
  if (*a.failed == 0) return;
  for (int i = 0; i < a.count; ++i)
    for (int64_t byte = blockIdx.x * blockDim.x + threadIdx.x; byte < a.outputs[i].bytes;
         byte += gridDim.x * blockDim.x)
      a.outputs[i].data[byte] = std::byte{0xff};
}

void queue(const Turn& turn, std::function<void(Launcher&)> launches) {
  Launcher::plan(*turn.gpu, std::move(launches)).run(nullptr);
}

void launch_on_stamps(void (*kernel)(StampArgs), const Seal& seal, const Turn& turn) {
  queue(turn, [&](Launcher& on) {
    const Blocks batches{std::ssize(turn.stamps), kStampsAtOnce};
    for (int64_t i = 0; i < batches.count(); ++i) {
      StampArgs args{seal, static_cast<int>(batches[i].count),
                     i + 1 == batches.count() ? turn.serial : 0};
      std::copy_n(&turn.stamps[batches[i].first], args.count, args.stamps);
      on.launch(kernel, 1, 1, args);
    }
  });
}

}  // namespace

void Seal::mark_started(const Turn& turn) const {
  queue(turn, [&](Launcher& on) { on.launch(cuda::mark_started, 1, 1, {board, turn.serial}); });
}

void Seal::write_stamps(const Turn& turn) const {
  launch_on_stamps(cuda::write_stamps, *this, turn);
}
void Seal::check_stamps(const Turn& turn) const {
  launch_on_stamps(cuda::check_stamps, *this, turn);
}

void Seal::poison_if_failed(const Turn& turn) const {
  queue(turn, [&](Launcher& on) {
    PoisonArgs args{failed};
    int64_t longest = 1;
    for (const Bytes& output : turn.outputs) {
      args.outputs[args.count++] = {output.data(), std::ssize(output)};
      longest = std::max(longest, std::ssize(output));
      if (args.count < kOutputsAtOnce && &output != &turn.outputs.back()) continue;
      on.launch(poison, std::min<int64_t>(kPoisonBlocks, divide_up(longest, 64 * kPoisonThreads)),
                kPoisonThreads, args);
      args.count = 0;
    }
  });
}

}  // namespace ht::cuda
