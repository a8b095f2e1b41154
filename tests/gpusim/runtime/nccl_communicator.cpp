// A double of NCCL's communicators, which misbehaves as the real ones were recorded to on an H100.
#include "tests/gpusim/runtime/nccl_communicator.hpp"

#include "tests/gpusim/runtime/handles.hpp"
#include "tests/gpusim/runtime/library.hpp"

namespace gpusim {
namespace {

auto& communicators = *new Handles<ncclComm>("an NCCL communicator");
auto& last_error = *new std::string;  // one for the process, and never cleared

struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::shared_ptr<NcclKernel> kernel;
  ncclResult_t error = ncclSuccess;
};
thread_local OpenGroup group;

ncclResult_t locked(const std::function<ncclResult_t()>& body) {
  ncclResult_t result = ncclUnhandledCudaError;
  call([&] {
    try {
      result = body();
    } catch (const ncclResult_t& error) {
      result = error;
    }
  });
  return result;
}

void spoil(ncclComm::Link& link, ncclResult_t error, const std::string& why) {
  if (link.error != ncclSuccess) return;
  link.error = error;
  last_error = why;
}

// The first poll always finds it busy, so that a caller who does not poll is found out.
ncclResult_t poll(ncclComm& comm) {
  if (comm.in_progress && comm.link->error == ncclSuccess && comm.polls++ > 0) {
    if (comm.in_progress())
      comm.in_progress = nullptr;
    else
      queue().nudge();
  }
  if (comm.link->error != ncclSuccess) return comm.link->error;
  return comm.in_progress ? ncclInProgress : ncclSuccess;
}

ncclResult_t begin(ncclComm_t handle, std::function<bool()> job) {
  handle->in_progress = std::move(job);
  handle->polls = 0;
  if (!handle->blocks) return ncclInProgress;
  for (;; let_others_in())
    if (const ncclResult_t state = poll(communicators.find(handle)); state != ncclInProgress)
      return state;
}

ncclComm& settled(ncclComm_t handle) {
  ncclComm& comm = communicators.find(handle);
  if (comm.in_progress)
    spoil(*comm.link, ncclInvalidArgument, "a call came before the previous one had settled");
  if (comm.link->error != ncclSuccess) throw ncclResult_t{comm.link->error};
  return comm;
}

bool has_everyone_joined(const ncclComm& comm) {
  const Wires& wires = comm.link->wires;
  for (int peer = 0; peer < comm.size; ++peer)
    if (!wires.has_joined(peer)) return false;
  for (int peer = 0; peer < comm.size; ++peer)
    for (int other = 0; other < peer; ++other)
      if (wires.card_of(peer) == wires.card_of(other))
        spoil(*comm.link, ncclInvalidUsage, text("ranks ", other, " and ", peer, " share a GPU"));
  return true;
}

void launch(ncclComm& comm, cudaStream_t handle, const std::shared_ptr<NcclKernel>& kernel) {
  CUstream_st& stream = find_stream(handle);
  stream.submit([kernel] { kernel->start(); }, {comm.last});
  comm.last = stream.last;
  queue().make_waiting(stream.last, [kernel, link = comm.link] {
    if (link->is_aborted) kernel->abandon();
    std::optional<int> lost;
    if (link->is_aborted || kernel->advance(link->wires, lost)) return true;
    if (lost) spoil(*link, ncclRemoteError, text("rank ", *lost, " closed its connection"));
    return false;
  });
}

ncclResult_t end_group() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  const OpenGroup ended = std::exchange(group, {});
  if (ended.error != ncclSuccess || !ended.kernel) return ended.error;
  return begin(ended.comm, [ended] {
    if (!ended.kernel->connect(ended.comm->link->wires)) return false;
    launch(*ended.comm, ended.stream, ended.kernel);
    return true;
  });
}

ncclResult_t release(ncclComm_t handle) {
  ncclComm& comm = communicators.destroy(handle);
  comm.link->is_aborted = true;
  comm.link->wires.close();
  comm = {};
  return ncclSuccess;
}

}  // namespace

ncclResult_t issue(ncclComm_t handle, cudaStream_t stream,
                   const std::function<NcclKernel::Operation(const ncclComm&)>& describe) {
  ncclGroupStart();
  const ncclResult_t result = locked([&] {
    const ncclComm& comm = settled(handle);
    if (stream_for_library(stream, comm.device, "NCCL").capture)
      stop("unsupported: NCCL inside a graph");
    if (!group.kernel)
      group = {group.depth, handle, stream, std::make_shared<NcclKernel>(), group.error};
    if (group.comm != handle || group.stream != stream)
      stop("unsupported: an NCCL group with two communicators or streams");
    group.kernel->add(describe(comm));
    return ncclSuccess;
  });
  if (group.error == ncclSuccess) group.error = result;
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

}  // namespace gpusim

using namespace gpusim;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "ncclSuccess";
    case ncclInvalidArgument: return "ncclInvalidArgument";
    case ncclInvalidUsage: return "ncclInvalidUsage";
    case ncclRemoteError: return "ncclRemoteError";
    case ncclInProgress: return "ncclInProgress";
    default: return "ncclUnhandledCudaError";
  }
}

const char* ncclGetLastError(ncclComm_t) {
  static thread_local std::string copy;
  call([] { copy = last_error; });
  return copy.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  Wires::create().copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return locked([&] {
    if (rank < 0 || rank >= size) return ncclInvalidArgument;
    if (size > Wires::kMaxRanks) stop(text("unsupported: NCCL with ", size, " ranks"));
    const char *host = std::getenv("NCCL_HOSTID"), *forced = std::getenv("NCCL_COMM_BLOCKING");
    const uint64_t card =
        std::hash<std::string>()(text(host != nullptr ? host : "", "/", current_device()));
    const bool blocks =
        forced != nullptr ? *forced != '0' : config == nullptr || config->blocking != 0;
    const std::shared_ptr<ncclComm::Link> link(new ncclComm::Link{{id.internal, rank, card}});
    ncclComm_t comm = *made = communicators.make({rank, size, current_device(), blocks, link});
    return begin(comm, [comm] { return has_everyone_joined(*comm); });
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return locked([&] {
    *state = poll(communicators.find(comm));
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return locked(end_group); }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return locked(
      [&] { return begin(comm, [last = settled(comm).last] { return !last || last->done; }); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return locked([&] {
    queue().finish(settled(comm).last);
    return release(comm);
  });
}

// Its kernels end, and their streams report success.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return locked([&] { return release(comm); });
}
