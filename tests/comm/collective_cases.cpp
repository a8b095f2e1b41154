#include "tests/comm/collective_cases.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

int64_t total(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

// Of an array or a tensor.
template <class Whole>
Whole part_of(const Whole& whole, const Counts& counts, int rank) {
  return whole.sliced(0, total({counts.begin(), counts.begin() + rank}), counts[rank]);
}

const int64_t* null_if_even(const Counts& counts) {
  const auto size = static_cast<int>(counts.size());
  return counts == even_counts(total(counts), size) ? nullptr : counts.data();
}

const int64_t* null_if_equal(const Counts& counts) {
  return counts == Counts(counts.size(), counts[0]) ? nullptr : counts.data();
}

// In rank order. Floats are worked in fp32 and rounded once, and bytes wrap.
Array reduced(const std::vector<Array>& by_rank, ht_reduction reduction) {
  Array result = by_rank[0];
  const bool is_float = unit_roundoff(result.dtype) > 0;
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    for (int64_t i = 0; i < result.size(); ++i) {
      double& so_far = result(i);
      const double next = by_rank[rank](i);
      so_far = reduction == HT_REDUCE_MAX       ? std::max(so_far, next)
               : reduction == HT_REDUCE_MIN     ? std::min(so_far, next)
               : reduction == HT_REDUCE_PRODUCT ? so_far * next
                                                : so_far + next;
      if (is_float) so_far = static_cast<float>(so_far);
      if (result.dtype == HT_UINT8) so_far = std::fmod(so_far, 256);
      if (result.dtype == HT_BOOL) so_far = so_far != 0 ? 1 : 0;
    }
  }
  if (reduction == HT_REDUCE_MEAN)
    for (double& sum : result.values)
      sum = static_cast<float>(sum) / static_cast<float>(by_rank.size());
  return result.rounded(result.dtype);
}

}  // namespace

Counts even_counts(int64_t total, int size) {
  Counts counts(size, total / size);
  for (int rank = 0; rank < total % size; ++rank) ++counts[rank];
  return counts;
}

Array CollectiveCases::draw(ht_dtype dtype, int64_t elements) {
  if (unit_roundoff(dtype) > 0) return random_.normal({elements}, dtype);
  Array whole_numbers({elements});
  for (double& value : whole_numbers.values)
    value = random_.between(0, dtype == HT_BOOL ? 1 : UINT8_MAX);
  return whole_numbers.rounded(dtype);
}

std::vector<Array> CollectiveCases::draw_for_each_rank(ht_dtype dtype, int64_t elements) {
  std::vector<Array> arrays(size_);
  for (Array& array : arrays) array = draw(dtype, elements);
  return arrays;
}

CollectiveCase& CollectiveCases::add(const char* collective, ht_dtype dtype,
                                     const std::string& sizes) {
  CollectiveCase& added =
      cases_.emplace_back(CollectiveCase{"case " + std::to_string(cases_.size()) + ", " +
                                         collective + " of " + sizes + " " + dtype_name(dtype)});
  added.expected.resize(size_);
  return added;
}

Tensor CollectiveCases::output(int rank, const Array& result) {
  const Layout layout = random_.coin() ? Layout::dense : Layout::misaligned;
  return cases_.back().expected[rank].emplace_back(Tensor::like(result, layout), result).first;
}

Tensor CollectiveCases::updated(int rank, const Array& values, const Array& result) {
  Tensor tensor = output(rank, result);
  tensor.write(values);
  return tensor;
}

Tensor CollectiveCases::input(int rank, const Array& values) {
  return updated(rank, values, values);
}

