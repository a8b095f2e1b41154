// wgmma. Each warp computes its 16 rows when it issues one. But until a wait, shared memory counts
// as being read and the accumulator as unfinished, so that touching either is a fault.
//
// The four warps finish together: CUTLASS lets one thread free a stage for the whole warpgroup.
#include <algorithm>

#include "tests/gpusim/isa/tensor_core.hpp"
#include "tests/gpusim/isa/tensor_map.hpp"

namespace gpusim {
namespace {

constexpr int kWidestN = 256;

class SharedOperand {
 public:
  SharedOperand(Warp& warp, const Value& descriptor, Format format, bool mn_major)
      : port_(warp, Space::shared),
        by_(warp.accessor(kLanes - 1)),
        format_(format),
        mn_major_(mn_major) {
    const uint64_t bits = warp.get(descriptor, 0);
    const auto field = [&](int shift) {
      return static_cast<uint32_t>(bits >> shift & 0x3fff) * 16;
    };
    start_ = field(0), across_ = field(16), down_ = field(32);
    base_offset_ = bits >> 49 & 7;
    width_ = std::array<uint32_t, 4>{16, 128, 64, 32}[bits >> 62];
    if (mn_major && width_ == 16) std::swap(across_, down_);
    by_.thread_agent = by_.warp_agent;
    by_.access.agent = warp.cluster.warpgroup_agent(warp);
    by_.access.time = warp.matrix.issued;
    by_.access.async_proxy = true;
  }

  // Calls put(mn - first, k, value) for 8 rows of M or N, and a whole step of k.
  template <class Put>
  void read(uint32_t first, const Put& put) {
    const int count = chunk_elements(format_);
    float part[8];
    for (int i = 0; i < 16; ++i) {
      if (mn_major_) {
        unpack(format_, chunk(i, 2 * first), part);
        for (int mn = 0; mn < 8; ++mn) put(mn, i, part[mn]);
      } else {
        unpack(format_, chunk(first + i / 2, i % 2 * 16), part);
        for (int k = 0; k < count; ++k) put(i / 2, i % 2 * count + k, part[k]);
      }
    }
  }

 private:
  // Rows are `width_` bytes wide and come in groups of eight.
  const std::byte* chunk(uint32_t row, uint32_t byte) {
    const uint32_t plain = start_ + row / 8 * down_ + row % 8 * width_ +
                           (byte >> std::countr_zero(width_)) * across_ + (byte & (width_ - 1));
    return port_.read(by_, swizzle(plain, width_, base_offset_), 16).data();
  }

  Port port_;
  Accessor by_;
  Format format_;
  bool mn_major_;
  uint32_t start_, across_, down_, base_offset_, width_;
};

void claim_registers(MatrixState& matrix, const std::vector<Value>& sums,
                     const std::vector<Value>& a) {
  const auto require_fence = [&](uint32_t accessed_after) {
    if (matrix.fences == 0 || accessed_after > matrix.fences)
      fault(-1, "missing wgmma fence: no wgmma.fence follows the last use of this one's registers");
  };
  ++matrix.issued;
  for (const Value& value : a) {
    if (matrix.slots[value.slot].result_of > matrix.finished)
      fault(-1, "missing wgmma wait: operand A is an accumulator whose wgmma is in flight");
    require_fence(matrix.slots[value.slot].written_after);
  }
  for (const Value& value : sums) {
    MatrixState::Slot& slot = matrix.slots[value.slot];
    require_fence(std::max(slot.written_after, slot.read_after));
    slot.result_of = matrix.issued;
  }
}

void multiply(Decoder& d) {
  const std::string_view shape = d.take_suffix("m64n");
  d.require({"f32"});
  const Type type = d.take_type();
  const Format format = type.format;
  const int n = std::stoi(std::string(shape)), depth = 2 * chunk_elements(format);
  if (!type.is_float() || d.take_type().format != format || n > kWidestN) throw Unsupported{};
  const bool a_in_registers = d.operand(1).kind == ptx::Operand::kList;
  const std::vector<Value> sums = d.values(0), a = d.values(1);
  const Value b = d.value(2), keeps = d.value(3);
  const bool negates = d.number(4) != d.number(5);
  const bool a_mn_major = d.count() == 8 && d.number(6) != 0;
  const bool b_mn_major = d.count() > 6 && d.number(d.count() - 1) != 0;
  d.kernel.has_wgmma = true;

  d.emit([=](Warp& warp, Mask lanes) {
    require_all_lanes(lanes);
    claim_registers(warp.matrix, sums, a_in_registers ? a : std::vector<Value>{});
    TileA rows;
    if (a_in_registers) {
      rows = a_from_registers(warp, a, format);
    } else {
      SharedOperand from(warp, a[0], format, a_mn_major);
      for (int half = 0; half < 16; half += 8)
        from.read(warp.index % kGroupWarps * 16 + half,
                  [&](int m, int k, float value) { rows.at[half + m][k] = value; });
    }
    for (int i = 0; negates && i < 16 * depth; ++i) rows.at[i / depth][i % depth] *= -1;
    SharedOperand from(warp, b, format, b_mn_major);
    const bool adds = has(warp.true_lanes(keeps), 0);
    for (int first = 0; first < n; first += 8) {
      TileB columns;
      from.read(first, [&](int column, int k, float value) { columns.at[k][column] = value; });
      Sums tile;
      for (int i = 0; i < 4; ++i) {
        tile.to[i] = warp.write(sums[first / 2 + i]);
        tile.from[i] = adds ? tile.to[i] : nullptr;
      }
      multiply_add(rows, columns, format, depth, tile);
    }
    ++warp.cluster.own_changes;
    warp.grid.counters.matrix_instructions += warp.index % kGroupWarps == 0 ? 1 : 0;
    warp.grid.counters.multiply_adds += 16 * n * depth;
  });
}

void wait(Warp& warp, size_t may_remain) {
  MatrixState& matrix = warp.matrix;
  if (matrix.groups.size() > may_remain) {
    const auto end = matrix.groups.end() - static_cast<ptrdiff_t>(may_remain);
    const uint32_t last = end[-1];
    const size_t first_warp = warp.index / kGroupWarps * size_t{kGroupWarps};
    if (first_warp + kGroupWarps > warp.block.warps.size())
      fault(-1, "divergent barrier: wgmma needs a whole warpgroup of 128 threads");
    for (size_t i = first_warp; i < first_warp + kGroupWarps; ++i)
      if (warp.block.warps[i].matrix.issued < last) return warp.block_here();
    matrix.groups.erase(matrix.groups.begin(), end);
    matrix.finished = last;
  }
  // It also brings the lanes together: kernels then let one arrive for the whole warp.
  warp.order.meet(warp.active);
  warp.order.learn(warp.cluster.warpgroup_agent(warp), matrix.finished);
}

void wgmma(Decoder& d) {
  d.require({"sync", "aligned"});
  d.needs_whole_warp();
  if (d.take("fence")) return d.emit([](Warp& warp, Mask) { ++warp.matrix.fences; });
  if (d.take("commit_group"))
    return d.emit([](Warp& warp, Mask) { warp.matrix.groups.push_back(warp.matrix.issued); });
  if (d.take("wait_group"))
    return d.emit([may_remain = d.number(0)](Warp& warp, Mask) { wait(warp, may_remain); });
  d.require({"mma_async"});
  multiply(d);
}

}  // namespace

Opcodes wgmma_opcodes() { return {{"wgmma", wgmma}}; }

}  // namespace gpusim
