#include "tests/comm/training.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

constexpr double kRate = 0x1p-10, kBeta1 = 0.9, kBeta2 = 0.99, kEps = 1e-8, kWeightDecay = 0.1;
constexpr double kMaxNorm = 1, kUnclippedNorm = 5;

Tensor scalar(double value, ht_dtype dtype) { return Tensor(Array({1}, value).rounded(dtype)); }

// One rank's side. It only queues work, so that shuffled streams have a whole run to reorder.
class Trainer {
 public:
  Trainer(const Problem& problem, const Rank& rank, int microbatch, ht_shard_strategy strategy)
      : problem_(problem),
        rank_(rank),
        microbatch_(microbatch),
        shards_(rank, problem.parameters, {.strategy = strategy}),
        scale_(scalar(1.0 / problem.batch, HT_FLOAT32)) {
    for (int index = 0; const ht_parameter_desc& parameter : problem.parameters) {
      members_.resize(std::max<size_t>(members_.size(), parameter.unit + 1));
      if (!parameter.frozen) members_[parameter.unit].push_back(index);
      saved_.emplace_back(HT_FLOAT32, Shape{parameter.elements});
      terms_.emplace_back(HT_FLOAT32, Shape{parameter.elements});
      shards_.load(index, problem.initial[index]);
      ++index;
    }
  }

  const Shards& shards() const { return shards_; }

  void step(int step, const Tensor& norm) {
    check(ht_shards_zero_gradients(shards_, rank_.stream));
    const int microbatches = problem_.batch / microbatch_;
    for (int first = 0; first < microbatches; first += rank_.size) {
      forward();
      backward(step, first + rank_.index, std::min(rank_.size, microbatches - first));
    }
    check(ht_shards_finish_gradients(shards_, nullptr, rank_.stream));
    check(ht_shards_gradient_norm(shards_, scale_, norm, rank_.stream));
    check(ht_shards_expire(shards_, rank_.stream));
    update(step_numbers_.emplace_back(scalar(step + 1, HT_INT64)), norm);
  }

 private:
  int units() const { return static_cast<int>(members_.size()); }

  void acquire(int unit, int next) {
    check(ht_shards_acquire(shards_, unit, rank_.stream));
    if (next >= 0 && next < units()) check(ht_shards_prefetch(shards_, next, rank_.stream));
  }

  void forward() {
    for (int unit = 0; unit < units(); ++unit) {
      acquire(unit, unit + 1);
      for (const int index : members_[unit])
        check(ht_copy(shards_.whole(index), saved_[index], rank_.stream));
      check(ht_shards_release(shards_, unit, rank_.stream));
    }
  }

  void backward(int step, int microbatch, int contributors) {
    for (int unit = units() - 1; unit >= 0; --unit) {
      acquire(unit, unit - 1);
      check(ht_shards_begin_gradients(shards_, unit, rank_.stream));
      for (const int index : members_[unit]) {
        if (rank_.index >= contributors)  // must be ignored
          check(ht_fill(NAN, shards_.whole(index, HT_SHARD_GRADIENT), rank_.stream));
        else
          for (int i = 0; i < microbatch_; ++i)
            add_sample(index, step, microbatch * microbatch_ + i);
      }
      check(ht_shards_reduce_gradients(shards_, unit, contributors, rank_.stream));
      check(ht_shards_release(shards_, unit, rank_.stream));
    }
  }

  void add_sample(int index, int step, int sample) {
    const Borrowed gradient = shards_.whole(index, HT_SHARD_GRADIENT);
    check(ht_mix(problem_.weights.sliced(0, step * problem_.batch + sample, 1), saved_[index],
                 problem_.noise[index][sample], shards_.whole(index), terms_[index], rank_.stream));
    check(ht_add(gradient, terms_[index], gradient, rank_.stream));
  }

  void update(const Tensor& step_number, const Tensor& norm) {
    std::deque<Borrowed> views;
    std::vector<ht_adamw_tensors> tensors;
    for (const std::vector<int>& unit : members_) {
      for (const int index : unit) {
        const auto local = [&](ht_shard_array array) {
          return views.emplace_back(shards_.local(index, array)).view();
        };
        tensors.push_back({local(HT_SHARD_VALUE), local(HT_SHARD_GRADIENT), local(HT_SHARD_STATE),
                           local(HT_SHARD_STATE + 1)});
      }
    }
    const auto args = sized<ht_adamw_args>({.count = static_cast<int32_t>(tensors.size()),
                                            .tensors = tensors.data(),
                                            .rate = rate_,
                                            .step = step_number,
                                            .gradient_scale = scale_,
                                            .gradient_norm = norm,
                                            .beta1 = kBeta1,
                                            .beta2 = kBeta2,
                                            .eps = kEps,
                                            .weight_decay = kWeightDecay,
                                            .max_norm = kMaxNorm});
    check(ht_adamw_step(&args, rank_.stream));
  }

