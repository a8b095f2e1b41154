// Moves values between frames and channels. This is all that knows of time: a causal 3D convolution
// is a 2D one over frames that are routed side by side. A route's gradient is the route backwards.
#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

// The input's frame, or -1 if the route does not reach this one.
int64_t source_frame(const Route& route, int64_t frame) {
  const int64_t distance = frame - route.to.first_frame, index = distance / route.to.frame_step;
  if (distance < 0 || distance % route.to.frame_step != 0 || index >= route.frames) return -1;
  return route.from.first_frame + index * route.from.frame_step;
}

View cut(const View& band, const Route& route, const Route::Side& side) {
  return band.split(3, route.runs).sliced(4, side.channels.first, side.channels.count);
}

Value add_routes(Builder& b, const Extent& extent, const std::vector<Route>& routes) {
  std::vector<Value> inputs;
  std::vector<bool> is_whole;
  for (const Route& route : routes) {
    inputs.push_back(route.input);
    is_whole.push_back(route.runs == 1 &&
                       route.from.channels.count == b.extent(route.input).channels);
  }
  const auto run = [=](Task& task, const View& y) {
    std::map<int64_t, std::vector<size_t>> needs_by_channel;
    int64_t reached = 0;
    for (size_t need = 0; need < task.needs().size(); ++need) {
      const Route& route = routes[task.needs()[need].input];
      auto& alike = needs_by_channel[route.to.channels.first];
      if (alike.empty()) reached += route.runs * route.to.channels.count;
      alike.push_back(need);
    }
    if (reached < extent.channels) task.clear(y);
    for (const auto& [channel, needs] : needs_by_channel) {
      const int first = task.needs()[needs.front()].input;
      if (needs.size() == 1 && is_whole[first]) {
        task.read_into(needs.front(), y.sliced(3, channel, routes[first].to.channels.count));
        continue;
      }
      std::vector<View> terms;
      for (const size_t need : needs) {
        const Route& route = routes[task.needs()[need].input];
        terms.push_back(cut(task.read(need), route, route.from));
      }
      task.map(Formula::sum, std::move(terms), cut(y, routes[first], routes[first].to));
    }
  };
  const auto reach = [=](Band band, const Stream&) {
    std::vector<Need> needs;
    for (int input = 0; input < std::ssize(routes); ++input)
      if (const int64_t frame = source_frame(routes[input], band.frame); frame >= 0)
        needs.push_back({input, {frame, band.rows}});
    return needs;
  };
  return b.add(Role::inlined, extent, std::move(inputs), {run, reach});
}

}  // namespace

Value route(Builder& b, Extent extent, std::vector<Route> routes) {
  const Value y = add_routes(b, extent, routes);
  b.on_backward(y, {}, [routes = std::move(routes), &b](Value dy) {
    std::map<Value, std::vector<Route>> back;
    for (const Route& each : routes)
      if (b.wants_gradient(each.input))
        back[each.input].push_back({dy, each.to, each.from, each.frames, each.runs});
    for (const auto& [x, ways] : back) b.add_gradient(x, add_routes(b, b.extent(x), ways));
  });
  return y;
}

Value concatenate(Builder& b, const std::vector<Value>& inputs) {
  if (inputs.size() == 1) return inputs.front();
  Extent extent = b.extent(inputs.front()).with_channels(0);
  std::vector<Route> routes;
  for (const Value input : inputs) {
    const int64_t count = b.extent(input).channels;
    routes.push_back(
        {input, {.channels = {0, count}}, {.channels = {extent.channels, count}}, extent.frames});
    extent.channels += count;
  }
  return route(b, extent, std::move(routes));
}

Value some_channels(Builder& b, Value x, Range channels, DType dtype) {
  const Extent extent = b.extent(x).with_channels(channels.count).with_dtype(dtype);
  return route(b, extent,
               {{x, {.channels = channels}, {.channels = {0, channels.count}}, extent.frames}});
}

}  // namespace ht::vae
