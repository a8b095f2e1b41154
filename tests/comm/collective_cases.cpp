#include "tests/comm/collective_cases.hpp"

#include <algorithm>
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

// In fp32, in rank order, and rounded once.
Array reduced(const std::vector<Array>& by_rank, ht_reduction reduction) {
  Array result = by_rank[0];
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    for (int64_t i = 0; i < result.size(); ++i) {
      const auto so_far = static_cast<float>(result(i));
      const auto next = static_cast<float>(by_rank[rank](i));
      result(i) = reduction == HT_SUM ? so_far + next : std::max(so_far, next);
    }
  }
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
  return cases_.emplace_back(CollectiveCase{"case " + std::to_string(cases_.size()) + ", " +
                                            collective + " of " + sizes + " " + dtype_name(dtype)});
}

Tensor CollectiveCases::output(const Array& result) {
  const Layout layout = random_.coin() ? Layout::dense : Layout::misaligned;
  return cases_.back().expected.emplace_back(Tensor::like(result, layout), result).first;
}

Tensor CollectiveCases::updated(const Array& values, const Array& result) {
  Tensor tensor = output(result);
  tensor.write(values);
  return tensor;
}

Tensor CollectiveCases::input(const Array& values) { return updated(values, values); }

void CollectiveCases::all_gather(ht_dtype dtype, const Counts& counts, bool in_place) {
  CollectiveCase& added = add("all_gather", dtype, to_string(counts));
  const Array whole = draw(dtype, total(counts));
  std::vector<Tensor> wholes, parts;
  for (int rank = 0; rank < size_; ++rank) {
    const Array part = part_of(whole, counts, rank);
    wholes.push_back(output(whole));
    parts.push_back(in_place ? part_of(wholes[rank], counts, rank) : output(part));
    parts[rank].write(part);
  }
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_all_gather(rank, parts[rank.index], wholes[rank.index], null_if_even(counts), stream);
  };
}

void CollectiveCases::reduce_scatter(ht_dtype dtype, const Counts& counts, ht_reduction reduction,
                                     bool in_place) {
  CollectiveCase& added = add("reduce_scatter", dtype, to_string(counts));
  const std::vector<Array> values = draw_for_each_rank(dtype, total(counts));
  const Array result = reduced(values, reduction);
  std::vector<Tensor> wholes, parts;
  for (int rank = 0; rank < size_; ++rank) {
    const Array part = part_of(result, counts, rank);
    wholes.push_back(in_place ? Tensor(values[rank]) : input(values[rank]));
    parts.push_back(in_place ? part_of(wholes[rank], counts, rank) : output(part));
    if (in_place) added.expected.emplace_back(parts[rank], part);
  }
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_reduce_scatter(rank, wholes[rank.index], parts[rank.index], null_if_even(counts),
                             reduction, stream);
  };
}

void CollectiveCases::all_reduce(ht_dtype dtype, int64_t elements, ht_reduction reduction) {
  CollectiveCase& added = add("all_reduce", dtype, std::to_string(elements));
  const std::vector<Array> values = draw_for_each_rank(dtype, elements);
  const Array result = reduced(values, reduction);
  std::vector<Tensor> tensors;
  tensors.reserve(values.size());
  for (const Array& own : values) tensors.push_back(updated(own, result));
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_all_reduce(rank, tensors[rank.index], reduction, stream);
  };
}

void CollectiveCases::broadcast(ht_dtype dtype, int64_t elements, int root) {
  CollectiveCase& added = add("broadcast", dtype, std::to_string(elements));
  const Array values = draw(dtype, elements);
  std::vector<Tensor> tensors(size_);
  for (Tensor& tensor : tensors) tensor = output(values);
  tensors[root].write(values);
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_broadcast(rank, tensors[rank.index], root, stream);
  };
}

void CollectiveCases::all_to_all(ht_dtype dtype, const std::vector<Counts>& counts) {
  CollectiveCase& added = add("all_to_all", dtype, testing::PrintToString(counts));
  std::vector<Tensor> xs, ys;
  std::vector<Counts> arriving(size_);
  std::vector<std::vector<double>> arrived(size_);
  for (const Counts& sent : counts) {
    const Array x = draw(dtype, total(sent));
    xs.push_back(input(x));
    for (int to = 0; to < size_; ++to) {
      arriving[to].push_back(sent[to]);
      std::ranges::copy(part_of(x, sent, to).values, std::back_inserter(arrived[to]));
    }
  }
  for (const std::vector<double>& y : arrived)
    ys.push_back(output(Array({std::ssize(y)}, y).rounded(dtype)));
  added.call = [=](const Rank& rank, ht_stream* stream) {
    return ht_all_to_all(rank, xs[rank.index], null_if_equal(counts[rank.index]), ys[rank.index],
                         null_if_equal(arriving[rank.index]), stream);
  };
}

void CollectiveCases::barrier() {
  const auto run = [](const Rank& rank, ht_stream* stream) { return ht_barrier(rank, stream); };
  cases_.push_back({"barrier", run});
}

void CollectiveCases::add_random(int32_t most) {
  const auto draw_counts = [&] {
    if (random_.coin()) return even_counts(random_.between(0, most), size_);
    Counts counts(size_);
    for (int64_t& count : counts) count = random_.coin() ? 0 : random_.between(1, most);
    return counts;
  };
  const ht_dtype dtype = random_.float_dtype();
  const ht_reduction reduction = random_.coin() ? HT_SUM : HT_MAX;
  const bool in_place = random_.coin();
  const Counts counts = draw_counts();
  switch (random_.between(0, 5)) {
    case 0: return all_gather(dtype, counts, in_place);
    case 1: return reduce_scatter(dtype, counts, reduction, in_place);
    case 2: return all_reduce(dtype, total(counts), reduction);
    case 3: return broadcast(dtype, total(counts), random_.between(0, size_ - 1));
    case 4: return barrier();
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
    Random choice(shuffle_seed * HT_MAX_RANKS + rank.index);
    for (const CollectiveCase& next : cases_)
      check(next.call(rank, own[choice.between(0, streams - 1)]));
    rank.finish();
    for (const Stream& stream : own) stream.sync();
  });
  for (const CollectiveCase& done : cases_)
    for (const auto& [tensor, values] : done.expected)
      ASSERT_TRUE(has_same_bits(tensor.read(), values))
          << done.name << ", on " << size_ << " ranks with shuffle seed " << shuffle_seed;
}

}  // namespace ht::test
