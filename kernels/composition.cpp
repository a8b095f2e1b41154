#include "kernels/composition.hpp"

namespace ht {

Plan Composition::plan(const Stream& stream, std::function<void(Composition&)> build) {
  // A rehearsal's addresses are never used, but must be aligned and not null.
  alignas(kAlignment) static std::byte nowhere;
  Composition rehearsal(stream, &nowhere);
  build(rehearsal);
  Plan plan{rehearsal.layout_.bytes() + rehearsal.steps_.workspace_bytes(),
            [&stream, build = std::move(build)](std::byte* workspace) {
              Composition real(stream, workspace);
              build(real);
              real.steps_.run(workspace + real.layout_.bytes());
            }};
  plan.note(rehearsal.steps_.choices());
  return plan;
}

View Composition::scratch(DType dtype, Shape shape) {
  View view = View::dense(nullptr, dtype, shape);
  view.data = layout_.reserve<std::byte>(view.elements() * size_of(dtype)).in(workspace_);
  return view;
}

}  // namespace ht
