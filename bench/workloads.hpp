// One row of shapes.json, ready to run. bench/torch_ops.py builds the same rows from the same
// numbers, so that the two sides' results can be compared before their times are.
#pragma once

#include <deque>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "halotile/halotile.h"

namespace bench {

class Workload {
 public:
  Workload(const nlohmann::json& row, bool with_backward);
  ~Workload();
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;

  void run();
  // For the output and then each gradient, its dot product with fixed noise.
  std::vector<double> fingerprints() const;

 private:
  struct Array {
    std::vector<int64_t> shape, strides;
    int64_t elements;
    ht_tensor tensor;
  };

  ht_tensor* allocate(std::vector<int64_t> shape);
  ht_tensor* input(std::vector<int64_t> shape);
  ht_tensor* result(std::vector<int64_t> shape);
  const ht_tensor* transposed(const ht_tensor* matrix);
  template <class Args>
  void add_call(ht_status (*query)(const Args*, const ht_stream*, size_t*),
                ht_status (*op)(const Args*, ht_workspace, ht_stream*), Args args);

  void add_conv(const nlohmann::json& row);
  void add_attention(const nlohmann::json& row);
  void add_group_norm(const nlohmann::json& row);
  void add_linear(const nlohmann::json& row);

  bool with_backward_;
  ht_stream* stream_ = nullptr;
  ht_workspace workspace_{};
  std::deque<Array> arrays_;
  std::vector<void*> memory_;
  std::vector<const Array*> results_;
  std::vector<std::function<void()>> calls_;
  uint32_t inputs_ = 0;
  ht_conv2d_desc conv_{};
  ht_group_norm_desc norm_{};
};

}  // namespace bench
