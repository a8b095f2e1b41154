// Forward and backward have one shape: a pass that sums over blocks of rows, a small merge for the
// sample, and a pass that writes.
//
// Order    Forward keeps a partial for each row and merges them in fp64, in row order, so bands
//          change no bit. Backward keeps one for each block of rows, which the shape fixes.
#include <cmath>

#include "kernels/group_norm/group_norm.hpp"
#include "kernels/group_norm/group_norm_simd.hpp"
#include "kernels/reduce/reduce_simd.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

Blocks row_blocks_of(const View& x) {
  constexpr int64_t kBlockElements = 65536;
  return Blocks::balanced(x.shape[1], divide_up(kBlockElements, x.shape[2] * x.shape[3]));
}

// Calls sum(sample, block) for all of a sample's blocks, then merge(sample), then
// write(sample, block). With enough samples one thread does all three, while the sample is cached.
// The writing starts at the end, which was read last.
template <class Sum, class Merge, class Write>
void in_three_phases(Cpu cpu, int64_t samples, int64_t blocks, const Sum& sum, const Merge& merge,
                     const Write& write) {
  if (samples % cpu.threads == 0 || samples >= int64_t{4} * cpu.threads) {
    cpu.parallel_for(samples, [&](int64_t sample, int) {
      for (int64_t block = 0; block < blocks; ++block) sum(sample, block);
      merge(sample);
      for (int64_t block = blocks; block-- > 0;) write(sample, block);
    });
    return;
  }
  cpu.parallel_for(samples * blocks, [&](int64_t task, int) { sum(task / blocks, task % blocks); });
  cpu.parallel_for(samples, [&](int64_t sample, int) { merge(sample); });
  cpu.parallel_for(samples * blocks, [&](int64_t task, int) {
    write(samples - 1 - task / blocks, blocks - 1 - task % blocks);
  });
}

// Pools parts of equal size, each given by its mean and its sum of squared distances.
class Pool {
 public:
  void add(double mean, double spread) {
    if (parts_++ == 0) origin_ = mean;
    const double offset = mean - origin_;
    offsets_ += offset;
    squared_offsets_ += offset * offset;
    spreads_ += spread;
  }
  int64_t parts() const { return parts_; }
  double mean() const { return origin_ + mean_offset(); }
  double spread(int64_t part_size) const {
    const double between = std::max(squared_offsets_ - offsets_ * mean_offset(), 0.0);
    return spreads_ + between * static_cast<double>(part_size);
  }

 private:
  double mean_offset() const { return offsets_ / static_cast<double>(parts_); }

  int64_t parts_ = 0;
  double origin_ = 0, offsets_ = 0, squared_offsets_ = 0, spreads_ = 0;
};

void compute_row_stats(const GroupNormRowStats& op, int64_t sample, Range rows, Cpu cpu) {
  constexpr int64_t kChunk = 2048;
  const Blocks chunks{op.x.shape[3], kChunk};
  const int64_t pixels = op.x.shape[2];
  const int64_t group_size = op.x.shape[3] / op.row_stats.shape[2];
  float first[kChunk];
  float offset[kChunk];
  float spread[kChunk];
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    Pool pool;
    int64_t group = 0;
    for (int64_t start = 0; start < chunks.total; start += kChunk) {
      const int64_t count = std::min(kChunk, chunks.total - start);
      simd_table<GroupNormKernels>(cpu).moments(Matrix::of(op.x, sample, row, 0, start), pixels,
                                                count, first, offset, spread);
      for (int64_t c = 0; c < count; ++c) {
        pool.add(double{first[c]} + offset[c], spread[c]);
        if (pool.parts() < group_size) continue;
        op.row_stats.element<float>(sample, row, group, 0) = static_cast<float>(pool.mean());
        op.row_stats.element<float>(sample, row, group, 1) =
            static_cast<float>(pool.spread(pixels));
        pool = {};
        ++group;
      }
    }
  }
}

void merge_stats(const GroupNormMerge& op, int64_t sample) {
  const int64_t rows = op.row_stats.shape[1];
  for (int64_t group = 0; group < op.stats.shape[1]; ++group) {
    Pool pool;
    for (int64_t row = 0; row < rows; ++row)
      pool.add(op.row_stats.element<float>(sample, row, group, 0),
               op.row_stats.element<float>(sample, row, group, 1));
    const double variance = pool.spread(op.row_elements) / static_cast<double>(rows) /
                            static_cast<double>(op.row_elements);
    op.stats.element<float>(sample, group, 0) = static_cast<float>(pool.mean());
    op.stats.element<float>(sample, group, 1) =
        static_cast<float>(1 / std::sqrt(variance + op.eps));
  }
}

