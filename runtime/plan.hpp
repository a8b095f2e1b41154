// An op, checked and laid out but not yet queued. The size query and the launch build the same
// plan, so they cannot disagree about the workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include "runtime/arithmetic.hpp"
#include "runtime/error.hpp"
#include "runtime/memory.hpp"
#include "runtime/tuning.hpp"
#include "runtime/view.hpp"

namespace ht {

class Plan {
 public:
  using Step = std::function<void(std::byte* workspace)>;

  Plan() = default;
  Plan(size_t workspace_bytes, Step step) : workspace_bytes_(workspace_bytes) {
    steps_.push_back(std::move(step));
  }
  explicit Plan(Step step) : Plan(0, std::move(step)) {}

  // From a callable object that knows its own workspace_bytes().
  template <class Kernel>
  static Plan of(Kernel kernel) {
    const size_t bytes = kernel.workspace_bytes();
    return {bytes, std::move(kernel)};
  }

  // Runs `next` afterwards, in the same workspace.
  void then(Plan next) {
    workspace_bytes_ = std::max(workspace_bytes_, next.workspace_bytes_);
    for (Step& step : next.steps_) steps_.push_back(std::move(step));
    note(next.choices_);
  }

  // Only plans for a watched stream have any.
  const std::vector<Choice>& choices() const { return choices_; }
  void note(const std::vector<Choice>& more) {
    choices_.insert(choices_.end(), more.begin(), more.end());
  }

  size_t workspace_bytes() const { return workspace_bytes_; }

  // `workspace` is aligned to kAlignment.
  void run(std::byte* workspace) const {
    for (const Step& step : steps_) step(workspace);
  }

 private:
  size_t workspace_bytes_ = 0;
  std::vector<Step> steps_;
  std::vector<Choice> choices_;
};

// An array's place in a workspace, with one copy for each thread that asked for one.
template <class Element>
struct Slot {
  size_t offset = 0;
  size_t copy_bytes = 0;
  Element* in(std::byte* workspace, int64_t copy = 0) const {
    return reinterpret_cast<Element*>(workspace + offset + copy * copy_bytes);
  }
};

class WorkspaceLayout {
 public:
  template <class Element = float>
  Slot<Element> reserve(int64_t elements, int64_t copies = 1) {
    const auto copy_bytes =
        static_cast<size_t>(round_up(elements * static_cast<int64_t>(sizeof(Element)), kAlignment));
    const Slot<Element> slot{bytes_, copy_bytes};
    bytes_ += copy_bytes * copies;
    return slot;
  }
  View reserve_view(std::byte* workspace, DType dtype, Shape shape) {
    View view = View::dense(nullptr, dtype, shape);
    view.data = reserve<std::byte>(view.elements() * size_of(dtype)).in(workspace);
    return view;
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// A rehearsal's addresses are never used, but must be aligned for any kernel, and not null.
inline std::byte* nowhere() {
  alignas(1024) static std::byte place;
  return &place;
}

// Refuses a workspace that is too small, and returns the part that the call may use.
inline ht_workspace used_part(ht_workspace workspace, size_t needed) {
  if (workspace.data == nullptr) workspace.bytes = 0;
  if (workspace.bytes < needed)
    refuse("workspace has ", workspace.bytes, " bytes, but this call needs ", needed,
           "; ask its _workspace query");
  return {workspace.data, needed};
}

}  // namespace ht
