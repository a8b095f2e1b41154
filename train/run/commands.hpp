// The program's commands. Each returns its exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace train {

int train_command(const std::string& config_file, const std::vector<std::string>& overrides);

struct SampleOptions {
  std::string model;
  std::string out = "samples.png";
  std::vector<int64_t> labels;
  std::vector<std::string> prompts;
  std::string cache;     // by default, the one that the model was trained from
  int64_t captions = 0;  // of the cache's, in place of prompts
  int64_t rows = 0;      // 0 leaves it to the kind of model
  std::string sampler = "ddim";
  int64_t steps = 20;
  std::optional<double> guidance;
  int64_t seed = 0;
  std::string device = "auto";
  int ranks = 1;
  int threads = 0;
};
int sample_command(const SampleOptions& options);

struct TuneOptions {
  std::string model;
  std::vector<std::string> overrides;
  std::string out = "halotile.tuning";
  bool no_vendor = false;
};
int tune_command(const TuneOptions& options);

struct PlanOptions {
  std::string config;
  std::vector<std::string> overrides;
  int cards = 0;       // 0 takes the config's ranks
  int64_t memory = 0;  // of each; 0 takes this machine's
};
int plan_command(const PlanOptions& options);

struct DataOptions {
  std::string path, dump;
  int64_t size = 0;  // 0 leaves each picture its own
  int64_t step = 1;
  bool buckets = false;
};
int data_command(const DataOptions& options);

struct PrecomputeOptions {
  std::string vae, data, cache;
  int64_t size = 0, step = 0, memory = 0;
  bool buckets = false, flips = false;
  std::string bad_files = "skip", device = "auto", dtype = "fp32";
  int ranks = 1, threads = 0;
};
int precompute_command(const PrecomputeOptions& options);

struct VaeOptions {
  bool encodes = false;
  std::string model, in, out;
  std::string device = "auto", dtype = "fp32";
  std::string scratch;                                                   // by default, out's folder
  int64_t memory = 0, spill_limit = 0, band_rows = 0, chunk_frames = 0;  // 0 leaves each open
  int ranks = 1, threads = 0, spatial = 0;
  bool no_spill = false, pads = false, only_plans = false;
};
int vae_command(const VaeOptions& options);

int doctor_command();

}  // namespace train
