// Checks a convolution, and picks its engine.
#include "kernels/conv/layer.hpp"

#include "kernels/conv/conv.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 40;

void check_weights(const View& w, const ht_conv2d_desc& desc) {
  require_rank(w, 4, "[K,R,S,C/groups]");
  if (w.elements() == 0) refuse("weight is ", w.dims(), ", but no dimension of it may be 0");
  if (w.shape[0] % desc.groups != 0)
    refuse("weight is ", w.dims(), " ([K,R,S,C/groups]), and groups = ", desc.groups,
           " does not divide its ", w.shape[0], " output channels");
}

int64_t output_size(int64_t input, int64_t padding, int64_t taps, int64_t stride) {
  return input + padding < taps ? 0 : (input + padding - taps) / stride + 1;
}

int64_t whole_output_rows(const ht_conv2d_desc& desc, const View& w, int64_t height) {
  return output_size(height, int64_t{desc.pad_top} + desc.pad_bottom, w.shape[1], desc.stride_h);
}

// Depends on the layer and the whole image's height alone, so that every band and every batch of
// one image takes the same path.
ConvEngine choose_engine(const ht_conv2d_desc& desc, const View& w, int64_t height,
                         const Stream& stream) {
  const int64_t outputs = w.shape[0] / desc.groups;
  const int64_t inputs = w.shape[3];
  // The CPU's ring of inputs grows with the window and the stride.
  constexpr int64_t kLongest = 64;
  const bool has_room = stream.is_gpu() || std::max({w.shape[1], w.shape[2], int64_t{desc.stride_h},
                                                     int64_t{desc.stride_w}}) <= kLongest;
  if (desc.groups > 1 && outputs == 1 && inputs == 1 && has_room) return ConvEngine::depthwise;
  if (stream.is_gpu()) return ConvEngine::direct;
  const bool fits = desc.groups == 1 && desc.stride_h == 1 && desc.stride_w == 1 &&
                    w.shape[1] == 3 && w.shape[2] == 3;
  // With few channels the transforms cost more than they save.
  const bool pays =
      std::min(inputs, outputs) >= 16 && whole_output_rows(desc, w, height) >= kWinogradTile;
  return desc.algorithm == HT_CONV_AUTO && fits && pays ? ConvEngine::winograd : ConvEngine::direct;
}

void check_band(const ht_conv2d_desc& desc, const View& x, const View& w, const View& y,
                const Stream& stream) {
  require_range("x_first_row", desc.x_first_row, 0, desc.whole_height);
  const Range held{desc.x_first_row, x.shape[1]};
  if (held.end() > desc.whole_height)
    refuse("x has ", held.count, " rows from row ", held.first, ", but whole_height is ",
           desc.whole_height);
  const Range needed = needed_rows(desc, w, y.shape[1], stream);
  if (needed.count > 0 && (needed.first < held.first || needed.end() > held.end()))
    refuse("x has ", held.count, " rows from row ", held.first, ", but this band needs ",
           needed.count, " from row ", needed.first, "; ask ht_conv2d_input_rows for the halo");
}

}  // namespace

ht_conv2d_desc read_conv_desc(const ht_conv2d_desc* given) {
  ht_conv2d_desc desc = read_optional_struct(given, "desc");
  for (int32_t* field : {&desc.stride_h, &desc.stride_w, &desc.groups})
    if (*field == 0) *field = 1;
  require_range("stride_h", desc.stride_h, 1, 1024);
  require_range("stride_w", desc.stride_w, 1, 1024);
  require_range("groups", desc.groups, 1, INT32_MAX);
  require_range("pad_top", desc.pad_top, 0, INT32_MAX);
  require_range("pad_bottom", desc.pad_bottom, 0, INT32_MAX);
  require_range("pad_left", desc.pad_left, 0, INT32_MAX);
  require_range("pad_right", desc.pad_right, 0, INT32_MAX);
  require_range("algorithm", desc.algorithm, HT_CONV_AUTO, HT_CONV_DIRECT);
  require_range("input_activation", desc.input_activation, HT_ACTIVATION_NONE, HT_ACTIVATION_SILU);
  require_range("whole_height", desc.whole_height, 0, kMaxRows);
  if (desc.whole_height == 0 && (desc.x_first_row != 0 || desc.y_first_row != 0))
    refuse("x_first_row is ", desc.x_first_row, " and y_first_row is ", desc.y_first_row,
           ", but whole_height is 0; a band needs the whole input's height");
  return desc;
}

