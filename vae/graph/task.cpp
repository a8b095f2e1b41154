#include "vae/graph/task.hpp"

#include "runtime/error.hpp"

namespace ht::vae {

Workbench::Workbench(const Graph& graph, const Tiling& tiling, const Bindings& bindings,
                     const Stream& stream, Stream* queue, std::span<std::byte> scratch)
    : graph_(graph),
      tiling_(tiling),
      bindings_(bindings),
      stream_(stream),
      queue_(queue),
      scratch_(scratch) {}

int64_t Workbench::compute(Value value, int64_t sample, Band band, const View& y, Finder finder) {
  find_ = std::move(finder);
  sample_ = sample;
  used_ = most_used_ = 0;
  run(value, band, y);
  return most_used_;
}

void Workbench::run(Value value, Band band, const View& y) {
  const int64_t before = used_;
  Task task(*this, value, band);
  graph_[value].op->run(task, y);
  used_ = before;
}

std::byte* Workbench::reserve(int64_t bytes) {
  std::byte* start = scratch_.data() + used_;
  used_ += round_up(bytes, kTileAlignment);
  most_used_ = std::max(most_used_, used_);
  if (queue_ != nullptr && used_ > std::ssize(scratch_))
    fail(HT_INTERNAL, "a band needs ", used_, " bytes of scratch memory, but the plan has ",
         scratch_.size());
  return start;
}

Task::Task(Workbench& bench, Value value, Band band)
    : bench_(bench),
      value_(value),
      band_(band),
      needs_(bench.graph_.needs(value, band, bench.stream_)) {}

View Task::read(size_t need, const View& spare) {
  if (need >= needs_.size()) return {};
  const Node& node = bench_.graph_[source(need)];
  const Band wanted = needs_[need].band;
  if (node.role == Role::pooled ||
      (node.role == Role::tiled &&
       bench_.tiling_.of(node).first_piece(wanted.rows).rows.count == wanted.rows.count))
    return bench_.find_(source(need), wanted);
  const View to = spare && spare.dtype == node.extent.dtype
                      ? spare
                      : band_view(bench_.reserve(wanted.rows.count * node.extent.row_bytes()),
                                  node.extent, wanted.rows.count);
  read_into(need, to);
  return to;
}

void Task::read_into(size_t need, const View& to) {
  const Value value = source(need);
  const Node& node = bench_.graph_[value];
  if (to.dtype != node.extent.dtype) return copy(read(need), to);
  const Band wanted = needs_[need].band;
  bench_.tiling_.of(node).for_each_piece(wanted.rows, [&](const Level::Piece& piece) {
    const View part = to.sliced(1, piece.rows.first - wanted.rows.first, piece.rows.count);
    const Band band{wanted.frame, piece.rows};
    node.role == Role::inlined ? bench_.run(value, band, part)
                               : copy(bench_.find_(value, band), part);
  });
}

View Task::scratch(DType dtype, Shape shape) {
  View view = View::dense(nullptr, dtype, shape);
  view.data = bench_.reserve(view.elements() * size_of(dtype));
  return view;
}

void Task::queue(Plan plan) {
  const int64_t before = bench_.used_;
  std::byte* workspace = bench_.reserve(static_cast<int64_t>(plan.workspace_bytes()));
  bench_.used_ = before;
  if (rehearses()) return;
  for (const Choice& choice : plan.choices()) stream().tuning().report(choice);
  bench_.queue_->launch([plan = std::move(plan), workspace] { plan.run(workspace); });
}

void Task::map(Formula formula, std::vector<View> inputs, const View& output, float low,
               float high) {
  if (rehearses() || output.elements() == 0) return;  // these take no workspace
  for (View& input : inputs) input = input.broadcast_to(output.dims(), "a band");
  launch(Elementwise{formula, std::move(inputs), output, low, high});
}

}  // namespace ht::vae
