// PyTorch keeps a kernel's taps innermost, so that no channel runs along memory. Such a block is
// transposed whole into a relay in the cache, where the outer of its two channels does.
#include "kernels/conv/weight_blocks.hpp"

#include <optional>

#include "kernels/simd/scratch.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

enum Dim : uint8_t { kGroup, kOutputs, kRows, kColumns, kInputs };

View block_of(const View& w, WeightBlocks::Place place) {
  return w.sliced(kGroup, place.group, 1)
      .sliced(kOutputs, place.outputs.first, place.outputs.count)
      .sliced(kInputs, place.inputs.first, place.inputs.count);
}

// Reverses the taps that run backward in `like`, as they do for a data gradient.
View forward_taps(View view, const View& like) {
  for (const Dim dim : {kRows, kColumns})
    if (like.strides[dim] < 0) view = view.sliced(dim, view.shape[dim] - 1, view.shape[dim], -1);
  return view;
}

// The channel that merges with the taps, if they are innermost.
std::optional<Dim> inner_channel(const View& w) {
  const int64_t taps = w.shape[kRows] * w.shape[kColumns];
  if (taps <= 1 || std::abs(w.strides[kColumns]) != 1 ||
      std::abs(w.strides[kRows]) != w.shape[kColumns])
    return {};
  for (const Dim dim : {kInputs, kOutputs})
    if (w.strides[dim] == taps) return dim;
  return {};
}

struct Relay {
  Relay(const View& block, Dim inner, float* scratch) : view(block) {
    const Dim outer = inner == kInputs ? kOutputs : kInputs;
    const int64_t taps = block.shape[kRows] * block.shape[kColumns];
    rows = block.shape[inner] * taps;
    cols = block.shape[outer];
    const int64_t stride = round_up(cols, kMaxLanes);
    in_tensor = {forward_taps(block, block).data, block.dtype, 1, block.strides[outer]};
    in_scratch = Matrix::of_floats(scratch, stride);
    view.data = in_scratch.data;
    view.dtype = DType::f32;
    view.strides[outer] = 1;
    view.strides[kColumns] = stride;
    view.strides[kRows] = block.shape[kColumns] * stride;
    view.strides[inner] = taps * stride;
    view = forward_taps(view, block);
  }

  View view;  // the block, in the scratch
  Matrix in_tensor, in_scratch;
  int64_t rows, cols;
};

// Outputs by inputs.
Matrix tap_of(const View& block, int64_t r, int64_t s) {
  return {block.at(0, 0, r, s), block.dtype, block.strides[kOutputs], block.strides[kInputs]};
}

}  // namespace

WeightBlocks::WeightBlocks(const View& w, int64_t outputs, int64_t inputs, Cpu cpu,
                           WorkspaceLayout& layout)
    : cpu_(cpu) {
  if (!inner_channel(w)) return;
  const int64_t channels = round_up(outputs, kMaxLanes) * round_up(inputs, kMaxLanes);
  relay_ = reserve_each(layout, w.shape[kRows] * w.shape[kColumns] * channels, cpu);
}

void WeightBlocks::pack(const View& w, Place place, Packed to, std::byte* workspace,
                        int thread) const {
  const auto& tiles = simd_table<TileKernels>(cpu_);
  View block = block_of(w, place);
  if (const auto inner = inner_channel(block)) {
    const Relay relay(block, *inner, relay_.in(workspace, thread));
    tiles.copy(relay.in_tensor, relay.in_scratch, relay.rows, relay.cols);
    block = relay.view;
  }
  for (int64_t r = 0; r < w.shape[kRows]; ++r)
    for (int64_t s = 0; s < w.shape[kColumns]; ++s, to.data += to.tap_stride)
      tiles.pack(tap_of(block, r, s).transposed(), to.data, to.input_stride, place.inputs.count,
                 place.outputs.count);
}

void WeightBlocks::write(const View& sums, const View& w, Place place, std::byte* workspace,
                         int thread) const {
  const auto& tiles = simd_table<TileKernels>(cpu_);
  const View block = block_of(w, place), from = sums.widened(0);
  std::optional<Relay> relay;
  if (const auto inner = inner_channel(block); inner && relay_.copy_bytes > 0)
    relay.emplace(block, *inner, relay_.in(workspace, thread));
  for (int64_t r = 0; r < w.shape[kRows]; ++r)
    for (int64_t s = 0; s < w.shape[kColumns]; ++s)
      tiles.copy(tap_of(from, r, s), tap_of(relay ? relay->view : block, r, s), place.outputs.count,
                 place.inputs.count);
  if (relay) tiles.copy(relay->in_scratch, relay->in_tensor, relay->rows, relay->cols);
}

}  // namespace ht
