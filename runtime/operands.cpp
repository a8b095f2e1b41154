#include "runtime/operands.hpp"

#include <algorithm>
#include <cstdlib>

#include "runtime/error.hpp"

namespace ht {
namespace {

// Far past any real tensor, and small enough that kernels' offset arithmetic cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

std::string device_name(ht_device device) {
  if (device.type == HT_DEVICE_CPU || device.type == HT_DEVICE_CUDA_HOST) return "the CPU";
  if (device.type == HT_DEVICE_CUDA) return concat("cuda:", device.index);
  return concat("device type ", device.type);
}

void check_extents(const View& view, bool has_strides) {
  double elements = 1;
  double reach = 0;
  for (int dim = 0; dim < view.rank; ++dim) {
    if (view.shape[dim] < 0)
      refuse(view.name, " is ", view.dims(), ", but sizes cannot be negative");
    const auto size = static_cast<double>(std::max<int64_t>(view.shape[dim], 1));
    elements *= size;
    if (has_strides) reach += (size - 1) * std::abs(static_cast<double>(view.strides[dim]));
  }
  if (std::max(elements, reach) > static_cast<double>(kMaxElements))
    refuse(view.name, " is ", view.dims(), " and spans ", std::max(elements, reach),
           " elements, but the limit is 2^48; check its shape and strides");
}

View to_view(const ht_tensor& tensor, const char* name, ht_device device) {
  if (device.type == HT_DEVICE_CPU
          ? !is_on_host(&tensor)
          : tensor.device.type != device.type || tensor.device.index != device.index)
    refuse(name, " is on ", device_name(tensor.device), ", but the stream is on ",
           device_name(device), "; move it there, or set its device field");
  if (tensor.rank < 0 || tensor.rank > HT_MAX_RANK)
    refuse(name, " has ", tensor.rank, " dimensions, but the limit is ", int{HT_MAX_RANK});
  if (tensor.rank > 0 && tensor.shape == nullptr)
    refuse(name, " has ", tensor.rank, " dimensions, but its shape is null");

  View view{.name = name, .dtype = static_cast<DType>(tensor.dtype), .rank = tensor.rank};
  if (name_of(view.dtype) == nullptr)
    fail(HT_UNSUPPORTED, name, " has dtype code ", tensor.dtype,
         ", which is none of those in tensor.h; convert it");
  if (tensor.data != nullptr) view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  std::copy_n(tensor.shape, view.rank, view.shape.begin());
  if (tensor.strides != nullptr) std::copy_n(tensor.strides, view.rank, view.strides.begin());
  check_extents(view, tensor.strides != nullptr);

  // A dimension of size 1 has no meaningful stride: give it the dense one, so that no kernel
  // reads a layout into whatever the caller left there.
  const View dense = View::dense(nullptr, view.dtype, view.dims());
  for (int dim = 0; dim < view.rank; ++dim)
    if (tensor.strides == nullptr || view.shape[dim] <= 1) view.strides[dim] = dense.strides[dim];
  return view;
}

struct Footprint {
  uintptr_t low, high;  // the bytes from low up to high hold every element
  bool is_solid;        // and no byte between them is skipped
  bool repeats;         // two indices certainly share an element
};

Footprint footprint(const View& view) {
  const int64_t size = size_of(view.dtype);
  int64_t low = 0;
  int64_t high = 1;
  int64_t distinct = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t reach = (view.shape[dim] - 1) * view.strides[dim];
    (reach < 0 ? low : high) += reach;
    if (reach != 0) distinct *= view.shape[dim];
  }
  const auto base = reinterpret_cast<uintptr_t>(view.data);
  return {base + low * size, base + high * size, distinct >= high - low,
          distinct < view.elements() || distinct > high - low};
}

bool same_view(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rank == b.rank && a.shape == b.shape &&
         a.strides == b.strides;
}

// Views with gaps may interleave, as the slices of a packed qkv do, so only an overlap that is
// certain counts.
bool certainly_overlap(const View& a, const View& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  const Footprint first = footprint(a);
  const Footprint second = footprint(b);
  const auto holds_an_end = [](const Footprint& outer, const Footprint& inner) {
    return outer.is_solid && ((inner.low >= outer.low && inner.low < outer.high) ||
                              (inner.high > outer.low && inner.high <= outer.high));
  };
  return a.data == b.data || holds_an_end(first, second) || holds_an_end(second, first);
}

void check_pointer(const View& view) {
  if (view.elements() == 0) return;
  if (view.data == nullptr) refuse(view.name, " is ", view.dims(), ", but its data is null");
  if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0)
    refuse(view.name, " is ", name_of(view.dtype), ", but its address is not a multiple of ",
           size_of(view.dtype), " bytes; copy it to aligned memory");
}

}  // namespace

