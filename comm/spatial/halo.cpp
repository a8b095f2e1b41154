#include "comm/spatial/halo.hpp"

#include <map>
#include <set>

namespace ht {
namespace {

Range overlap(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(0, std::min(a.end(), b.end()) - first)};
}

// A view, and where it lies in the whole.
struct Placed {
  View view;
  int dim;
  Range range;

  View cut(Range some) const { return view.sliced(dim, some.first - range.first, some.count); }
};

Signature signature_of(const Pipeline& pipeline, const Reach& reach, const char* pass, View part) {
  part.shape[reach.dim] = pipeline.parts().total();
  Signature signature{concat(reach.what, pass, " along dimension ", reach.dim, " of ", part.dims(),
                             " ", name_of(part.dtype)),
                      pipeline.parts().digest()};
  for (const Range wanted : reach.wanted)
    signature.digest = add_to_digest(add_to_digest(signature.digest, wanted.first), wanted.count);
  return signature;
}

// One exchange of slices, which travel dense.
class Shipment {
 public:
  explicit Shipment(Pipeline& pipeline) : pipeline_(pipeline) {}

  void send(int peer, const Placed& source, Range some) {
    if (some.count == 0) return;
    View& packed = packed_[{some.first, some.count}];  // once, for all who want the same
    if (const View slices = source.cut(some); !packed) {
      packed = slices.is_dense() ? slices : pipeline_.scratch(slices.dtype, slices.dims());
      if (!slices.is_dense()) pipeline_.copy(slices, packed);
    }
    traffic_.sends.push_back({peer, bytes_of(packed)});
  }

  void receive(int peer, const View& dense) {
    traffic_.receives.push_back({peer, bytes_of(dense)});
    outputs_.push_back(bytes_of(dense));
  }

  void dispatch(Signature signature) {
    pipeline_.collective(std::move(signature), outputs_,
                         [traffic = traffic_](Channel& channel) { channel.exchange(traffic); });
  }

 private:
  Pipeline& pipeline_;
  std::map<std::pair<int64_t, int64_t>, View> packed_;
  Traffic traffic_;
  std::vector<Bytes> outputs_;
};

// In order and in fp32, rounded once.
void add_up(Pipeline& pipeline, std::vector<View> terms, const View& sum) {
  constexpr ptrdiff_t kMostTerms = kMaxGpuElementwiseInputs;
  if (terms.empty()) return pipeline.clear(sum);
  const View so_far =
      std::ssize(terms) > kMostTerms ? pipeline.scratch(DType::f32, sum.dims()) : View{};
  while (std::ssize(terms) > kMostTerms) {
    pipeline.map(Formula::sum, {terms.begin(), terms.begin() + kMostTerms}, so_far);
    terms.erase(terms.begin() + 1, terms.begin() + kMostTerms);
    terms.front() = so_far;
  }
  pipeline.map(Formula::sum, std::move(terms), sum);
}

// What both passes of a plain halo exchange work out.
struct Halo {
  Reach reach;
  Placed padded;  // its range may pass the ends of the whole

  Halo(const ht_halo_args& args, const Pipeline& pipeline, const View& part, const View& given)
      : reach{"halo_exchange", args.dim} {
    constexpr int64_t kWidest = int64_t{1} << 40;
    require_range("dim", args.dim, 0, part.rank - 1);
    require_range("before", args.before, 0, kWidest);
    require_range("after", args.after, 0, kWidest);
    pipeline.require_own_part(part, args.dim);
    const Partition& parts = pipeline.parts();
    const auto with_halo = [&](Range own) {
      return Range{own.first - args.before, args.before + own.count + args.after};
    };
    for (int rank = 0; rank < parts.size(); ++rank)
      reach.wanted.push_back(overlap(with_halo(parts[rank]), {0, parts.total()}));
    padded = {
        given, args.dim,
        args.zero_pads != 0 ? with_halo(pipeline.own()) : reach.wanted[pipeline.group().rank()]};
    View expected = part;
    expected.name = "part with its halos";
    expected.shape[args.dim] = padded.range.count;
    require_same_shape(given, expected);
    require_same_dtype(given, part);
  }
};

}  // namespace

