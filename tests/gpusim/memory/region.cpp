#include "tests/gpusim/memory/region.hpp"

#include <algorithm>
#include <utility>

#include "tests/gpusim/base/fault.hpp"

namespace gpusim {
namespace {

// A large calloc costs nothing until it is touched, so a launch pays only for what it uses.
template <class T>
T* zeroed(uint64_t count) {
  void* memory = std::calloc(count + 1, sizeof(T));
  if (memory == nullptr)
    stop(text("unsupported: this host has no room for ", count * sizeof(T), " bytes; try --dry"));
  return static_cast<T*>(memory);
}

bool both_atomic(const Access& a, const Access& b) {
  const Atomicity least = a.cluster == b.cluster ? Atomicity::cluster : Atomicity::device;
  return a.atomicity >= least && b.atomicity >= least;
}

// 0 within a warp, whose lanes are neighbouring agents, 1 within a cluster, and otherwise 2.
int distance(const Access& a, const Access& b) {
  if (a.cluster != b.cluster) return 2;
  return std::abs(static_cast<int>(a.agent) - static_cast<int>(b.agent)) < kLanes ? 0 : 1;
}

bool are_near(const Access& a, const Access& b) {
  return a.statement == b.statement && a.time == b.time && distance(a, b) == 0;
}

Access choose_rival(const Access& last, const Access& rival, const Accessor& by) {
  if (by.follows(rival)) return by.follows(last) ? Access{} : last;
  return by.follows(last) || distance(last, by.access) < distance(rival, by.access) ? rival : last;
}

}  // namespace

Region::Region(uint64_t bytes, bool shared)
    : size_(bytes),
      shared_(shared),
      data_(zeroed<std::byte>(bytes + 16)),
      written_(zeroed<uint16_t>(bytes / 16)),
      pages_(zeroed<Page>(bytes / kPageBytes)) {}

Region::~Region() {
  forget_accesses();
  std::free(pages_);
  std::free(written_);
  std::free(data_);
}

void Region::forget_accesses() {
  for (Page* page : used_pages_) std::free(std::exchange(page->cells, nullptr));
  used_pages_.clear();
}

void Region::refine(Page& page, int cell_shift) {
  const uint64_t count = kPageBytes >> cell_shift;
  Cell* cells = zeroed<Cell>(count);
  if (page.cells == nullptr) used_pages_.push_back(&page);
  for (uint64_t i = 0; i < count && page.cells != nullptr; ++i)
    cells[i] = page.cells[i >> (page.cell_shift - cell_shift)];
  std::free(page.cells);
  page = {cell_shift, cells};
}

template <class Visit>
inline void Region::visit_cells(uint64_t offset, uint32_t bytes, const Visit& visit) {
  Page& page = pages_[offset / kPageBytes];
  const int widest = std::countr_zero(offset | bytes);
  if (page.cells == nullptr || widest < page.cell_shift) [[unlikely]]
    refine(page, widest);
  Cell* cell = page.cells + (offset % kPageBytes >> page.cell_shift);
  for (const Cell* end = cell + (bytes >> page.cell_shift); cell < end; ++cell) visit(*cell);
}

inline void Region::check_write(const Access& last, uint64_t offset, const Accessor& by,
                                bool writes) const {
  if (last.time == 0) return;
  if (!by.follows(last)) {
    if (both_atomic(last, by.access)) return;
    throw Race{Race::kUnordered, this, offset, by.lane(), last, writes, true};
  }
  if (!by.access.async_proxy) return;
  // Between clusters, even one asynchronous access reaches another only by way of a thread.
  const bool same_proxy = last.async_proxy && last.cluster == by.access.cluster;
  if (!same_proxy && !by.follows(last, by.knows->proxied[shared_ ? 1 : 0]))
    throw Race{Race::kUnfenced, this, offset, by.lane(), last, writes, true};
}

inline void Region::check_writes(const Cell& cell, uint64_t offset, const Accessor& by,
                                 bool writes) const {
  check_write(cell.write, offset, by, writes);
  // Whoever draws a counter's last ticket has seen the other updates, and may reset it.
  if (cell.write.atomicity != Atomicity::none && !(writes && cell.write.fetches))
    check_write(cell.rival, offset, by, writes);
}

void Region::read(uint64_t offset, uint32_t bytes, const Accessor& by) {
  const Access now = by.access;
  visit_cells(offset, bytes, [&](Cell& cell) {
    check_writes(cell, offset, by, false);
    Access& newest = cell.reads[0];
    Access& other = cell.reads[1];
    if (newest.cluster == now.cluster && newest.agent == now.agent) {
      if (now.time >= newest.time) newest = now;
      return;
    }
    const bool spare = other.time == 0 || !are_near(newest, now);
    if (spare && other.time != kInFlight && !by.follows(newest)) other = newest;
    newest = now;
  });
}

void Region::write(uint64_t offset, uint32_t bytes, const Accessor& by) {
  visit_cells(offset, bytes, [&](Cell& cell) {
    check_writes(cell, offset, by, true);
    for (const Access& read : cell.reads)
      if (!by.follows(read) && !both_atomic(read, by.access))
        throw Race{Race::kUnordered, this, offset, by.lane(), read, true, false};
    if (by.access.atomicity == Atomicity::none) {
      cell = {.write = by.access};
    } else {
      cell.rival = choose_rival(cell.write, cell.rival, by);
      cell.write = by.access;
    }
  });
  written_[offset / 16] |= ((1U << bytes) - 1) << offset % 16;
}

void Region::end(uint64_t offset, uint32_t bytes, const Access& ended) {
  visit_cells(offset, bytes, [&](Cell& cell) {
    for (Access* access : {&cell.write, &cell.reads[0], &cell.reads[1], &cell.rival})
      if (access->time == kInFlight && access->agent == ended.agent &&
          access->cluster == ended.cluster)
        *access = ended;
  });
}

void Region::set_written(uint64_t offset, uint64_t bytes, bool written) {
  for (const uint64_t end = offset + bytes; offset < end; offset = offset / 16 * 16 + 16) {
    const uint32_t bits = ((1U << std::min<uint64_t>(end - offset, 16)) - 1) << offset % 16;
    uint16_t& word = written_[offset / 16];
    word = written ? word | bits : word & ~bits;
  }
}

uint64_t Region::run_end(uint64_t offset, uint64_t bytes, bool written) const {
  const uint64_t end = offset + bytes;
  for (; offset < end; offset = offset / 16 * 16 + 16) {
    const uint32_t others = (written_[offset / 16] ^ (written ? 0xffffU : 0)) >> offset % 16;
    if (others != 0) return std::min(end, offset + std::countr_zero(others));
  }
  return end;
}

}  // namespace gpusim
