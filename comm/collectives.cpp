#include "comm/collectives.hpp"

#include <map>

#include "comm/algorithms.hpp"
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

bool overlap(Bytes a, Bytes b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

// Inputs may share memory with each other.
void require_apart(std::vector<Bytes> outputs, std::span<const Bytes> inputs, const char* name) {
  std::erase_if(outputs, [](Bytes each) { return each.empty(); });
  std::ranges::sort(outputs, {}, [](Bytes each) { return each.data(); });
  bool clash = std::ranges::adjacent_find(outputs, overlap) != outputs.end();
  for (const Bytes input : inputs) {
    const auto next = std::ranges::partition_point(
        outputs, [&](Bytes each) { return each.data() + each.size() <= input.data(); });
    clash |= next != outputs.end() && overlap(*next, input);
  }
  if (clash) refuse("two of ", name, " overlap; give each that is written memory of its own");
}

// Says which of many entries a refusal is about.
template <class Entry, class Check>
void check_each(std::span<const Entry> entries, const char* name, const Check& check) {
  for (size_t index = 0; index < entries.size(); ++index) {
    try {
      check(entries[index]);
    } catch (const Error& error) {
      if (entries.size() == 1) throw;
      fail(error.status(), "in ", name, "[", index, "], ", error.what());
    }
  }
}

std::string contents(int64_t elements, DType dtype) {
  return concat(elements, " ", name_of(dtype));
}

Partition partition_of(const View& view, const int64_t* counts, const char* name, int size) {
  if (counts == nullptr) return Partition::even(view.elements(), size);
  Partition partition;
  for (int rank = 0; rank < size; ++rank) {
    if (counts[rank] < 0 || counts[rank] > view.elements())
      require_range(concat(name, "[", rank, "]"), counts[rank], 0, view.elements());
    partition.add_part(counts[rank]);
  }
  if (partition.total() != view.elements())
    refuse(name, " add up to ", partition.total(), ", but ", view.name, " has ", view.elements(),
           " elements");
  return partition;
}

Split check_split(const Group& group, const ht_split& given, const Stream& stream) {
  const View whole = dense_tensor(given.whole, "whole", stream);
  const View part = dense_tensor(given.part, "part", stream);
  Split split{whole.dtype, whole.data, part.data,
              partition_of(whole, given.counts, "counts", group.size())};
  require_same_dtype(part, whole);
  const Range own = split.partition[group.rank()];
  if (part.elements() != own.count)
    refuse("part has ", part.elements(), " elements, but rank ", group.rank(), "'s share of ",
           whole.elements(), " is ", own.count, "; pass counts for another split");
  if (overlap(bytes_of(part), split.all()) && part.data != split.place_of(group.rank()).data())
    refuse("part overlaps whole; make it this rank's own place, from element ", own.first,
           ", or keep them apart");
  return split;
}

const char* check_reduction(ht_reduction reduction, std::span<const Split> splits) {
  constexpr const char* kWords[] = {"sum", "max", "min", "product", "mean"};
  require_range("reduction", reduction, HT_REDUCE_SUM, HT_REDUCE_MEAN);
  for (const Split& split : splits)
    if (reduction == HT_REDUCE_MEAN && !is_float(split.dtype) && split.dtype != DType::f64)
      refuse("a tensor is ", name_of(split.dtype), ", but a mean needs floats; take the sum");
  return kWords[reduction];
}

Signature signature_of(const std::string& op, std::span<const Split> splits) {
  Signature signature;
  int64_t elements = 0;
  for (const Split& split : splits) {
    signature.digest = add_to_digest(signature.digest + static_cast<uint64_t>(split.dtype),
                                     split.partition.digest());
    elements += split.partition.total();
  }
  signature.label = splits.size() == 1 ? concat(op, " of ", contents(elements, splits[0].dtype))
                                       : concat(op, " of ", splits.size(), " tensors with ",
                                                elements, " elements");
  return signature;
}

// The splits, and the memory that is written, which is the wholes or else the parts.
struct Checked {
  std::vector<Split> splits;
  std::vector<Bytes> outputs;

  Checked(const Group& group, std::span<const ht_split> given, bool writes_whole,
          const Stream& stream) {
    std::vector<Bytes> inputs;
    check_each(given, "splits", [&](const ht_split& each) {
      const Split& split = splits.emplace_back(check_split(group, each, stream));
      const Bytes part = split.own(group.rank());
      outputs.push_back(writes_whole ? split.all() : part);
      if (!overlap(part, split.all())) inputs.push_back(writes_whole ? part : split.all());
    });
    if (splits.size() > 1) require_apart(outputs, inputs, "splits");
  }
};

}  // namespace

void all_gather(const Group& group, std::span<const ht_split> splits, Stream& stream) {
  Checked checked(group, splits, true, stream);
  Signature signature = signature_of("all_gather", checked.splits);
  group.enqueue(
      stream, std::move(signature), std::move(checked.outputs),
      [all = std::move(checked.splits)](Channel& channel) { gather_parts(channel, all); });
}

void reduce_scatter(const Group& group, std::span<const ht_split> splits, ht_reduction reduction,
                    Stream& stream) {
  Checked checked(group, splits, false, stream);
  Signature signature = signature_of(
      concat("reduce_scatter (", check_reduction(reduction, checked.splits), ")"), checked.splits);
  group.enqueue(stream, std::move(signature), std::move(checked.outputs),
                [all = std::move(checked.splits), reduction](Channel& channel) {
                  reduce_to_owners(channel, all, {reduction});
                });
}

