// Small pieces of work, for tests of when work runs.
#pragma once

#include "tests/support/stream.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {

inline Tensor cell(double value) { return Tensor(Array({}, value).rounded(HT_FLOAT32)); }
inline double value_of(const Tensor& cell) { return cell.read().values.at(0); }

// Takes milliseconds, so that work behind it is nearly always still queued when the host looks.
// Declare it before its streams, which then finish with it first.
class SlowWork {
 public:
  void queue_on(const Stream& stream) const {
    check(ht_random(&desc_, sequences_, noise_, stream));
  }

 private:
  ht_random_desc desc_ = sized<ht_random_desc>({});
  Tensor sequences_{Array({1}).rounded(HT_INT64)};
  Tensor noise_{HT_FLOAT32, {1, 1 << 19}};
};

// Is accepted when queued, and fails when it runs.
class FailingWork {
 public:
  explicit FailingWork(int index) : indices_(Array({1}, index).rounded(HT_INT64)) {}
  void queue_on(const Stream& stream) const {
    check(ht_embedding_forward(table_, indices_, row_, stream));
  }

 private:
  Tensor indices_;
  Tensor table_{HT_FLOAT32, {2, 1}};
  Tensor row_{HT_FLOAT32, {1, 1}};
};

}  // namespace ht::test