// The fp32 arrays, an entry a channel, that the inner loops read.
class ChannelTables {
 public:
  ChannelTables(const GroupNorm& norm, WorkspaceLayout& layout)
      : norm_(norm),
        stride_(round_up(norm.x.shape[3], kMaxLanes)),
        affine_(layout.reserve(2 * stride_)),
        stats_(layout.reserve(2 * stride_, norm.x.shape[0])) {}

  int64_t stride() const { return stride_; }
  int64_t group_size() const { return norm_.x.shape[3] / norm_.desc.groups; }
  const float* weight(std::byte* workspace) const { return affine_.in(workspace); }

  void fill_affine(std::byte* workspace, Cpu cpu) const {
    const auto fill = [&](const View& given, float otherwise, float* to) {
      std::fill_n(to, stride_, otherwise);
      if (given) simd_table<TileKernels>(cpu).pack(Matrix::of(given), to, 0, 1, given.shape[0]);
    };
    fill(norm_.weight, 1, affine_.in(workspace));
    fill(norm_.bias, 0, affine_.in(workspace) + stride_);
  }

  void fill_stats(std::byte* workspace, int64_t sample) const {
    float* to = stats_.in(workspace, sample);
    const int64_t size = group_size();
    std::fill_n(to, 2 * stride_, 0.F);
    for (int64_t group = 0; group < norm_.desc.groups; ++group)
      for (int which = 0; which < 2; ++which)
        std::fill_n(to + which * stride_ + group * size, size,
                    norm_.stats.element<float>(sample, group, which));
  }

  NormRow row(std::byte* workspace, int64_t sample, int64_t h) const {
    const float* stats = stats_.in(workspace, sample);
    return {Matrix::of(norm_.x, sample, h),
            norm_.x.shape[2],
            norm_.x.shape[3],
            stats,
            stats + stride_,
            weight(workspace),
            weight(workspace) + stride_,
            norm_.desc.activation == HT_ACTIVATION_SILU};
  }

 private:
  GroupNorm norm_;
  int64_t stride_;
  Slot<float> affine_, stats_;
};

class Backward {
 public:
  Backward(const GroupNormBackward& op, Cpu cpu)
      : op_(op), cpu_(cpu), blocks_(row_blocks_of(op.norm.x)), tables_(op.norm, layout_) {
    const int64_t samples = op.norm.x.shape[0];
    block_sums_ = layout_.reserve(pair_stride(), samples * blocks_.count());
    sample_sums_ = layout_.reserve(pair_stride(), samples);
    terms_ = layout_.reserve(pair_stride(), samples);
    total_ = layout_.reserve(pair_stride());
    needs_sums_ = !op.whole_sums || op.sums || op.dweight || op.dbias;
    // Parking dz in dx between the passes saves working out the sigmoid twice.
    parks_dz_ = needs_sums_ && op.norm.desc.activation == HT_ACTIVATION_SILU && op.dx &&
                op.dx.dtype == DType::f32 && op.dx.data != op.dx_residual.data;
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    const int64_t samples = op_.norm.x.shape[0];
    std::fill_n(workspace, layout_.bytes(), std::byte{0});
    tables_.fill_affine(workspace, cpu_);
    for (int64_t sample = 0; sample < samples; ++sample) tables_.fill_stats(workspace, sample);
    in_three_phases(
        cpu_, samples, blocks_.count(),
        [&](int64_t sample, int64_t block) { sum_block(workspace, sample, block); },
        [&](int64_t sample) { merge(workspace, sample); },
        [&](int64_t sample, int64_t block) { write_block(workspace, sample, block); });

    float* total = total_.in(workspace);
    add_rows(sample_sums_.in(workspace), samples, total);
    const auto& tiles = simd_table<TileKernels>(cpu_);
    const int64_t channels = op_.norm.x.shape[3];
    if (op_.dbias) tiles.copy(Matrix::of_floats(total), Matrix::of(op_.dbias), 1, channels);
    if (op_.dweight)
      tiles.copy(Matrix::of_floats(total + tables_.stride()), Matrix::of(op_.dweight), 1, channels);
  }

 private:
  // A pair is two arrays: for dz, and for dz times normalised x.
  int64_t pair_stride() const { return 2 * tables_.stride(); }

  void add_rows(const float* pairs, int64_t count, float* to) const {
    simd_table<ReduceKernels>(cpu_).add_column_sums(Matrix::of_floats(pairs, pair_stride()), count,
                                                    pair_stride(), to);
  }

  void sum_block(std::byte* workspace, int64_t sample, int64_t block) const {
    if (!needs_sums_) return;
    float* sums = block_sums_.in(workspace, sample * blocks_.count() + block);
    for (int64_t h = blocks_[block].first; h < blocks_[block].end(); ++h)
      simd_table<GroupNormKernels>(cpu_).add_gradient_sums(
          tables_.row(workspace, sample, h), Matrix::of(op_.dy, sample, h), sums,
          sums + tables_.stride(), parks_dz_ ? Matrix::of(op_.dx, sample, h) : Matrix{});
  }

