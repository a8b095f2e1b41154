// One rank's membership of a group: joining, leaving, and the order of its collectives.
#pragma once

#include <functional>
#include <memory>

#include "comm/liveness.hpp"
#include "comm/transport.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace ht {

// What a collective works with once its turn has come.
struct Channel {
  static constexpr int64_t kInboxBytes = int64_t{512} << 10;

  int rank, size;
  const Call& call;
  Transport& transport;
  std::byte* inboxes;  // kInboxBytes for each rank
  Cpu cpu;

  void exchange(std::span<const Transfer> by_rank) const { transport.exchange(call, by_rank); }
};

class Group {
 public:
  explicit Group(const ht_group_desc& desc);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  int rank() const { return desc_.rank; }
  int size() const { return desc_.size; }

  void abort(const std::string& reason);
  // Throws the group's failure, if it has one or a rank is gone.
  void check_usable(const Call& call);

  // If so, a collective is at most a copy. Refuses a GPU in a larger group.
  bool is_alone_on_gpu(const Stream& stream) const;
  // Queues a collective after the group's previous one, on whichever stream that was.
  Marker enqueue(Stream& stream, Call call, std::function<void(const Channel&)> collective);

 private:
  void wait_for_everyone();

  ht_group_desc desc_;
  std::string name_;
  Allocator::Buffer inboxes_;
  Segment segment_;
  Liveness liveness_;
  std::unique_ptr<Transport> transport_;
  uint64_t calls_ = 0;
  Marker last_;
};

}  // namespace ht
