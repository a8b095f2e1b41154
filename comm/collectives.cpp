#include "comm/collectives.hpp"

#include "comm/algorithms.hpp"
#include "runtime/error.hpp"
#include "runtime/operands.hpp"

namespace ht {
namespace {

View dense_tensor(const ht_tensor* tensor, const char* name, const Stream& stream) {
  Operands operands(stream.device());
  const View view = operands.input(tensor, name);
  require_dense(view);
  operands.check_memory();
  return view;
}

std::span<std::byte> all_bytes(const View& view) {
  return bytes_of(view.data, view.dtype, {0, view.elements()});
}

bool overlap(std::span<std::byte> a, std::span<std::byte> b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

std::string contents(const View& view) { return concat(view.elements(), " ", name_of(view.dtype)); }

Partition partition_of(const View& view, const int64_t* counts, const char* name, int size) {
  if (counts == nullptr) return Partition::even(view.elements(), size);
  Partition partition;
  for (int rank = 0; rank < size; ++rank) {
    require_range(concat(name, "[", rank, "]"), counts[rank], 0, view.elements());
    partition.add_part(counts[rank]);
  }
  if (partition.total() != view.elements())
    refuse(name, " add up to ", partition.total(), ", but ", view.name, " has ", view.elements(),
           " elements");
  return partition;
}

// A whole tensor, and this rank's part of it.
struct Split {
  View whole, part;
  Partition partition;

  Split(const Group& group, const ht_tensor* given_whole, const ht_tensor* given_part,
        const int64_t* counts, const Stream& stream)
      : whole(dense_tensor(given_whole, "whole", stream)),
        part(dense_tensor(given_part, "part", stream)),
        partition(partition_of(whole, counts, "counts", group.size())) {
    require_same_dtype(part, whole);
    const Range own = partition[group.rank()];
    if (part.elements() != own.count)
      refuse("part has ", part.elements(), " elements, but rank ", group.rank(), "'s share of ",
             whole.elements(), " is ", own.count, "; pass counts for another split");
    if (overlap(all_bytes(part), all_bytes(whole)) &&
        part.data != bytes_of(whole.data, whole.dtype, own).data())
      refuse("part overlaps whole; make it this rank's own place, from element ", own.first,
             ", or keep them apart");
  }
};

Reduction check_reduction(ht_reduction reduction, const View& tensor, const Group& group) {
  require_range("reduction", reduction, HT_SUM, HT_MAX);
  require_float(tensor);
  return {reduction == HT_SUM ? Formula::sum : Formula::max, group.size(), false};
}

void copy_on_gpu(const View& from, const View& to, const Stream& stream) {
  if (from.data != to.data)
    gpu_backend().copy(stream.gpu(), to.data, from.data, all_bytes(to).size());
}

const char* word_for(Reduction reduction) {
  return reduction.formula == Formula::sum ? "sum" : "max";
}

}  // namespace

void all_gather(Group& group, const ht_tensor* part, const ht_tensor* whole, const int64_t* counts,
                Stream& stream) {
  const Split split(group, whole, part, counts, stream);
  if (group.is_alone_on_gpu(stream)) return copy_on_gpu(split.part, split.whole, stream);
  group.enqueue(stream, {"all_gather of " + contents(split.whole), split.partition.digest()},
                [split](const Channel& channel) {
                  gather_parts(channel, split.partition, split.whole.dtype, split.part.data,
                               split.whole.data);
                });
}

void reduce_scatter(Group& group, const ht_tensor* whole, const ht_tensor* part,
                    const int64_t* counts, ht_reduction reduction, Stream& stream) {
  const Split split(group, whole, part, counts, stream);
  const Reduction how = check_reduction(reduction, split.whole, group);
  if (group.is_alone_on_gpu(stream)) return copy_on_gpu(split.whole, split.part, stream);
  const Call call{concat("reduce_scatter (", word_for(how), ") of ", contents(split.whole)),
                  split.partition.digest()};
  group.enqueue(stream, call, [split, how](const Channel& channel) {
    reduce_to_owners(channel, split.partition, split.whole.dtype, split.whole.data, split.part.data,
                     how);
  });
}

void all_reduce(Group& group, const ht_tensor* tensor, ht_reduction reduction, Stream& stream) {
  const View view = dense_tensor(tensor, "tensor", stream);
  const Reduction how = check_reduction(reduction, view, group);
  if (group.is_alone_on_gpu(stream)) return;
  const Call call{concat("all_reduce (", word_for(how), ") of ", contents(view))};
  group.enqueue(stream, call, [view, how](const Channel& channel) {
    const Partition partition = Partition::even(view.elements(), channel.size);
    std::byte* own = bytes_of(view.data, view.dtype, partition[channel.rank]).data();
    reduce_to_owners(channel, partition, view.dtype, view.data, own, how);
    gather_parts(channel, partition, view.dtype, own, view.data);
  });
}

void broadcast(Group& group, const ht_tensor* tensor, int32_t root, Stream& stream) {
  const View view = dense_tensor(tensor, "tensor", stream);
  require_range("root", root, 0, group.size() - 1);
  if (group.is_alone_on_gpu(stream)) return;
  Partition partition;
  for (int rank = 0; rank < group.size(); ++rank)
    partition.add_part(rank == root ? view.elements() : 0);
  group.enqueue(stream, {concat("broadcast from rank ", root, " of ", contents(view))},
                [view, partition](const Channel& channel) {
                  gather_parts(channel, partition, view.dtype, view.data, view.data);
                });
}

void all_to_all(Group& group, const ht_tensor* x, const int64_t* send_counts, const ht_tensor* y,
                const int64_t* receive_counts, Stream& stream) {
  const View from = dense_tensor(x, "x", stream);
  const View to = dense_tensor(y, "y", stream);
  require_same_dtype(to, from);
  if (overlap(all_bytes(from), all_bytes(to))) refuse("y overlaps x; give it memory of its own");
  const auto pieces = [&](const View& view, const int64_t* counts, const char* name) {
    if (counts == nullptr && view.elements() % group.size() != 0)
      refuse(view.name, " has ", view.elements(), " elements, which do not make ", group.size(),
             " equal pieces; pass ", name);
    return partition_of(view, counts, name, group.size());
  };
  const Partition sent = pieces(from, send_counts, "send_counts");
  const Partition received = pieces(to, receive_counts, "receive_counts");
  if (sent[group.rank()].count != received[group.rank()].count)
    refuse("rank ", group.rank(), " sends itself ", sent[group.rank()].count,
           " elements, but expects ", received[group.rank()].count);

  if (group.is_alone_on_gpu(stream)) return copy_on_gpu(from, to, stream);
  std::vector<Transfer> transfers(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    transfers[rank] = {bytes_of(from.data, from.dtype, sent[rank]),
                       bytes_of(to.data, to.dtype, received[rank])};
  group.enqueue(stream, {concat("all_to_all of ", name_of(from.dtype))},
                [transfers = std::move(transfers)](const Channel& channel) {
                  channel.exchange(transfers);
                  const Transfer& own = transfers[channel.rank];
                  std::ranges::copy(own.send, own.receive.begin());
                });
}

void barrier(Group& group, Stream& stream) {
  if (group.is_alone_on_gpu(stream)) return;
  group.enqueue(stream, {"barrier"}, [](const Channel& channel) {
    const Transfer nothing[HT_MAX_RANKS];
    channel.exchange(nothing);
  });
}

}  // namespace ht
