// The sends, receives and collectives of NCCL's double.
#include <cstring>

#include "tests/gpusim/base/formats.hpp"
#include "tests/gpusim/runtime/nccl_communicator.hpp"

using namespace gpusim;

namespace {

using Operation = NcclKernel::Operation;
using Arrivals = NcclKernel::Arrivals;

uint64_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8: return 1;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    default: throw ncclResult_t{ncclInvalidArgument};
  }
}

void require_rank(const ncclComm& comm, int rank) {
  if (rank < 0 || rank >= comm.size) throw ncclResult_t{ncclInvalidArgument};
}

// A collective in which each rank, this one included, sends `piece(peer)` and expects as much back.
Operation among_all(const ncclComm& comm, const std::function<DeviceBytes(int)>& piece,
                    DeviceBytes output, std::function<void(const Arrivals&)> finish) {
  Operation operation{Channel::collectives, {}, {}, output, std::move(finish)};
  for (int peer = 0; peer < comm.size; ++peer) {
    operation.sends.emplace_back(peer, piece(peer));
    operation.receives.emplace_back(peer, piece(peer).size);
  }
  return operation;
}

// As in a ring: an element's sum starts after the rank that owns it, and is rounded at each step.
std::function<void(const Arrivals&)> ring_sum(ncclDataType_t type, ncclRedOp_t op,
                                              DeviceBytes output,
                                              std::function<size_t(size_t element)> owner) {
  if ((op != ncclSum && op != ncclAvg) ||
      (type != ncclFloat32 && type != ncclFloat16 && type != ncclBfloat16))
    stop("unsupported: an NCCL reduction other than a sum or mean of floats");
  const Format format = type == ncclFloat32 ? kF32 : type == ncclFloat16 ? kF16 : kBf16;
  return [=, owner = std::move(owner), size = size_of(type)](const Arrivals& terms) {
    const float factor = op == ncclAvg ? 1 / static_cast<float>(terms.size()) : 1;
    std::string result(output.size, 0);
    for (size_t byte = 0; byte < output.size; byte += size) {
      uint32_t sum = 0;
      for (size_t step = 1; step <= terms.size(); ++step) {
        uint32_t term = 0;
        std::memcpy(&term, &terms[(owner(byte / size) + step) % terms.size()][byte], size);
        sum = encode(format, decode(format, sum) + factor * decode(format, term));
      }
      std::memcpy(&result[byte], &sum, size);
    }
    output.write(result);
  };
}

}  // namespace

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    require_rank(on, peer);
    return Operation{Channel::messages, {{peer, {data, count * size_of(type), on.device}}}};
  });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    require_rank(on, peer);
    const DeviceBytes output{data, count * size_of(type), on.device};
    return Operation{
        Channel::messages, {}, {{peer, output.size}}, output, [output](const Arrivals& arrived) {
          output.write(arrived[0]);
        }};
  });
}

ncclResult_t ncclAllGather(const void* part, void* whole, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    const DeviceBytes own{part, count * size_of(type), on.device};
    const DeviceBytes output{whole, own.size * on.size, on.device};
    return among_all(
        on, [&](int) { return own; }, output,
        [=](const Arrivals& parts) {
          for (size_t rank = 0; rank < parts.size(); ++rank)
            output.cut(rank * own.size, own.size).write(parts[rank]);
        });
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    require_rank(on, root);
    const DeviceBytes source{from, count * size_of(type), on.device},
        output{to, source.size, on.device};
    Operation operation = among_all(
        on, [&](int) { return source.cut(0, on.rank == root ? source.size : 0); }, output,
        [=](const Arrivals& arrived) { output.write(arrived[root]); });
    for (auto& [peer, bytes] : operation.receives) bytes = peer == root ? source.size : 0;
    if (on.rank == root && from == to) operation.output.reset();  // in place, it is only read
    return operation;
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    const DeviceBytes source{from, count * size_of(type), on.device},
        output{to, source.size, on.device};
    const auto owner = [count, ranks = on.size](size_t element) { return element * ranks / count; };
    return among_all(
        on, [&](int) { return source; }, output, ring_sum(type, op, output, owner));
  });
}

ncclResult_t ncclReduceScatter(const void* whole, void* part, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, [&](const ncclComm& on) {
    const DeviceBytes output{part, count * size_of(type), on.device};
    const DeviceBytes source{whole, output.size * on.size, on.device};
    return among_all(
        on, [&](int peer) { return source.cut(peer * output.size, output.size); }, output,
        ring_sum(type, op, output, [rank = on.rank](size_t) { return rank; }));
  });
}
