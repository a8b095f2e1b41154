// One row of a shapes file, ready to run. bench/torch_ops.py builds the same rows from the same
// numbers, so that the two sides' results can be compared before their times are.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "bench/tensors.hpp"

namespace bench {

class Workload {
 public:
  Workload(const nlohmann::json& row, bool with_backward, ht_device device);
  ~Workload();
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;

  void run_once();
  // As it is timed: on a GPU, several times in one graph. Returns how many.
  int run();
  // Of the output, and then of each gradient.
  std::vector<double> fingerprints() const;

 private:
  const ht_tensor* input(const Shape& shape) { return tensors_.noise(shape); }
  const ht_tensor* result(const Shape& shape) {
    return results_.emplace_back(tensors_.zeros(shape));
  }
  template <class Args>
  void add_call(ht_status (*query)(const Args*, const ht_stream*, size_t*),
                ht_status (*op)(const Args*, ht_workspace, ht_stream*), Args args);

  void add_conv(const nlohmann::json& row);
  void add_conv3d(const nlohmann::json& row);
  void add_attention(const nlohmann::json& row);
  void add_linear_attention(const nlohmann::json& row);
  void add_layer_norm(const nlohmann::json& row);
  void add_geglu(const nlohmann::json& row);
  void add_group_norm(const nlohmann::json& row);
  void add_linear(const nlohmann::json& row);
  void add_small_op(const nlohmann::json& row);
  void add_adamw(int64_t elements);

  bool with_backward_;
  ht_device device_;
  Tensors tensors_;
  ht_stream* stream_ = tensors_.stream();
  ht_graph* graph_ = nullptr;
  ht_workspace workspace_{};
  std::vector<const ht_tensor*> results_;
  std::vector<std::function<void()>> calls_;
  ht_conv2d_desc conv_{};
  ht_conv3d_desc conv3d_{};
  ht_group_norm_desc norm_{};
  ht_adamw_tensors adamw_{};
};

}  // namespace bench
