// The keys of `halotile train`; docs/training.md explains each.
#pragma once

#include "train/data/dataset.hpp"
#include "train/device/hardware.hpp"
#include "train/model/parameters.hpp"
#include "train/run/model_folder.hpp"

namespace train {

// The values of the key `sharding`, by ht_shard_strategy.
inline const std::vector<std::string> kShardingNames{"all", "gradients", "none"};

struct TrainConfig {
  ModelFolder model;  // with its schedule and no-class label as this run has them
  fs::path data, out;
  std::string crop;  // center or random
  bool flip, buckets, skips_bad_files;

  int64_t steps, batch, microbatch;
  uint64_t seed;
  double label_dropout, caption_dropout;

  double lr;
  int64_t warmup_steps;
  std::string lr_schedule;
  double beta1, beta2, weight_decay, max_grad_norm;
  double ema_decay;  // 0 keeps no average

  std::string precision;  // fp32, tf32, bf16 or fp16
  double loss_scale;      // at the start
  int64_t loss_scale_interval;

  std::string device;
  bool vendor_gemm, gradient_checkpointing;
  TuningFile tuning;
  int ranks, threads;
  ht_shard_strategy sharding;
  int64_t save_every, keep_checkpoints;
  std::optional<int64_t> resume_step;  // else the latest
  double max_minutes;
  bool trace;

  int64_t eval_every, hold_out, eval_samples, sample_rows, sample_steps;
  Solver solver;
  std::vector<double> guidance;
  std::vector<std::string> prompts;

  static TrainConfig read(const fs::path& file, const std::vector<std::string>& overrides);

  // With a cache's size, or with the data's if it has none of its own.
  UNetConfig sized_model() const;
  Dataset::Options data_options() const;
  ht_dtype dtype() const { return dtype_named(precision); }
  Parameters::Use use() const;
  double dropout() const { return model.unet.takes_text() ? caption_dropout : label_dropout; }
  bool scales_loss() const { return dtype() == HT_FLOAT16; }
  double rate_at(int64_t step) const;             // from step 1
  double average_decay_at(int64_t update) const;  // likewise
};

}  // namespace train