Reach reach_everything(const Pipeline& pipeline, const char* what, int dim) {
  return {what, dim, std::vector<Range>(pipeline.group().size(), {0, pipeline.parts().total()})};
}

void widen(Pipeline& pipeline, const Reach& reach, const View& part, const View& wide) {
  const int rank = pipeline.group().rank();
  const Placed source{part, reach.dim, pipeline.own()}, target{wide, reach.dim, reach.wanted[rank]};
  Shipment shipment(pipeline);
  std::vector<std::pair<View, View>> copies;
  for (int peer = 0; peer < pipeline.group().size(); ++peer) {
    if (peer != rank) shipment.send(peer, source, overlap(source.range, reach.wanted[peer]));
    const Range theirs = overlap(pipeline.parts()[peer], target.range);
    if (theirs.count == 0) continue;
    const View place = target.cut(theirs);
    const View from = peer == rank       ? source.cut(theirs)
                      : place.is_dense() ? place
                                         : pipeline.scratch(place.dtype, place.dims());
    if (peer != rank) shipment.receive(peer, from);
    if (peer == rank ? from.data != place.data || from.strides != place.strides : !place.is_dense())
      copies.emplace_back(from, place);
  }
  shipment.dispatch(signature_of(pipeline, reach, "", part));
  for (const auto& [from, to] : copies) pipeline.copy(from, to);
}

void narrow_sum(Pipeline& pipeline, const Reach& reach, const View& wide, const View& residual,
                const View& part) {
  const int rank = pipeline.group().rank();
  const Placed source{wide, reach.dim, reach.wanted[rank]}, target{part, reach.dim, pipeline.own()};
  Shipment shipment(pipeline);
  std::vector<Placed> terms;
  if (residual) terms.push_back({residual, reach.dim, target.range});
  std::set<int64_t> cuts{target.range.first, target.range.end()};
  for (int peer = 0; peer < pipeline.group().size(); ++peer) {
    if (peer != rank) shipment.send(peer, source, overlap(source.range, pipeline.parts()[peer]));
    const Range theirs = overlap(reach.wanted[peer], target.range);
    if (theirs.count == 0) continue;
    const View term =
        peer == rank ? source.cut(theirs) : pipeline.scratch_like(part, reach.dim, theirs.count);
    if (peer != rank) shipment.receive(peer, term);
    terms.push_back({term, reach.dim, theirs});
    cuts.insert({theirs.first, theirs.end()});
  }
  shipment.dispatch(signature_of(pipeline, reach, "'s backward", part));

  // Between two cuts, the same ranks have a term.
  for (auto cut = cuts.begin(); std::next(cut) != cuts.end(); ++cut) {
    const Range stretch{*cut, *std::next(cut) - *cut};
    std::vector<View> present;
    for (const Placed& term : terms)
      if (overlap(term.range, stretch).count > 0) present.push_back(term.cut(stretch));
    add_up(pipeline, std::move(present), target.cut(stretch));
  }
}

void halo_forward(const ht_halo_args& args, Pipeline& pipeline) {
  const View part = pipeline.operands().input(args.part, "part");
  const auto [reach, padded] =
      Halo(args, pipeline, part, pipeline.operands().output(args.padded, "padded"));
  const Range inside = reach.wanted[pipeline.group().rank()];
  pipeline.clear(padded.cut({padded.range.first, inside.first - padded.range.first}));
  pipeline.clear(padded.cut({inside.end(), padded.range.end() - inside.end()}));
  widen(pipeline, reach, part, padded.cut(inside));
}

void halo_backward(const ht_halo_args& args, Pipeline& pipeline) {
  const View part = pipeline.operands().output(args.part, "part");
  require_float(part);
  const auto [reach, padded] =
      Halo(args, pipeline, part, pipeline.operands().input(args.padded, "padded"));
  narrow_sum(pipeline, reach, padded.cut(reach.wanted[pipeline.group().rank()]), {}, part);
}

}  // namespace ht
