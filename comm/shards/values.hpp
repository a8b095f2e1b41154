// The values that one rank keeps, on its device or on the host.
#pragma once

#include "comm/shards/layout.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace ht {

class LocalValues {
 public:
  // Queues their zeroing.
  LocalValues(const ShardLayout& layout, int rank, const ht_allocator* allocator, Stream& stream);

  std::byte* of_parameter(int parameter) const { return addresses_[parameter]; }
  // For a unit that is plain in the form wanted.
  std::byte* of_unit(int unit) const { return addresses_[layout_.units[unit].parameters[0]]; }
  // For any other: queues the writing of its kept bytes in that form.
  void pack(int unit, Form form, std::byte* to, Stream& stream) const;

 private:
  const ShardLayout& layout_;
  int rank_;
  std::vector<Allocator::Buffer> blocks_;
  std::vector<std::byte*> addresses_;
};

}  // namespace ht
