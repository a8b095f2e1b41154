// Turns the caller's tensors into checked views, and remembers them so that their memory can be
// checked as a whole before anything is queued.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/view.hpp"

namespace ht {

bool is_on_host(const ht_tensor* tensor);

class Operands {
 public:
  // In a sequence, a tensor's data is an index into these.
  using Addresses = std::optional<std::span<void* const>>;

  explicit Operands(ht_device device, Addresses addresses = {})
      : device_(device), addresses_(addresses) {}
  Addresses addresses() const { return addresses_; }

  // `name` must outlive the views: pass a literal.
  View input(const ht_tensor* tensor, const char* name);
  View optional_input(const ht_tensor* tensor, const char* name);
  // `may_be` lists the inputs that the output may be the very same view as.
  View output(const ht_tensor* tensor, const char* name, std::initializer_list<View> may_be = {});
  View optional_output(const ht_tensor* tensor, const char* name,
                       std::initializer_list<View> may_be = {});

  // Refuses null or misaligned data, and outputs that overlap. Size queries skip this.
  void check_memory(ht_workspace workspace = {}) const;

 private:
  struct Entry {
    View view;
    bool is_output;
    std::vector<const char*> may_be;
  };
  ht_device device_;
  Addresses addresses_;
  std::vector<Entry> entries_;
};

// Each of these passes an absent view. `layout` spells the dimensions, as in "[N,H,W,C]".
void require_rank(const View& view, int rank, std::string_view layout);
void require_shape(const View& view, std::initializer_list<int64_t> shape, std::string_view layout);
void require_same_shape(const View& view, const View& model);
void require_float(const View& view);
void require_dtype(const View& view, DType dtype);
void require_same_dtype(const View& view, const View& model);
void require_same_dtype_or_f32(const View& view, const View& model);
void require_scalar(const View& view, DType dtype);
void require_dense(const View& view);

}  // namespace ht