Range needed_rows(const ht_conv2d_desc& desc, const View& w, int64_t y_rows, const Stream& stream) {
  const int64_t whole = whole_output_rows(desc, w, desc.whole_height);
  require_range("y_first_row", desc.y_first_row, 0, whole);
  if (y_rows < 0 || y_rows > whole - desc.y_first_row)
    refuse("the band has ", y_rows, " output rows from row ", desc.y_first_row,
           ", but the whole output has ", whole);
  if (y_rows == 0) return {};
  const int64_t tile =
      choose_engine(desc, w, desc.whole_height, stream) == ConvEngine::winograd ? kWinogradTile : 1;
  const auto inside = [&](int64_t row) { return std::clamp<int64_t>(row, 0, desc.whole_height); };
  const int64_t first = inside(desc.y_first_row / tile * tile * desc.stride_h - desc.pad_top);
  const int64_t last_output = round_up(desc.y_first_row + y_rows, tile) - 1;
  return {first, inside(last_output * desc.stride_h - desc.pad_top + w.shape[1]) - first};
}

Correlation check_layer(const ht_conv2d_desc& desc, const View& x, const View& w, const View& y,
                        const Stream& stream) {
  require_rank(x, 4, "[N,H,W,C]");
  require_rank(y, 4, "[N,P,Q,K]");
  check_weights(w, desc);
  if (x.shape[3] % desc.groups != 0 || x.shape[3] / desc.groups != w.shape[3])
    refuse("x is ", x.dims(), " ([N,H,W,C]) and has ", x.shape[3], " channels, but weight is ",
           w.dims(), " ([K,R,S,C/groups]) and takes ", w.shape[3], " for each of ", desc.groups,
           " groups; if either is channels-first, permute its shape and strides");
  require_float(x);
  require_same_dtype(w, x);
  require_same_dtype(y, x);

  const bool is_band = desc.whole_height > 0;
  const int64_t height = is_band ? desc.whole_height : x.shape[1];
  const int64_t pad_w = int64_t{desc.pad_left} + desc.pad_right;
  const int64_t rows = whole_output_rows(desc, w, height);
  const int64_t cols = output_size(x.shape[2], pad_w, w.shape[2], desc.stride_w);
  if (rows == 0 || cols == 0)
    refuse("the kernel is ", w.shape[1], "x", w.shape[2], ", but the padded input is only ",
           height + desc.pad_top + desc.pad_bottom, "x", x.shape[2] + pad_w,
           "; add padding or use a larger input");
  require_shape(y, {x.shape[0], is_band ? y.shape[1] : rows, cols, w.shape[0]}, "[N,P,Q,K]");
  if (is_band) check_band(desc, x, w, y, stream);

  return {.engine = choose_engine(desc, w, height, stream),
          .x = x,
          .w = w.split(0, desc.groups),
          .y = y,
          .stride_h = desc.stride_h,
          .stride_w = desc.stride_w,
          .pad_top = desc.pad_top + desc.x_first_row - desc.y_first_row * desc.stride_h,
          .pad_left = desc.pad_left,
          .first_row = desc.y_first_row,
          .allows_vendor = desc.allow_vendor != 0 && !is_band};
}

void note_cpu_engine(Plan& plan, const char* op, const Correlation& layer, const Stream& stream) {
  if (stream.is_gpu() || !stream.tuning().is_watched()) return;
  constexpr const char* kEngines[][2] = {
      {"direct", "Winograd needs 3x3 of stride 1, one group, and enough channels and rows"},
      {"depthwise", "each group has one channel"},
      {"winograd", "it takes fewer products"}};
  const auto [name, reason] = kEngines[static_cast<int>(layer.engine)];
  const std::string kernel = concat(name_of(stream.cpu().isa), "-", name);
  plan.note({{op, concat("x=", layer.x.dims(), " y=", layer.y.dims()), kernel, reason, kernel}});
}

Range conv2d_input_rows(const ht_conv2d_desc* given, const ht_tensor* w, int64_t y_rows,
                        const Stream& stream) {
  const ht_conv2d_desc desc = read_conv_desc(given);
  require_range("whole_height", desc.whole_height, 1, kMaxRows);
  const View weights = Operands(stream.device()).input(w, "weight");
  check_weights(weights, desc);
  return needed_rows(desc, weights, y_rows, stream);
}

}  // namespace ht
