#include "tests/gpusim/ptx/flow.hpp"

#include <algorithm>
#include <climits>
#include <numeric>
#include <queue>
#include <utility>

namespace gpusim::ptx {
namespace {

struct BasicBlock {
  int first, last;
  std::vector<int> next, previous;
};

void collect(const Operand& operand, std::vector<int>& registers) {
  if (operand.reg >= 0) registers.push_back(operand.reg);
  for (const Operand& part : operand.parts) collect(part, registers);
}

bool ends_thread(const Statement& statement) {
  return statement.opcode == "ret" || statement.opcode == "exit" || statement.opcode == "trap";
}

std::vector<BasicBlock> find_blocks(const std::vector<Statement>& statements) {
  const auto count = static_cast<int>(statements.size());
  std::vector<bool> starts(count + 1);
  starts[0] = true;
  for (int i = 0; i < count; ++i) {
    if (statements[i].target >= 0) starts[statements[i].target] = true;
    if (statements[i].target >= 0 || ends_thread(statements[i])) starts[i + 1] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<int> block_of(count + 1, -1);
  for (int i = 0; i < count; ++i) {
    if (starts[i]) blocks.push_back({i, i});
    blocks.back().last = i;
    block_of[i] = static_cast<int>(blocks.size()) - 1;
  }
  for (const BasicBlock& block : blocks) {
    const auto link = [&, from = block_of[block.first]](int statement) {
      if (statement == count) return;
      blocks[from].next.push_back(block_of[statement]);
      blocks[block_of[statement]].previous.push_back(from);
    };
    const Statement& last = statements[block.last];
    if (last.target >= 0) link(last.target);
    if (last.guard >= 0 || (last.target < 0 && !ends_thread(last))) link(block.last + 1);
  }
  return blocks;
}

// Reverse post-order. Entering later text first keeps the text's order where it is free to.
std::vector<uint32_t> rank_statements(std::vector<BasicBlock> blocks, size_t statements) {
  std::vector<uint32_t> rank(statements + 1, statements);
  std::vector<bool> entered(blocks.size());
  for (BasicBlock& block : blocks) std::ranges::sort(block.next);
  size_t unranked = statements;
  for (std::vector<int> stack{0}; !stack.empty() && !blocks.empty();) {
    BasicBlock& block = blocks[stack.back()];
    entered[stack.back()] = true;
    if (block.next.empty()) {
      for (int i = block.last; i >= block.first; --i) rank[i] = --unranked;
      stack.pop_back();
      continue;
    }
    if (!entered[block.next.back()]) stack.push_back(block.next.back());
    block.next.pop_back();
  }
  return rank;
}

struct Life {
  int first = INT_MAX, last = -1;
  std::vector<int> needed_on_entry, overwritten_in;  // basic blocks, in order

  void cover(int statement) {
    first = std::min(first, statement), last = std::max(last, statement);
  }
};

std::vector<Life> find_lives(const Function& function, const std::vector<BasicBlock>& blocks,
                             std::vector<bool>& ever_read) {
  std::vector<Life> lives(function.register_bits.size());
  const auto ends_with = [](const std::vector<int>& list, int block) {
    return !list.empty() && list.back() == block;
  };
  for (int block = 0; block < std::ssize(blocks); ++block) {
    for (int i = blocks[block].first; i <= blocks[block].last; ++i) {
      const Uses uses = uses_of(function.statements[i]);
      for (const int reg : uses.read) {
        ever_read[reg] = true;
        lives[reg].cover(i);
        if (!ends_with(lives[reg].overwritten_in, block))
          lives[reg].needed_on_entry.push_back(block);
      }
      for (const int reg : uses.written) {
        lives[reg].cover(i);
        if (function.statements[i].guard < 0) lives[reg].overwritten_in.push_back(block);
      }
    }
  }
  std::vector<const Life*> visitor(blocks.size());
  for (Life& life : lives) {
    while (!life.needed_on_entry.empty()) {
      const int block = life.needed_on_entry.back();
      life.needed_on_entry.pop_back();
      if (std::exchange(visitor[block], &life) == &life) continue;
      life.cover(blocks[block].first);
      for (const int before : blocks[block].previous) {
        life.cover(blocks[before].last);
        if (!std::ranges::binary_search(life.overwritten_in, before))
          life.needed_on_entry.push_back(before);
      }
    }
  }
  return lives;
}

// A linear scan.
void share_slots(const Function& function, const std::vector<Life>& lives, Flow& flow) {
  std::vector<int> order(lives.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int reg) { return lives[reg].first; });
  using Lease = std::pair<int, uint32_t>;  // the last statement, and the slot
  std::priority_queue<Lease, std::vector<Lease>, std::greater<>> leases[2];
  for (const int reg : order) {
    if (lives[reg].last < 0) continue;
    const int wide = function.register_bits[reg] == 64 ? 1 : 0;
    if (!leases[wide].empty() && leases[wide].top().first < lives[reg].first) {
      flow.slot[reg] = leases[wide].top().second;
      leases[wide].pop();
    } else {
      flow.slot[reg] = std::exchange(flow.slots, flow.slots + 1 + wide);
    }
    leases[wide].emplace(lives[reg].last, flow.slot[reg]);
  }
}

}  // namespace

Uses uses_of(const Statement& statement) {
  const std::string_view opcode = statement.opcode;
  const bool only_reads = opcode.starts_with("nanosleep") ||
                          (opcode.starts_with("bar") && opcode.find(".red") > opcode.size());
  Uses uses;
  if (statement.guard >= 0) uses.read.push_back(statement.guard);
  for (const Operand& operand : statement.operands) {
    const bool is_result =
        &operand == statement.operands.data() && operand.kind != Operand::kAddress && !only_reads;
    if (is_result) collect(operand, uses.written);
    if (!is_result || opcode.starts_with("wgmma")) collect(operand, uses.read);
  }
  return uses;
}

Flow analyse(const Function& function) {
  const std::vector<BasicBlock> blocks = find_blocks(function.statements);
  Flow flow{.slot = std::vector<uint32_t>(function.register_bits.size()),
            .ever_read = std::vector<bool>(function.register_bits.size()),
            .rank = rank_statements(blocks, function.statements.size())};
  share_slots(function, find_lives(function, blocks, flow.ever_read), flow);
  return flow;
}

}  // namespace gpusim::ptx
