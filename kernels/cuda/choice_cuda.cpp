#include "kernels/cuda/choice.hpp"

namespace ht::cuda {
namespace {

const char* anything_against(const Candidate& each) {
  return each.objection != nullptr ? each.objection : each.drawback;
}

}  // namespace

Kernel choose(Launcher& on, std::initializer_list<Candidate> candidates,
              const std::function<Problem()>& describe) {
  const Candidate* chosen = std::ranges::find(candidates, nullptr, anything_against);
  const Tuning& tuning = *on.gpu().tuning;
  if (tuning.is_idle()) return chosen->kernel;

  const Candidate& first = *candidates.begin();
  std::string reason = chosen == &first
                           ? "the default"
                           : concat("not ", name_of(first.kernel), ": ", anything_against(first));
  const Problem problem = describe();
  auto tuned = tuning.preferences.find(problem.text);
  if (tuned == tuning.preferences.end()) tuned = tuning.preferences.find("");
  const Candidate* wanted = tuned == tuning.preferences.end()
                                ? candidates.end()
                                : std::ranges::find(candidates, tuned->second, &Candidate::kernel);
  if (wanted != candidates.end()) {
    const char* objection = wanted->objection;
    if (objection == nullptr && wanted->late_objection) objection = wanted->late_objection();
    reason = objection == nullptr
                 ? "tuned"
                 : concat("tuned for ", name_of(wanted->kernel), ", but ", objection);
    if (objection == nullptr) chosen = wanted;
  }

  std::string able;
  for (const Candidate& each : candidates)
    if (each.objection == nullptr) able += concat(able.empty() ? "" : " ", name_of(each.kernel));
  on.note({problem.text, problem.sizes, std::string(name_of(chosen->kernel)), reason, able});
  return chosen->kernel;
}

}  // namespace ht::cuda