void CollectiveCases::call_on_splits(SplitCall call, ht_reduction reduction) {
  CollectiveCase& latest = cases_.back();
  latest.split_call = call;
  latest.reduction = reduction;
  latest.call = [=, all = latest.tensors](const Rank& rank, ht_stream* stream) {
    std::vector<ht_split> splits;
    std::vector<ht_tensor> wholes;
    for (const CollectiveCase::Tensors& each : all) {
      wholes.push_back(each.wholes[rank.index].view());
      if (call != SplitCall::all_reduce)
        splits.push_back(
            {each.wholes[rank.index], each.parts[rank.index], null_if_even(each.counts)});
    }
    const auto count = static_cast<int32_t>(all.size());
    if (call == SplitCall::all_reduce)
      return count == 1 ? ht_all_reduce(rank, wholes.data(), reduction, stream)
                        : ht_all_reduce_many(rank, wholes.data(), count, reduction, stream);
    const auto [whole, part, counts] = splits[0];
    if (call == SplitCall::all_gather)
      return count == 1 ? ht_all_gather(rank, part, whole, counts, stream)
                        : ht_all_gather_many(rank, splits.data(), count, stream);
    return count == 1 ? ht_reduce_scatter(rank, whole, part, counts, reduction, stream)
                      : ht_reduce_scatter_many(rank, splits.data(), count, reduction, stream);
  };
}

void CollectiveCases::merge_latest(size_t count) {
  for (; count > 1; --count) {
    const CollectiveCase last = cases_.back();
    cases_.pop_back();
    CollectiveCase& merged = cases_.back();
    merged.name += " with " + last.name;
    std::ranges::copy(last.tensors, std::back_inserter(merged.tensors));
    for (int rank = 0; rank < size_; ++rank)
      std::ranges::copy(last.expected[rank], std::back_inserter(merged.expected[rank]));
  }
  call_on_splits(latest().split_call, latest().reduction);
}

void CollectiveCases::all_gather(ht_dtype dtype, const Counts& counts, bool in_place) {
  auto& made = add("all_gather", dtype, to_string(counts)).tensors.emplace_back();
  made.counts = counts;
  const Array whole = draw(dtype, total(counts));
  for (int rank = 0; rank < size_; ++rank) {
    const Array part = part_of(whole, counts, rank);
    made.wholes.push_back(output(rank, whole));
    made.parts.push_back(in_place ? part_of(made.wholes[rank], counts, rank) : output(rank, part));
    made.parts[rank].write(part);
  }
  call_on_splits(SplitCall::all_gather, HT_REDUCE_SUM);
}

void CollectiveCases::reduce_scatter(ht_dtype dtype, const Counts& counts, ht_reduction reduction,
                                     bool in_place) {
  CollectiveCase& added = add("reduce_scatter", dtype, to_string(counts));
  auto& made = added.tensors.emplace_back();
  made.counts = counts;
  const std::vector<Array> values = draw_for_each_rank(dtype, total(counts));
  const Array result = reduced(values, reduction);
  for (int rank = 0; rank < size_; ++rank) {
    const Array part = part_of(result, counts, rank);
    made.wholes.push_back(in_place ? Tensor(values[rank]) : input(rank, values[rank]));
    made.parts.push_back(in_place ? part_of(made.wholes[rank], counts, rank) : output(rank, part));
    if (in_place) added.expected[rank].emplace_back(made.parts[rank], part);
  }
  call_on_splits(SplitCall::reduce_scatter, reduction);
}

void CollectiveCases::all_reduce(ht_dtype dtype, int64_t elements, ht_reduction reduction) {
  auto& made = add("all_reduce", dtype, std::to_string(elements)).tensors.emplace_back();
  const std::vector<Array> values = draw_for_each_rank(dtype, elements);
  const Array result = reduced(values, reduction);
  for (int rank = 0; rank < size_; ++rank)
    made.wholes.push_back(updated(rank, values[rank], result));
  call_on_splits(SplitCall::all_reduce, reduction);
}

void CollectiveCases::broadcast(ht_dtype dtype, int64_t elements, int root) {
  CollectiveCase& added = add("broadcast", dtype, std::to_string(elements));
  const Array values = draw(dtype, elements);
  std::vector<Tensor> tensors(size_);
  for (int rank = 0; rank < size_; ++rank) tensors[rank] = output(rank, values);
  tensors[root].write(values);
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_broadcast(rank, tensors[rank.index], root, stream);
  };
}