  const Problem& problem_;
  const Rank& rank_;
  int microbatch_;
  Shards shards_;
  std::vector<std::vector<int>> members_;  // each unit's trainable parameters
  std::vector<Tensor> saved_, terms_, step_numbers_;
  Tensor scale_, rate_ = scalar(kRate, HT_FLOAT32);
};

std::vector<Array> read_all(const std::vector<Tensor>& tensors) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const Tensor& tensor : tensors) arrays.push_back(tensor.read());
  return arrays;
}

// Of the mean over the batch; absent for a frozen parameter.
Array reference_gradient(const Problem& problem, int index, int step, const Array& value) {
  if (problem.parameters[index].frozen) return {};
  const Array weights = problem.weights.read();
  Array gradient(value.shape);
  for (int sample = 0; sample < problem.batch; ++sample) {
    const Array noise = problem.noise[index][sample].read();
    for (int64_t i = 0; i < value.size(); ++i)
      gradient(i) += (weights(step * problem.batch + sample) + noise(i)) * value(i) / problem.batch;
  }
  return gradient;
}

}  // namespace

Problem::Problem(Parameters list, int samples_a_step, int step_count)
    : parameters(std::move(list)), batch(samples_a_step), steps(step_count) {
  Random random(batch);
  double trainable = 0;
  for (const ht_parameter_desc& parameter : parameters)
    if (!parameter.frozen) trainable += static_cast<double>(parameter.elements);
  for (const ht_parameter_desc& parameter : parameters) {
    const Shape shape{parameter.elements};
    initial.emplace_back(
        random.normal(shape, parameter.dtype, kUnclippedNorm / std::sqrt(trainable)));
    for (Tensor& sample : noise.emplace_back(batch))
      sample = Tensor(random.normal(shape, HT_FLOAT32, 0.3));
  }
  weights = Tensor(random.normal({steps * batch}, HT_FLOAT32, 0.2, 1));
}

Trained train(const Problem& problem, const Job& job, int microbatch, ht_shard_strategy strategy) {
  // Each rank fills in its own range.
  std::vector<Tensor> values, first_moments, second_moments, norms(job.size);
  for (const ht_parameter_desc& parameter : problem.parameters) {
    values.emplace_back(parameter.dtype, Shape{parameter.elements});
    for (std::vector<Tensor>* moments : {&first_moments, &second_moments})
      moments->push_back(parameter.frozen ? Tensor() : Tensor(HT_FLOAT32, {parameter.elements}));
  }
  for (Tensor& own : norms) own = Tensor(HT_FLOAT32, {problem.steps});

  run_ranks(job, [&](Rank& rank) {
    Trainer trainer(problem, rank, microbatch, strategy);
    for (int step = 0; step < problem.steps; ++step)
      trainer.step(step, norms[rank.index].sliced(0, step, 1));
    const bool stores = strategy != HT_STRATEGY_NOTHING || rank.index == rank.size - 1;
    for (int index = 0; stores && index < std::ssize(values); ++index) {
      trainer.shards().store(index, HT_SHARD_VALUE, values[index]);
      if (problem.parameters[index].frozen) continue;
      trainer.shards().store(index, HT_SHARD_STATE, first_moments[index]);
      trainer.shards().store(index, HT_SHARD_STATE + 1, second_moments[index]);
    }
    rank.finish();
  });
  for (const Tensor& own : norms) EXPECT_TRUE(has_same_bits(own.read(), norms[0].read()));
  return {read_all(values), read_all(first_moments), read_all(second_moments), norms[0].read()};
}

Trained train_in_fp64(const Problem& problem) {
  Trained result{.values = read_all(problem.initial), .norms = Array({problem.steps})};
  for (const ht_parameter_desc& parameter : problem.parameters)
    result.first_moments.push_back(parameter.frozen ? Array() : Array({parameter.elements}));
  result.second_moments = result.first_moments;

  for (int step = 0; step < problem.steps; ++step) {
    std::vector<Array> gradients;
    double squares = 0;
    for (int index = 0; index < std::ssize(result.values); ++index) {
      gradients.push_back(reference_gradient(problem, index, step, result.values[index]));
      for (const double element : gradients.back().values) squares += element * element;
    }
    result.norms(step) = std::sqrt(squares);
    const double clip = std::min(1.0, kMaxNorm / (result.norms(step) + 1e-6));
    for (size_t index = 0; index < gradients.size(); ++index) {
      for (int64_t i = 0; i < gradients[index].size(); ++i) {
        const double g = gradients[index](i) * clip;
        double& m = result.first_moments[index](i);
        double& v = result.second_moments[index](i);
        double& p = result.values[index](i);
        m = kBeta1 * m + (1 - kBeta1) * g;
        v = kBeta2 * v + (1 - kBeta2) * g * g;
        p = p * (1 - kRate * kWeightDecay) -
            kRate * (m / (1 - std::pow(kBeta1, step + 1))) /
                (std::sqrt(v / (1 - std::pow(kBeta2, step + 1))) + kEps);
      }
    }
  }
  return result;
}

}  // namespace ht::test
