// One call of an entry point, in which chosen arguments are spoiled.
//
// A scenario builds a sound call, and takes each argument from its trial. Each way to spoil one is
// a "fault", and they are numbered in the order in which the scenario comes to them.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tests/abi/failing_heap.hpp"
#include "tests/support/status.hpp"

namespace ht::test {

using Sizes = std::vector<int64_t>;

// Whether the library can know that a spoiled argument is wrong.
enum class Verdict : uint8_t { must_fail, may_pass };
constexpr Verdict kOptional = Verdict::may_pass;

struct Orders {
  std::set<int> faults;
  bool asks_workspace = false;     // of an op, in place of running it
  int64_t failing_allocation = 0;  // counted from 1 at the call
};

struct Outcome {
  std::string entry, faults, message;
  ht_status status = HT_OK, later_status = HT_OK;  // the second is of its queued work
  int fault_count = 0;
  bool must_fail = false, has_query = false, lacks_gpu = false, ran_out = false;
};

class Trial;
using Scenario = void (*)(Trial&);
Outcome try_out(Scenario scenario, const Orders& orders);

std::vector<Scenario> runtime_scenarios();
std::vector<Scenario> gpu_scenarios();
std::vector<Scenario> op_scenarios();
std::vector<Scenario> rank_scenarios();
std::vector<Scenario> vae_scenarios();
std::vector<Scenario> all_scenarios();

class Trial {
 public:
  explicit Trial(const Orders& orders);
  ~Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // Tensors of zeros.
  const ht_tensor* in(const Sizes& shape, Verdict if_null = Verdict::must_fail) {
    return pointer(tensor(shape, HT_FLOAT32, false), if_null);
  }
  const ht_tensor* out(const Sizes& shape, Verdict if_null = Verdict::must_fail) {
    return pointer(tensor(shape, HT_FLOAT32, true), if_null);
  }
  const ht_tensor* integers(const Sizes& shape, char first = 0) {
    const ht_tensor* made = tensor(shape, HT_INT64, false);
    *static_cast<char*>(last_data_) = first;
    return pointer(made);
  }
  // For a struct or an array that holds it by value.
  ht_tensor* tensor(Sizes shape, ht_dtype dtype, bool is_output);
  // One that is never spoiled, for the calls that lead up to the one on trial.
  ht_tensor* sound(const Sizes& shape, ht_dtype dtype = HT_FLOAT32);

  template <class Pointee>
  Pointee* pointer(Pointee* good, Verdict verdict = Verdict::must_fail) {
    return takes("null", verdict) ? nullptr : good;
  }

  template <class Value>
  Value* result() {
    return pointer(keep(Value{}));
  }

  // A new handle, which is destroyed with the trial.
  template <class Handle>
  Handle*& owned(ht_status (*destroy)(Handle*)) {
    Handle** handle = keep<Handle*>(nullptr);
    at_end([=] { destroy(*handle); });
    return *handle;
  }

  // A size, an index or one of an enum.
  template <class Integer>
  Integer number(Integer good, Verdict verdict = Verdict::must_fail) {
    using Limits = std::numeric_limits<Integer>;
    if (takes("-1", verdict)) good = -1;
    if (takes("the least integer", verdict)) good = Limits::min();
    if (takes("the greatest integer", verdict)) good = Limits::max();
    if (takes("0", Verdict::may_pass)) good = 0;
    return good;
  }

  // Of an array, whose true end nobody can check.
  int32_t length(int32_t good) { return takes("a negative length") ? -1 : good; }
  float real(float good);

  // In a block of just its struct_size, so that a sanitizer sees any step past that.
  template <class Struct>
  Struct* sized(Struct good, Verdict if_null = Verdict::must_fail) {
    return pointer(static_cast<Struct*>(cut(&good, sizeof good, alignof(Struct))), if_null);
  }

  ht_stream* sound_stream();
  ht_stream* stream() { return pointer(sound_stream()); }
  // Without a GPU, a call on it is expected to fail.
  ht_stream* sound_gpu_stream();
  ht_group* sound_group();
  ht_group* group() { return pointer(sound_group()); }
  ht_workspace workspace(size_t needed);

  template <class Value>
  Value* keep(Value value) {
    auto kept = std::make_shared<Value>(std::move(value));
    kept_.push_back(kept);
    return kept.get();
  }
  // Last in, first out, once the stream is idle.
  void at_end(std::function<void()> step) { endings_.push_back(std::move(step)); }

  template <class... Parameters, class... Arguments>
  void call(const char* entry, ht_status (*function)(Parameters...), Arguments... arguments) {
    outcome_.entry = entry;
    fail_allocation(orders_.failing_allocation);
    finish(function(arguments...));
  }

  // For an op with a workspace. `others` lie between its args and its workspace.
  template <class Query, class Run, class Args, class... Others>
  void op(const std::string& entry, Query query, Run run, const Args* args, Others... others) {
    outcome_.has_query = true;
    const std::string run_entry = entry == "ht_sequence" ? "ht_sequence_run" : entry;
    if (orders_.asks_workspace)
      return call((entry + "_workspace").c_str(), query, args, others..., stream(),
                  result<size_t>());
    size_t bytes = 0;
    query(args, others..., sound_stream(), &bytes);
    const ht_workspace given = workspace(bytes);
    call(run_entry.c_str(), run, args, others..., given, stream());
  }

  const Outcome& outcome() const { return outcome_; }

 private:
  bool takes(const char* fault, Verdict verdict = Verdict::must_fail);
  void* cut(const void* good, size_t size, size_t alignment);
  void* zeros(size_t bytes);
  void finish(ht_status status);

  const Orders orders_;
  Outcome outcome_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::function<void()>> endings_;
  ht_stream *stream_ = nullptr, *gpu_stream_ = nullptr;
  ht_group* group_ = nullptr;
  void* last_data_ = nullptr;
};

}  // namespace ht::test

// These take a Trial named t.
#define HT_CALL(entry, ...) t.call(#entry, entry, __VA_ARGS__)
#define HT_OP(entry, ...) t.op(#entry, entry##_workspace, entry, __VA_ARGS__)
