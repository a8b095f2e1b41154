#include "kernels/composition.hpp"

namespace ht {

Plan Composition::plan(const Stream& stream, std::function<void(Composition&)> build) {
  Composition rehearsal(stream, nowhere());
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

}  // namespace ht
