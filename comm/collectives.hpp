// The calls of collectives.h: checks, and then one of the algorithms on the stream.
#pragma once

#include "comm/group.hpp"

namespace ht {

void all_gather(const Group& group, std::span<const ht_split> splits, Stream& stream);
void reduce_scatter(const Group& group, std::span<const ht_split> splits, ht_reduction reduction,
                    Stream& stream);
void all_reduce(const Group& group, std::span<const ht_tensor> tensors, ht_reduction reduction,
                Stream& stream);
void broadcast(const Group& group, const ht_tensor* tensor, int32_t root, Stream& stream);
void all_to_all(const Group& group, const ht_tensor* x, const int64_t* send_counts,
                const ht_tensor* y, const int64_t* receive_counts, Stream& stream);
void barrier(const Group& group, Stream& stream);
void send_receive(const Group& group, std::span<const ht_message> messages, Stream& stream);

}  // namespace ht
