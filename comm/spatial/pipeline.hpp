// An op that is made of kernels and collectives, and passes tensors between them in its workspace.
//
// Its recipe runs twice: as a rehearsal, which checks everything and measures the workspace, and
// then to queue the steps.
#pragma once

#include <bit>
#include <deque>

#include "comm/group.hpp"
#include "kernels/elementwise/elementwise.hpp"

namespace ht {

Partition check_counts(const int64_t* counts, const Group& group);

class Pipeline {
 public:
  using Recipe = std::function<void(Pipeline&)>;

  static size_t measure(const Recipe& recipe, const Group& group, const int64_t* counts,
                        const Stream& stream);
  static void run(const Recipe& recipe, const Group& group, const int64_t* counts,
                  ht_workspace workspace, Stream& stream);

  const Group& group() const { return group_; }
  const Stream& stream() const { return stream_; }
  // For the caller's tensors.
  Operands& operands() { return operands_; }
  // Where each rank's part lies along the dimension that is cut.
  const Partition& parts() const { return parts_; }
  Range own() const { return parts_[group_.rank()]; }
  void require_own_part(const View& view, int dim) const;
  // Settings that all ranks must share, which the collectives after this compare.
  template <class... Numbers>
  void agree_on(Numbers... settings) {
    for (const double each : {static_cast<double>(settings)...})
      settings_ = add_to_digest(settings_, std::bit_cast<uint64_t>(each));
  }

  View scratch(DType dtype, Shape shape) { return layout_.reserve_view(workspace_, dtype, shape); }
  View scratch(DType dtype, std::initializer_list<int64_t> shape) {
    return scratch(dtype, Shape(shape.begin(), shape.size()));
  }
  // With another length along one dimension.
  View scratch_like(const View& model, int dim, int64_t length);
  // For a kernel's arguments; null if the view is absent.
  const ht_tensor* tensor(const View& view);

  void then(Plan plan);
  template <class Planner, class... Arguments>
  void then(Planner planner, const Arguments&... arguments) {
    Operands of_step(stream_.device());
    then(planner(arguments..., of_step, stream_));
  }
  void map(Formula formula, std::vector<View> inputs, const View& output);
  void copy(const View& from, const View& to) { map(Formula::copy, {from}, to); }
  void clear(const View& view);
  void collective(Signature signature, std::vector<Bytes> outputs,
                  std::function<void(Channel&)> body);
  // In place, on dense fp32 views, of which any may be absent.
  void sum_over_ranks(const std::string& what, std::initializer_list<View> views);

 private:
  Pipeline(const Group& group, const int64_t* counts, const Stream& stream, std::byte* workspace);
  size_t bytes() const { return layout_.bytes() + most_for_a_step_ + kAlignment - 1; }

  const Group& group_;
  const Stream& stream_;
  Partition parts_;
  Operands operands_;
  std::byte* workspace_;
  WorkspaceLayout layout_;
  size_t most_for_a_step_ = 0;
  uint64_t settings_ = 0;  // a digest
  std::deque<std::pair<View, ht_tensor>> described_;
  // Both are null in a rehearsal.
  Stream* queue_ = nullptr;
  std::byte* step_workspace_ = nullptr;
};

}  // namespace ht
