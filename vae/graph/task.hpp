// What an op sees while it computes one band: its inputs, scratch memory and a way to queue
// kernels. A task is also run as a rehearsal, which queues nothing and measures the scratch memory.
#pragma once

#include "kernels/dispatch.hpp"
#include "kernels/elementwise/elementwise.hpp"
#include "vae/graph/tiling.hpp"

namespace ht::vae {

constexpr int64_t kTileAlignment = 256;

// One of the caller's tensors, as [N,T,H,W,C].
struct End {
  View view;
  bool is_on_host = false;  // while the stream is on a GPU
};

// All that a run reads or writes besides its tiles.
struct Bindings {
  End x, y, dy, dx;
  std::vector<View> weights, gradients;  // in the listed shapes
  std::vector<View> vectors;             // fp32 copies of the small weights
  View samples;                  // room for a few values of each input, for ranks to compare
  View input_sums, output_sums;  // by channel: what is not finite shows in them
};

class Workbench {
 public:
  // Returns the rows of a stored value, which lie within one tile.
  using Finder = std::function<View(Value value, Band band)>;

  // Without a stream to queue on, this rehearses.
  Workbench(const Graph& graph, const Tiling& tiling, const Bindings& bindings,
            const Stream& stream, Stream* queue, std::span<std::byte> scratch);

  // Returns the most scratch memory that it used.
  int64_t compute(Value value, int64_t sample, Band band, const View& y, Finder finder);

 private:
  friend class Task;

  void run(Value value, Band band, const View& y);
  std::byte* reserve(int64_t bytes);

  const Graph& graph_;
  const Tiling& tiling_;
  const Bindings& bindings_;
  const Stream& stream_;
  Stream* queue_;
  std::span<std::byte> scratch_;
  Finder find_;
  int64_t sample_ = 0, used_ = 0, most_used_ = 0;
};

class Task {
 public:
  Task(Workbench& bench, Value value, Band band);

  const Stream& stream() const { return bench_.stream_; }
  const Bindings& bindings() const { return bench_.bindings_; }
  bool rehearses() const { return bench_.queue_ == nullptr; }
  int64_t sample() const { return bench_.sample_; }
  Band band() const { return band_; }

  // Needs are numbered as the op's reach lists them.
  const std::vector<Need>& needs() const { return needs_; }
  // As [1,rows,W,C]; absent past the last need. It lands in `spare`, if that is given and a copy
  // has to be made anyway.
  View read(size_t need, const View& spare = {});
  void read_into(size_t need, const View& to);

  // Lasts until the op returns.
  View scratch(DType dtype, Shape shape);
  View scratch(DType dtype, std::initializer_list<int64_t> shape) {
    return scratch(dtype, Shape(shape.begin(), shape.size()));
  }

  void queue(Plan plan);
  template <class Kernel>
  void launch(Kernel kernel) {
    queue(plan_on(stream(), std::move(kernel)));
  }
  // Inputs broadcast to the output.
  void map(Formula formula, std::vector<View> inputs, const View& output, float low = 0,
           float high = 0);
  void copy(const View& from, const View& to) { map(Formula::copy, {from}, to); }
  void clear(const View& view) { map(Formula::fill, {}, view); }
  void add_to(const View& total, const View& term) { map(Formula::sum, {total, term}, total); }

 private:
  Value source(size_t need) const { return bench_.graph_[value_].inputs[needs_[need].input]; }

  Workbench& bench_;
  Value value_;
  Band band_;
  std::vector<Need> needs_;
};

inline View band_view(std::byte* data, const Extent& extent, int64_t rows) {
  return View::dense(data, extent.dtype, {1, rows, extent.columns, extent.channels});
}

}  // namespace ht::vae
