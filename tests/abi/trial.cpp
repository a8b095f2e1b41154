#include "tests/abi/trial.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <ranges>
#include <utility>

namespace ht::test {

Outcome try_out(Scenario scenario, const Orders& orders) {
  Trial trial(orders);
  scenario(trial);
  return trial.outcome();
}

std::vector<Scenario> all_scenarios() {
  std::vector<Scenario> all;
  for (const auto& part :
       {runtime_scenarios(), gpu_scenarios(), op_scenarios(), rank_scenarios(), vae_scenarios()})
    all.insert(all.end(), part.begin(), part.end());
  return all;
}

Trial::Trial(const Orders& orders) : orders_(orders) {}

Trial::~Trial() {
  for (const auto& step : std::views::reverse(endings_)) step();
}

bool Trial::takes(const char* fault, Verdict verdict) {
  const int number = outcome_.fault_count++;
  if (!orders_.faults.contains(number)) return false;
  outcome_.faults += "fault " + std::to_string(number) + ", " + fault + "; ";
  outcome_.must_fail = verdict == Verdict::must_fail;
  return true;
}

void* Trial::zeros(size_t bytes) {
  return keep(std::vector<char>(std::max<size_t>(bytes, 1)))->data();
}

ht_tensor* Trial::sound(const Sizes& shape, ht_dtype dtype) {
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return keep(ht_tensor{.data = zeros(count * (dtype >> 8 & 0xff) / 8),
                        .device = {HT_DEVICE_CPU, 0},
                        .rank = static_cast<int32_t>(shape.size()),
                        .dtype = dtype,
                        .shape = keep(shape)->data()});
}

ht_tensor* Trial::tensor(Sizes shape, ht_dtype dtype, bool is_output) {
  // These leave a true tensor, which may or may not suit the call.
  for (const ht_dtype other : {HT_BFLOAT16, HT_FLOAT64, HT_UINT8})
    if (takes("another dtype", kOptional)) dtype = other;
  for (int64_t& size : shape) {
    if (takes("a size that is one more", kOptional)) ++size;
    if (takes("a size of 0", kOptional)) size = 0;
  }
  if (takes("a dimension more", kOptional)) shape.push_back(1);
  if (takes("a dimension fewer", kOptional)) shape.pop_back();

  ht_tensor* made = sound(shape, dtype);
  Sizes &sizes = *keep(shape), &strides = *keep(Sizes(shape.size()));
  made->shape = sizes.data();
  const bool has_many = std::ranges::any_of(shape, [](int64_t size) { return size > 1; });
  if (takes("an unknown dtype")) made->dtype = 0x7777;
  if (takes("an unknown device")) made->device.type = 99;
  if (takes("a GPU's tensor")) made->device.type = HT_DEVICE_CUDA;
  if (takes("a negative rank")) made->rank = -1;
  if (takes("too high a rank")) made->rank = HT_MAX_RANK + 1;
  if (takes("a null shape")) made->shape = nullptr;
  if (takes("a negative size") && !sizes.empty()) sizes.back() = -2;
  if (takes("sizes that overflow")) std::ranges::fill(sizes, int64_t{1} << 62);
  if (takes("strides that overflow", has_many ? Verdict::must_fail : kOptional)) {
    std::ranges::fill(strides, std::numeric_limits<int64_t>::min());
    made->strides = strides.data();
  }

  // A query does not look at the data.
  const Verdict of_data = orders_.asks_workspace ? kOptional : Verdict::must_fail;
  void* const before = std::exchange(last_data_, made->data);
  if (takes("an odd address", of_data) && dtype != HT_UINT8) made->byte_offset = 1;
  if (takes("null data", of_data)) made->data = nullptr;
  if (is_output && takes("an output that repeats", has_many ? of_data : kOptional))
    made->strides = strides.data();
  // It starts inside the tensor before it, so it is no call in place.
  if (is_output && takes("an overlapping output", before != nullptr ? of_data : kOptional) &&
      before != nullptr && orders_.faults.size() == 1)
    made->data = static_cast<char*>(before) + sizeof(float);
  return made;
}

float Trial::real(float good) {
  for (const float other : {NAN, INFINITY, -1.F, 1e38F})
    if (takes("an odd real number", kOptional)) good = other;
  return good;
}

void* Trial::cut(const void* good, size_t size, size_t alignment) {
  size_t given = size;
  for (size_t older = alignment; older < size; older += alignment)
    if (takes("an older struct_size", kOptional)) given = older;
  if (takes("a newer struct_size", kOptional)) given = size + alignment;
  void* block = zeros(given);
  std::memcpy(block, good, std::min(size, given));
  auto stated = static_cast<uint32_t>(given);
  for (const uint32_t wrong : {0U, 3U, UINT32_MAX})
    if (takes("an impossible struct_size")) stated = wrong;
  std::memcpy(block, &stated, sizeof stated);
  return block;
}

ht_workspace Trial::workspace(size_t needed) {
  constexpr size_t kMost = size_t{64} << 20;  // a spoiled call may ask for any amount
  ht_workspace given{zeros(std::min(needed, kMost)), std::min(needed, kMost)};
  if (needed == 0) return given;
  if (takes("a short workspace")) --given.bytes;
  if (takes("a null workspace")) given.data = nullptr;
  if (takes("a workspace on a tensor") && orders_.faults.size() == 1) given.data = last_data_;
  return given;
}

ht_stream* Trial::sound_stream() {
  if (stream_ != nullptr) return stream_;
  const ht_stream_desc desc{.struct_size = sizeof desc, .threads = 2};
  check(ht_stream_create(&desc, &stream_));
  endings_.insert(endings_.begin(), [this] { ht_stream_destroy(stream_); });
  return stream_;
}

ht_stream* Trial::sound_gpu_stream() {
  if (gpu_stream_ != nullptr) return gpu_stream_;
  const ht_stream_desc desc{.struct_size = sizeof desc, .device = {HT_DEVICE_CUDA, 0}};
  outcome_.lacks_gpu = ht_stream_create(&desc, &gpu_stream_) != HT_OK;
  if (outcome_.lacks_gpu) return sound_stream();
  at_end([this] { ht_stream_destroy(gpu_stream_); });
  return gpu_stream_;
}

ht_group* Trial::sound_group() {
  if (group_ != nullptr) return group_;
  const ht_group_desc desc{.struct_size = sizeof desc};
  check(ht_group_create(&desc, &group_));
  at_end([this] { ht_group_destroy(group_); });
  return group_;
}

void Trial::finish(ht_status status) {
  // The queued work may be the one to run out, and nothing else may allocate until then.
  char message[1024] = "";
  std::strncpy(message, ht_last_error(), sizeof message - 1);
  outcome_.later_status = stream_ != nullptr ? ht_stream_sync(stream_) : HT_OK;
  outcome_.ran_out = stop_failing();
  outcome_.status = status;
  outcome_.message = message;
}

}  // namespace ht::test
