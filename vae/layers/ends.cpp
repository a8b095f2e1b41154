#include "vae/layers/ends.hpp"

#include "kernels/reduce/reduce.hpp"

namespace ht::vae {
namespace {

View channel_of(const View& band, int64_t channel) { return band.sliced(3, channel, 1); }

View first_rows(const View& end) { return end.sliced(2, 0, std::min<int64_t>(end.shape[2], 2)); }

// Copies between a band on the device and its place in the caller's tensor.
void transfer(Task& task, const End& end, const View& band, bool is_outward) {
  // A rehearsal does not know where the tensor will be, and fp32 is the widest that it can be.
  if (task.rehearses()) {
    if (task.stream().is_gpu()) task.scratch(DType::f32, band.dims());
    return;
  }
  if (!end.view) return;  // y, when backward runs forward again
  const View place = end.view.sliced(0, task.sample(), 1)
                         .sliced(1, task.band().frame, 1)
                         .squeezed(0)
                         .sliced(1, task.band().rows.first, band.shape[1]);
  if (!end.is_on_host) return is_outward ? task.copy(band, place) : task.copy(place, band);

  const int64_t runs = place.is_dense() ? 1 : band.shape[3];
  const View staged =
      runs == 1
          ? task.scratch(place.dtype, band.dims())
          : task.scratch(place.dtype, band.permuted({0, 3, 1, 2}).dims()).permuted({0, 2, 3, 1});
  if (is_outward) task.copy(band, staged);
  const auto bytes = static_cast<size_t>(band.elements() / runs * size_of(place.dtype));
  for (int64_t run = 0; run < runs; ++run) {
    std::byte *host = channel_of(place, run).data, *device = channel_of(staged, run).data;
    gpu_backend().copy(task.stream().gpu(), is_outward ? host : device, is_outward ? device : host,
                       bytes);
  }
  if (!is_outward) task.copy(staged, band);
}

}  // namespace

bool has_dense_rows(const View& end) {
  const View rows = first_rows(end).squeezed(0).sliced(0, 0, 1);
  return rows.is_dense() || channel_of(rows, 0).is_dense();
}

Value take_from(Builder& b, End Bindings::*end, const Extent& extent, Role role) {
  return b.add(role, extent, {}, {[=](Task& task, const View& y) {
                 transfer(task, task.bindings().*end, y, false);
               }});
}

void give_to(Builder& b, End Bindings::*end, Value value) {
  b.add(Role::result, b.extent(value), {value}, {[=](Task& task, const View&) {
          transfer(task, task.bindings().*end, task.read(0), true);
        }});
}

void watch(Builder& b, View Bindings::*sums, Value value, Role role) {
  b.add(role, b.extent(value), {value}, {[=](Task& task, const View&) {
          const View band = task.read(0), part = task.scratch(DType::f32, {band.shape[3]});
          task.launch(ChannelSums{band, {}, part});
          task.add_to(task.bindings().*sums, part);
        }});
}

}  // namespace ht::vae
