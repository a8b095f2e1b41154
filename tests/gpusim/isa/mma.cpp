// mma.sync, and the instructions that move its 8 by 8 matrices.
#include "tests/gpusim/isa/tensor_core.hpp"

namespace gpusim {
namespace {

// A register of 32 lanes is such a matrix of 16-bit elements, row by row.
using Matrix = std::array<uint16_t, 64>;

Matrix transposed(const Matrix& matrix) {
  Matrix result;
  for (int i = 0; i < 64; ++i) result[i] = matrix[i % 8 * 8 + i / 8];
  return result;
}

void multiply(Decoder& d) {
  d.require({"sync", "aligned", "row", "col", "f32", "f32"});
  const int depth = 4 << d.require_any({"m16n8k4", "m16n8k8", "m16n8k16"});
  const Type type = d.take_type();
  if (!type.is_float() || d.take_type().format != type.format) throw Unsupported{};
  const Format format = type.format;
  const std::vector<Value> to = d.values(0), a = d.values(1), b = d.values(2), c = d.values(3);
  d.needs_whole_warp();
  d.emit([=](Warp& warp, Mask lanes) {
    require_all_lanes(lanes);
    TileB tile;
    for (size_t i = 0; i < b.size(); ++i) {
      for (int column = 0; column < 8; ++column) {
        float part[8];
        unpack(format, warp.read(b[i]) + 4 * column, part);
        for (int k = 0, count = chunk_elements(format); k < count; ++k)
          tile.at[i * count + k][column] = part[k];
      }
    }
    Sums sums;
    for (int i = 0; i < 4; ++i) sums.from[i] = warp.read(c[i]), sums.to[i] = warp.write(to[i]);
    multiply_add(a_from_registers(warp, a, format), tile, format, depth, sums);
    ++warp.grid.counters.matrix_instructions;
    warp.grid.counters.multiply_adds += 16 * 8 * depth;
  });
}

// Lane 8 * i + r gives the address of row r of matrix i.
void move_matrices(Decoder& d) {
  const bool stores = d.opcode == "stmatrix", transposes = d.take("trans");
  d.require({"sync", "aligned", "m8n8", "b16"});
  d.require_any({"x1", "x2", "x4"});
  const Address address = d.address(stores ? 0 : 1, d.take_space());
  const std::vector<Value> registers = d.values(stores ? 1 : 0);
  d.needs_whole_warp();
  d.emit([=](Warp& warp, Mask lanes) {
    require_all_lanes(lanes);
    Port port(warp, address.space);
    port.count(address, kAllLanes >> (kLanes - 8 * registers.size()), 16, stores);
    std::array<Matrix, 4> matrices;
    for (size_t i = 0; i < registers.size() && stores; ++i) {
      matrices[i] = load<Matrix>(warp.read(registers[i]));
      if (transposes) matrices[i] = transposed(matrices[i]);
    }
    for (int lane = 0; lane < 8 * std::ssize(registers); ++lane) {
      Accessor by = warp.accessor(lane);
      uint16_t* row = &matrices[lane / 8][lane % 8 * 8];
      if (stores) {
        std::memcpy(port.write(by, address.of(warp, lane), 16).data(), row, 16);
      } else {
        by.access.agent = by.thread_agent = by.warp_agent;  // the row goes to other lanes
        std::memcpy(row, port.read(by, address.of(warp, lane), 16).data(), 16);
      }
    }
    for (size_t i = 0; i < registers.size() && !stores; ++i)
      store(warp.write(registers[i]), transposes ? transposed(matrices[i]) : matrices[i]);
  });
}

void transpose(Decoder& d) {
  d.require({"sync", "aligned", "m8n8", "trans", "b16"});
  d.needs_whole_warp();
  d.emit([to = d.value(0), from = d.value(1)](Warp& warp, Mask lanes) {
    require_all_lanes(lanes);
    store(warp.write(to), transposed(load<Matrix>(warp.read(from))));
  });
}

}  // namespace

Opcodes mma_opcodes() {
  return {{"mma", multiply},
          {"ldmatrix", move_matrices},
          {"stmatrix", move_matrices},
          {"movmatrix", transpose}};
}

}  // namespace gpusim