void CollectiveCases::shift(ht_dtype dtype, const Counts& counts, int distance) {
  CollectiveCase& added = add("shift", dtype, to_string(counts));
  std::vector<Tensor> xs(size_), ys(size_);
  for (int from = 0; from < size_; ++from) {
    const Array values = draw(dtype, counts[from]);
    xs[from] = input(from, values);
    ys[(from + distance) % size_] = output((from + distance) % size_, values);
  }
  added.call = [=](const Rank& rank, ht_stream* stream) {
    const ht_message messages[] = {
        {xs[rank.index], (rank.index + distance) % rank.size, 0},
        {ys[rank.index], (rank.index + rank.size - distance) % rank.size, 1}};
    return ht_send_receive(rank, messages, 2, stream);
  };
}

void CollectiveCases::all_to_all(ht_dtype dtype, const std::vector<Counts>& counts) {
  CollectiveCase& added = add("all_to_all", dtype, testing::PrintToString(counts));
  std::vector<Tensor> xs, ys;
  std::vector<Counts> arriving(size_);
  std::vector<std::vector<double>> arrived(size_);
  for (const Counts& sent : counts) {
    const Array x = draw(dtype, total(sent));
    xs.push_back(input(static_cast<int>(xs.size()), x));
    for (int to = 0; to < size_; ++to) {
      arriving[to].push_back(sent[to]);
      std::ranges::copy(part_of(x, sent, to).values, std::back_inserter(arrived[to]));
    }
  }
  for (const std::vector<double>& y : arrived)
    ys.push_back(output(static_cast<int>(ys.size()), Array({std::ssize(y)}, y).rounded(dtype)));
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_all_to_all(rank, xs[rank.index], null_if_equal(counts[rank.index]), ys[rank.index],
                         null_if_equal(arriving[rank.index]), stream);
  };
}

void CollectiveCases::barrier() {
  add("barrier", HT_BOOL, "no").call = [](const Rank& rank, ht_stream* stream) {
    return ht_barrier(rank, stream);
  };
}

void CollectiveCases::add_random(int32_t most) {
  const auto draw_counts = [&] {
    if (random_.coin()) return even_counts(random_.between(0, most), size_);
    Counts counts(size_);
    for (int64_t& count : counts) count = random_.coin() ? 0 : random_.between(1, most);
    return counts;
  };
  const ht_dtype dtype = random_.float_dtype();
  const ht_reduction reduction = random_.between(HT_REDUCE_SUM, HT_REDUCE_MEAN);
  const bool in_place = random_.coin();
  const Counts counts = draw_counts();
  switch (random_.between(0, 7)) {
    case 0: return all_gather(dtype, counts, in_place);
    case 1: return reduce_scatter(dtype, counts, reduction, in_place);
    case 2: return all_reduce(dtype, total(counts), reduction);
    case 3: return broadcast(dtype, total(counts), random_.between(0, size_ - 1));
    case 4: return barrier();
    case 5: return size_ == 1 ? barrier() : shift(dtype, counts, random_.between(1, size_ - 1));
    case 6:
      for (int i = 0; i < 3; ++i)
        reduce_scatter(random_.float_dtype(), draw_counts(), reduction, random_.coin());
      return merge_latest(3);
    default:
      std::vector<Counts> by_sender(size_);
      std::ranges::generate(by_sender, draw_counts);
      return all_to_all(dtype, by_sender);
  }
}

void CollectiveCases::run(uint64_t shuffle_seed, int streams) const {
  run_ranks({size_, shuffle_seed}, [&](Rank& rank) {
    std::vector<Stream> own{rank.stream};
    while (std::ssize(own) < streams) own.push_back(rank.another_stream());
    Random choice(shuffle_seed * HT_MAX_GROUP_SIZE + rank.index);
    for (const CollectiveCase& next : cases_)
      check(next.call(rank, own[choice.between(0, streams - 1)]));
    rank.finish();
    for (const Stream& stream : own) stream.sync();
    for (const CollectiveCase& done : cases_) ASSERT_TRUE(done.has_gone_right(rank.index));
  });
}

testing::AssertionResult CollectiveCase::has_gone_right(int rank) const {
  for (const auto& [tensor, values] : expected[rank])
    if (testing::AssertionResult same = has_same_bits(tensor.read(), values); !same)
      return same << " in " << name;
  return testing::AssertionSuccess();
}

}  // namespace ht::test
