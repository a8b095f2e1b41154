// Stages a correlation for Hopper's kernel, lists its taps and picks its tile.
#include "kernels/conv/correlation_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

// [D,K,R,S,C] as TMA can read it, which is forward along every dimension.
struct StagedWeights {
  View view;
  bool reversed[5] = {};
  bool filters_contiguous = false;

  StagedWeights(Launcher& on, const View& w, bool may_transpose) : view(w) {
    for (const int dim : {0, 2, 3}) {
      reversed[dim] = w.strides[dim] < 0;
      if (reversed[dim]) view = view.sliced(dim, w.shape[dim] - 1, w.shape[dim], -1);
    }
    filters_contiguous = may_transpose && !is_ready(view) && is_ready(view.transposed(1, 4));
    view = filters_contiguous ? view.transposed(1, 4) : readable(on, view);
  }

  int index(int dim, int tap) const { return reversed[dim] ? view.shape[dim] - 1 - tap : tap; }
};

template <class S>
Items cut_into_items(const Launcher& on, const View& y) {
  Items items{static_cast<int>(divide_up(y.shape[3], S::kFilters)),
              static_cast<int>(divide_up(y.shape[2], S::kColumns)),
              static_cast<int>(divide_up(y.shape[1], kTileRows))};
  const int tiles =
      narrow(divide_up(y.shape[0], S::kImages) * items.down * items.across * items.filter_tiles,
             "the tile count");
  const int last_wave = tiles % on.gpu().multiprocessors;
  const int halved = 2 * last_wave <= on.gpu().multiprocessors ? last_wave : 0;
  items.whole_items = tiles - halved;
  items.count = tiles + halved;
  return items;
}

// The busiest block's work, in columns. Half a tile costs 0.55 of a whole one.
template <class S>
double cost(const Launcher& on, const View& y) {
  const Items items = cut_into_items<S>(on, y);
  return S::kImages * S::kColumns *
         (ceil_div(items.whole_items, on.gpu().multiprocessors) +
          (items.count > items.whole_items ? 0.55 : 0));
}

// This may depend on the batch and the band, because it changes no bit.
Kernel best_tile(const Launcher& on, const View& y, bool has_nine_taps) {
  const double wide = cost<Tile1x8x32>(on, y), medium = cost<Tile2x8x16>(on, y);
  if (has_nine_taps && cost<Tile3x8x8>(on, y) < 0.9 * std::min(wide, medium))
    return Kernel::sm90_3x8x8;
  return medium < 0.9 * wide ? Kernel::sm90_2x8x16 : Kernel::sm90_1x8x32;
}

// Patch by patch, and in each by rows.
template <class L>
void list_steps(const Correlation& op, const StagedWeights& w, CorrelationArgs& args) {
  const int stride = args.stride;
  for (int parity = 0; parity < stride * stride; ++parity) {
    const int first = args.step_count;
    for (int r = parity / 2; r < op.taps_h(); r += stride)
      for (int s = parity % 2; s < op.taps_w(); s += stride)
        args.steps[args.step_count++] = {L::offset(r / stride, s / stride), false, false,
                                         static_cast<uint8_t>(w.index(2, r)),
                                         static_cast<uint8_t>(w.index(3, s))};
    args.steps[first].opens = args.steps[args.step_count - 1].closes = true;
  }
}

template <class S, class Taps>
void launch(Launcher& on, const Correlation& op, int pad_front) {
  using L = TileLayout<S, Taps>;
  const StagedWeights w(on, op.w, !S::kPixelsAreRows);
  const int stride = op.stride_h, depth = op.w.shape[0],
            channels = narrow(op.inputs(), "x's channels");
  CorrelationArgs args{};
  args.w = tensor_map(on, w.view, {{4, S::kChunk}, {1, S::kFilters}, {3}, {2}, {0}});
  args.bias = op.bias;
  args.sample_bias = op.sample_bias;
  args.items = cut_into_items<S>(on, op.y);
  args.stride = stride;
  args.pad_top = static_cast<int>(op.pad_top);
  args.pad_left = static_cast<int>(op.pad_left);
  args.depth = depth;
  args.pad_front = pad_front;
  args.first_frame_tap = w.index(0, 0);
  args.frame_tap_step = w.reversed[0] ? -1 : 1;
  args.chunks = ceil_div(channels, S::kChunk) * depth;
  args.images = static_cast<int>(op.y.shape[0]);
  args.channels = channels;
  args.filters = narrow(op.outputs(), "the filter count");
  args.has_residual = static_cast<bool>(op.residual);
  list_steps<L>(op, w, args);
  for (int half = 0; half < 2; ++half) {
    const int columns = S::kColumns >> half;
    args.x[half] = tensor_map(on, op.x,
                              {{3, S::kChunk},
                               {1, kTileRows + L::kHalo, stride},
                               {0, S::kImages},
                               {2, columns + L::kHalo, stride}});
    const auto map_output = [&](const View& y) {
      return tensor_map(on, y,
                        {{3, L::kBoxFilters}, {1, kTileRows}, {0, S::kImages}, {2, columns}});
    };
    args.y[half] = map_output(op.y);
    args.residual[half] = map_output(op.residual);
  }
  const char* kind = has_nine_taps(op) ? "conv_sm90"
                     : stride > 1      ? "conv_strided_sm90"
                                       : "conv_phase_sm90";
  const Work work = work_of(on, kind, op, S::kChunk, S::kFilters);
  with_half(op.x.dtype, [&]<class T>(T) {
    const auto kernel = w.filters_contiguous ? conv_sm90<T, S, Taps, !S::kPixelsAreRows>
                                             : conv_sm90<T, S, Taps, false>;
    on.launch(kernel, persistent_blocks(on, args.items.count), kCorrelationThreads, args,
              L::kSharedBytes);
  });
}

void correlate_staged(Launcher& on, const Correlation& op, Kernel choice, int pad_front) {
  const bool nine = has_nine_taps(op);
  if (choice == Kernel::sm90 && nine && op.outputs() > 64 &&
      op.outputs() <= Tile96Filters::kFilters)
    return launch<Tile96Filters, NineTaps>(on, op, pad_front);
  if (choice == Kernel::sm90) choice = best_tile(on, op.y, nine);
  if (choice == Kernel::sm90_3x8x8) return launch<Tile3x8x8, NineTaps>(on, op, pad_front);
  const auto with_shape = [&]<class S>(S) {
    nine ? launch<S, NineTaps>(on, op, pad_front) : launch<S, ListedTaps>(on, op, pad_front);
  };
  choice == Kernel::sm90_2x8x16 ? with_shape(Tile2x8x16{}) : with_shape(Tile1x8x32{});
}

}  // namespace

void correlate(Launcher& on, const Correlation& given, Kernel choice, int64_t pad_front) {
  require_narrow_extents(given);
  Correlation op = given;
  op.x = readable(on, given.x);
  op.residual = readable(on, given.residual);
  op.y = writable(on, given.y);
  narrow(std::abs(pad_front) + op.x.shape[0], "the padded frame count");
  correlate_staged(on, op, choice, static_cast<int>(pad_front));
  write_back(on, op.y, given.y);
}

}  // namespace ht::cuda::sm90
