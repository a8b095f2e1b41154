#include "vae/graph/builder.hpp"

#include <ranges>

#include "vae/graph/task.hpp"

namespace ht::vae {

Weight WeightList::declare(const WeightSpec& spec) {
  const auto [entry, is_new] = by_name_.try_emplace(spec.name, specs_.size());
  if (is_new) specs_.push_back(spec);
  return entry->second;
}

Weight WeightList::find(const std::string& name) const {
  const auto entry = by_name_.find(name);
  return entry == by_name_.end() ? kNoWeight : entry->second;
}

Value Builder::add(Role role, Extent extent, std::vector<Value> inputs, Op op) {
  std::erase(inputs, kNoValue);
  const Value value = graph_.size();
  differentiable_.push_back(
      std::ranges::any_of(inputs, [&](Value input) { return wants_gradient(input); }));
  graph_.nodes.push_back(
      {role, extent, std::move(inputs), std::make_shared<Op>(std::move(op)), value});
  if (role == Role::pooled || role == Role::shared || role == Role::result)
    graph_.targets.push_back(value);
  return value;
}

Weight Builder::matrix(const std::string& name, std::vector<int64_t> shape) {
  return weights_.declare({name, std::move(shape), encodes_, false});
}

Weight Builder::vector(const std::string& name, std::vector<int64_t> shape) {
  return weights_.declare({name, std::move(shape), encodes_, true});
}

bool Builder::trains(Weight weight) const {
  return weight != kNoWeight && !trained_.empty() && trained_[weight];
}

void Builder::on_backward(Value y, std::initializer_list<Weight> weights,
                          std::function<void(Value)> step) {
  if (std::ranges::any_of(weights, [&](Weight weight) { return trains(weight); }))
    require_gradient(y);
  if (wants_gradient(y)) steps_.emplace_back(y, std::move(step));
}

void Builder::add_gradient(Value x, Value term) {
  if (!wants_gradient(x)) return;
  const Value so_far = take_gradient(x);
  gradients_[x] =
      so_far == kNoValue
          ? term
          : add(Role::tiled, extent(term), {term, so_far}, {[](Task& task, const View& y) {
                  task.map(Formula::sum, {task.read(0, y), task.read(1)}, y);
                }});
}

Value Builder::take_gradient(Value x) {
  const auto entry = gradients_.extract(x);
  return entry ? entry.mapped() : kNoValue;
}

void Builder::run_backward() {
  const auto steps = std::move(steps_);
  for (const auto& [y, step] : std::views::reverse(steps))
    if (const Value dy = take_gradient(y); dy != kNoValue) step(dy);
}

Graph Builder::finish() {
  // Most will have run by then. The last one comes first, since it draws on the longest chain.
  for (Value value = graph_.size() - 1; value > graph_.targets[graph_.forward_targets - 1]; --value)
    if (graph_[value].role == Role::effect) graph_.targets.push_back(value);
  return std::move(graph_);
}

}  // namespace ht::vae