void all_reduce(const Group& group, std::span<const ht_tensor> tensors, ht_reduction reduction,
                Stream& stream) {
  std::vector<Split> splits;
  std::vector<Bytes> outputs;
  check_each(tensors, "tensors", [&](const ht_tensor& tensor) {
    const View view = dense_tensor(&tensor, "tensor", stream);
    splits.push_back(Split::in_place(view.dtype, view.data,
                                     Partition::even(view.elements(), group.size()), group.rank()));
    outputs.push_back(bytes_of(view));
  });
  if (splits.size() > 1) require_apart(outputs, {}, "tensors");
  Signature signature =
      signature_of(concat("all_reduce (", check_reduction(reduction, splits), ")"), splits);
  group.enqueue(stream, std::move(signature), std::move(outputs),
                [all = std::move(splits), reduction](Channel& channel) {
                  reduce_to_owners(channel, all, {.kind = reduction, .to_all = true});
                });
}

void broadcast(const Group& group, const ht_tensor* tensor, int32_t root, Stream& stream) {
  const View view = dense_tensor(tensor, "tensor", stream);
  require_range("root", root, 0, group.size() - 1);
  Split split{view.dtype, view.data, view.data};
  for (int rank = 0; rank < group.size(); ++rank)
    split.partition.add_part(rank == root ? view.elements() : 0);
  // The root's tensor may be its only copy of a model, and it is right whatever happens.
  std::vector<Bytes> outputs(group.rank() == root ? 0 : 1, bytes_of(view));
  group.enqueue(stream,
                signature_of(concat("broadcast from rank ", group.job_rank(root)), {&split, 1}),
                std::move(outputs), [split](Channel& channel) {
                  gather_parts(channel, {&split, 1});
                });
}

void all_to_all(const Group& group, const ht_tensor* x, const int64_t* send_counts,
                const ht_tensor* y, const int64_t* receive_counts, Stream& stream) {
  const View from = dense_tensor(x, "x", stream);
  const View to = dense_tensor(y, "y", stream);
  require_same_dtype(to, from);
  if (overlap(bytes_of(from), bytes_of(to))) refuse("y overlaps x; give it memory of its own");
  const auto pieces = [&](const View& view, const int64_t* counts, const char* name) {
    if (counts == nullptr && view.elements() % group.size() != 0)
      refuse(view.name, " has ", view.elements(), " elements, which do not make ", group.size(),
             " equal pieces; pass ", name);
    return Split{view.dtype, view.data, nullptr, partition_of(view, counts, name, group.size())};
  };
  const Split sent = pieces(from, send_counts, "send_counts");
  const Split received = pieces(to, receive_counts, "receive_counts");
  const int rank = group.rank();
  if (sent.partition[rank].count != received.partition[rank].count)
    refuse("rank ", rank, " sends itself ", sent.partition[rank].count, " elements, but expects ",
           received.partition[rank].count);

  Signature signature{concat("all_to_all of ", name_of(from.dtype))};
  for (int peer = 0; peer < group.size(); ++peer) {
    signature.sent.push_back(std::ssize(sent.place_of(peer)));
    signature.expected.push_back(std::ssize(received.place_of(peer)));
  }
  group.enqueue(stream, std::move(signature), {bytes_of(to)}, [=](Channel& channel) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer == rank) continue;
      channel.send(peer, sent.place_of(peer));
      channel.receive(peer, received.place_of(peer));
    }
    channel.exchange();
    channel.copy(sent.place_of(rank), received.place_of(rank).data());
  });
}

void barrier(const Group& group, Stream& stream) {
  group.enqueue(stream, Signature{"barrier"}, {}, [](Channel&) {});
}

void send_receive(const Group& group, std::span<const ht_message> messages, Stream& stream) {
  Traffic traffic;
  std::vector<Bytes> inputs, outputs;
  // By the two ends, in the job's numbers, which both ranks word alike.
  std::map<std::pair<int64_t, int64_t>, std::string> contents_by_way;
  check_each(messages, "messages", [&](const ht_message& message) {
    const View view = dense_tensor(message.tensor, "tensor", stream);
    require_range("the other rank", message.peer, 0, group.size() - 1);
    if (message.peer == group.rank())
      refuse("the other rank is ", message.peer, ", which is this one; use ht_copy");
    const bool receives = message.receives != 0;
    (receives ? traffic.receives : traffic.sends).push_back({message.peer, bytes_of(view)});
    (receives ? outputs : inputs).push_back(bytes_of(view));
    const int64_t own = group.job_rank(group.rank()), other = group.job_rank(message.peer);
    std::string& text = contents_by_way[receives ? std::pair(other, own) : std::pair(own, other)];
    text += concat(text.empty() ? "" : ", ", contents(view.elements(), view.dtype));
  });
  require_apart(outputs, inputs, "messages");

  std::map<std::vector<int64_t>, std::string> labels;
  for (const auto& [way, text] : contents_by_way) {
    std::string& label = labels[{std::min(way.first, way.second), std::max(way.first, way.second)}];
    label += concat(label.empty() ? "a transfer" : " and", " from rank ", way.first, " to rank ",
                    way.second, " of ", text);
  }
  std::vector<Meeting> meetings;
  meetings.reserve(labels.size());
  for (const auto& [pair, label] : labels)
    meetings.push_back(
        {std::make_shared<Party>(pair, group.party().name, group.party().late_seconds), {label}});
  group.enqueue(stream, std::move(meetings), std::move(outputs),
                [traffic](Channel& channel) { channel.exchange(traffic); });
}

}  // namespace ht