  void merge(std::byte* workspace, int64_t sample) const {
    float* own = sample_sums_.in(workspace, sample);
    add_rows(block_sums_.in(workspace, sample * blocks_.count()), blocks_.count(), own);
    const int64_t stride = tables_.stride();
    const int64_t size = tables_.group_size();
    if (op_.sums)
      simd_table<TileKernels>(cpu_).copy(Matrix::of_floats(own, stride),
                                         Matrix::of(op_.sums, sample).transposed(), 2,
                                         op_.sums.shape[1]);

    const double count =
        static_cast<double>(op_.whole_height) * static_cast<double>(op_.norm.x.shape[2] * size);
    const float* weight = tables_.weight(workspace);
    for (int64_t first = 0; first < op_.norm.x.shape[3]; first += size) {
      for (int which = 0; which < 2; ++which) {
        double sum = 0;
        for (int64_t c = first; c < first + size; ++c)
          sum +=
              double{weight[c]} * (op_.whole_sums ? op_.whole_sums.element<float>(sample, c, which)
                                                  : own[which * stride + c]);
        std::fill_n(terms_.in(workspace, sample) + which * stride + first, size,
                    static_cast<float>(sum / count));
      }
    }
  }

  void write_block(std::byte* workspace, int64_t sample, int64_t block) const {
    if (!op_.dx) return;
    const float* terms = terms_.in(workspace, sample);
    for (int64_t h = blocks_[block].first; h < blocks_[block].end(); ++h) {
      NormRow row = tables_.row(workspace, sample, h);
      if (parks_dz_) row.silu = false;
      simd_table<GroupNormKernels>(cpu_).input_gradient(
          row, Matrix::of(parks_dz_ ? op_.dx : op_.dy, sample, h), terms, terms + tables_.stride(),
          Matrix::of(op_.dx_residual, sample, h), Matrix::of(op_.dx, sample, h));
    }
  }

  GroupNormBackward op_;
  Cpu cpu_;
  Blocks blocks_;
  WorkspaceLayout layout_;
  ChannelTables tables_;
  Slot<float> block_sums_, sample_sums_, terms_, total_;
  bool needs_sums_, parks_dz_;
};

}  // namespace

Plan plan_on_cpu(const GroupNormRowStats& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    const Blocks blocks = row_blocks_of(op.x);
    cpu.parallel_for(op.x.shape[0] * blocks.count(), [&](int64_t task, int) {
      compute_row_stats(op, task / blocks.count(), blocks[task % blocks.count()], cpu);
    });
  });
}

Plan plan_on_cpu(const GroupNormMerge& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    cpu.parallel_for(op.stats.shape[0], [&](int64_t sample, int) { merge_stats(op, sample); });
  });
}

Plan plan_on_cpu(const GroupNormForward& op, Cpu cpu) {
  const View& x = op.norm.x;
  const int64_t groups = op.norm.desc.groups;
  const Blocks blocks = row_blocks_of(x);
  WorkspaceLayout layout;
  const ChannelTables tables(op.norm, layout);
  const auto row_slot = layout.reserve(op.stats_given ? 0 : x.shape[0] * x.shape[1] * groups * 2);

  const auto run = [=](std::byte* workspace) {
    const View row_stats =
        View::dense(row_slot.in(workspace), DType::f32, {x.shape[0], x.shape[1], groups, 2});
    const GroupNormRowStats rows{x, row_stats};
    const GroupNormMerge merge{row_stats, op.norm.stats, x.shape[2] * tables.group_size(),
                               op.norm.desc.eps};
    tables.fill_affine(workspace, cpu);
    in_three_phases(
        cpu, x.shape[0], blocks.count(),
        [&](int64_t sample, int64_t block) {
          if (!op.stats_given) compute_row_stats(rows, sample, blocks[block], cpu);
        },
        [&](int64_t sample) {
          if (!op.stats_given) merge_stats(merge, sample);
          tables.fill_stats(workspace, sample);
        },
        [&](int64_t sample, int64_t block) {
          for (int64_t h = blocks[block].first; h < blocks[block].end(); ++h)
            simd_table<GroupNormKernels>(cpu).apply(tables.row(workspace, sample, h),
                                                    Matrix::of(op.y, sample, h));
        });
  };
  return {layout.bytes(), run};
}

Plan plan_on_cpu(const GroupNormBackward& op, Cpu cpu) { return Plan::of(Backward(op, cpu)); }

}  // namespace ht
