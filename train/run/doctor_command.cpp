// Lists this machine's devices, and compares every op on each with the portable CPU kernels in
// fp32, which the test suite holds to fp64.
#include <unistd.h>

#include <cstdio>

#include "train/base/console.hpp"
#include "train/doctor/checks.hpp"
#include "train/run/commands.hpp"

namespace train {
namespace {

struct Precision {
  const char* name;
  ht_dtype dtype;
};
constexpr Precision kPrecisions[] = {
    {"fp32", HT_FLOAT32}, {"bf16", HT_BFLOAT16}, {"fp16", HT_FLOAT16}};

template <class... Parts>
void print(const Parts&... parts) {
  std::puts(concat(parts...).c_str());
  std::fflush(stdout);
}

std::string column(std::string text, size_t width) {
  text.resize(std::max(width, text.size()), ' ');
  return text;
}

Placement alone_on(const Hardware& hardware) { return {hardware, 0, concat("doctor-", getpid())}; }

Results results_of(const Check& check, Device& device, ht_dtype dtype) {
  Trial trial(device, dtype);
  check.run(trial);
  return trial.results();
}

class Examination {
 public:
  Examination() {
    Device portable(alone_on({.isa = HT_ISA_PORTABLE}));
    for (const Check& check : checks_) expected_.push_back(results_of(check, portable, HT_FLOAT32));
  }

  int failures() const { return failures_; }

  void examine(const Hardware& hardware) {
    std::string heading = column("  relative error in", kNameWidth);
    for (const Precision& precision : kPrecisions) heading += column(precision.name, kCellWidth);
    print(heading);
    try {
      Device device(alone_on(hardware));
      for (size_t i = 0; i < checks_.size(); ++i) {
        std::string row = column("  " + checks_[i].name, kNameWidth);
        for (const Precision& precision : kPrecisions)
          row += cell(worst_error(results_of(checks_[i], device, precision.dtype), expected_[i]),
                      precision);
        print(row);
      }
    } catch (const Error& error) {
      ++failures_;
      print("  FAILED: ", error.what());
    }
  }

 private:
  static constexpr size_t kNameWidth = 34, kCellWidth = 16;

  std::string cell(double error, const Precision& precision) {
    const bool passes = error <= tolerance_of(precision.dtype);
    if (!passes) ++failures_;
    char text[kCellWidth + 1];
    std::snprintf(text, sizeof text, "%.1e%s", error, passes ? "" : " WRONG");
    return column(text, kCellWidth);
  }

  std::vector<Check> checks_ = all_checks();
  std::vector<Results> expected_;
  int failures_ = 0;
};

std::string cuda_version(int number) { return concat(number / 1000, ".", number % 1000 / 10); }

std::string library_version(int number) {
  return number == 0 ? "not found"
                     : concat(number / 10000, ".", number / 100 % 100, ".", number % 100);
}

// Says whether halotile can use it.
bool list_gpu(int index) {
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(index, &info));
  print("\n", describe_gpu(index), "\n  compute capability ", info.compute_capability / 10, ".",
        info.compute_capability % 10, ", ", info.multiprocessors,
        " multiprocessors\n  driver for CUDA ", cuda_version(info.driver_version), ", runtime ",
        cuda_version(info.runtime_version), ", built with ", cuda_version(info.compiler_version),
        ", cuBLASLt ", library_version(info.cublaslt_version), ", cuDNN ",
        library_version(info.cudnn_version));
  const ht_device device{HT_DEVICE_CUDA, index};
  void* data = nullptr;
  if (ht_allocate(device, 1, &data) == HT_UNSUPPORTED) {
    print("  not checked: ", last_reason());
    return false;
  }
  ht_free(device, data);
  return true;
}

}  // namespace

int doctor_command() {
  const Stopwatch running;
  print("halotile ", ht_version(), "\n\n", describe_cpu({}));
  Examination examination;
  examination.examine({});

  int32_t gpus = 0, checked = 0;
  if (ht_gpu_count(&gpus) != HT_OK) print("\nno GPU: ", last_reason());
  for (int index = 0; index < gpus; ++index)
    if (list_gpu(index)) examination.examine({.device = {HT_DEVICE_CUDA, index}}), ++checked;

  const int failures = examination.failures();
  print("\n", failures == 0 ? "all checks passed" : concat(failures, " of the checks failed"),
        " in ", fixed(running.seconds(), 1), " s", checked == 0 ? "; no GPU was checked" : "");
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace train