bool is_on_host(const ht_tensor* tensor) {
  return tensor != nullptr &&
         (tensor->device.type == HT_DEVICE_CPU || tensor->device.type == HT_DEVICE_CUDA_HOST);
}

View Operands::optional_input(const ht_tensor* tensor, const char* name) {
  if (tensor == nullptr) return {};
  ht_tensor placed = *tensor;
  if (addresses_) {
    const auto index = reinterpret_cast<uintptr_t>(tensor->data);
    if (index >= addresses_->size())
      refuse(name, "'s data is ", index,
             ", but in a sequence it must be an index below address_count, ", addresses_->size());
    placed.data = (*addresses_)[index];
  }
  entries_.push_back({to_view(placed, name, device_), false, {}});
  return entries_.back().view;
}

View Operands::input(const ht_tensor* tensor, const char* name) {
  if (tensor == nullptr) refuse(name, " is null, but it is required");
  return optional_input(tensor, name);
}

View Operands::output(const ht_tensor* tensor, const char* name,
                      std::initializer_list<View> may_be) {
  const View view = input(tensor, name);
  entries_.back().is_output = true;
  for (const View& other : may_be) entries_.back().may_be.push_back(other.name);
  return view;
}

View Operands::optional_output(const ht_tensor* tensor, const char* name,
                               std::initializer_list<View> may_be) {
  return tensor == nullptr ? View{} : output(tensor, name, may_be);
}

void Operands::check_memory(ht_workspace workspace) const {
  const View scratch =
      View::dense(workspace.data, DType::u8,
                  {static_cast<int64_t>(std::min<size_t>(workspace.bytes, kMaxElements))});
  for (const Entry& entry : entries_) {
    check_pointer(entry.view);
    if (certainly_overlap(entry.view, scratch))
      refuse(entry.view.name, " overlaps the workspace; give the workspace memory of its own");
  }
  for (const Entry& entry : entries_) {
    const View& out = entry.view;
    if (!entry.is_output || out.elements() == 0) continue;
    if (footprint(out).repeats)
      refuse("the output ", out.name, " is ", out.dims(), " with strides ",
             Shape(out.strides.data(), out.dims().size()),
             ", so its elements share memory; give each a place of its own");
    for (const Entry& other : entries_) {
      if (&other == &entry || !certainly_overlap(out, other.view)) continue;
      const bool allowed = std::ranges::count(entry.may_be, other.view.name) > 0;
      if (!allowed || !same_view(out, other.view))
        refuse("the output ", out.name, " overlaps ", other.view.name,
               allowed ? "; make them the very same view, or keep them apart"
                       : "; give it memory of its own");
    }
  }
}

void require_rank(const View& view, int rank, std::string_view layout) {
  if (view && view.rank != rank)
    refuse(view.name, " is ", view.dims(), ", but needs ", rank, " dimensions, ", layout);
}

void require_shape(const View& view, std::initializer_list<int64_t> shape,
                   std::string_view layout) {
  if (view && !std::ranges::equal(view.dims(), shape))
    refuse(view.name, " is ", view.dims(), ", but must be ", layout, " = ",
           Shape(shape.begin(), shape.size()));
}

void require_same_shape(const View& view, const View& model) {
  if (view && !std::ranges::equal(view.dims(), model.dims()))
    refuse(view.name, " is ", view.dims(), ", but must have the shape of ", model.name, ", ",
           model.dims());
}

void require_float(const View& view) {
  if (view && !is_float(view.dtype))
    refuse(view.name, " is ", name_of(view.dtype), ", but must be fp32, bf16 or fp16; convert it");
}

void require_dtype(const View& view, DType dtype) {
  if (view && view.dtype != dtype)
    refuse(view.name, " is ", name_of(view.dtype), ", but must be ", name_of(dtype),
           "; convert it");
}

void require_same_dtype(const View& view, const View& model) {
  if (view && view.dtype != model.dtype)
    refuse(view.name, " is ", name_of(view.dtype), ", but must have the dtype of ", model.name,
           ", ", name_of(model.dtype), "; convert one of them");
}

void require_same_dtype_or_f32(const View& view, const View& model) {
  if (view && view.dtype != model.dtype && view.dtype != DType::f32)
    refuse(view.name, " is ", name_of(view.dtype), ", but must be fp32 or have the dtype of ",
           model.name, ", ", name_of(model.dtype), "; convert it");
}

void require_scalar(const View& view, DType dtype) {
  require_dtype(view, dtype);
  if (view && view.elements() != 1)
    refuse(view.name, " is ", view.dims(), ", but must have exactly one element");
}

void require_dense(const View& view) {
  if (view && !view.is_dense())
    refuse(view.name, " is ", view.dims(), " with strides ",
           Shape(view.strides.data(), view.dims().size()),
           ", but must be dense; copy it with ht_copy first");
}

}  // namespace ht
