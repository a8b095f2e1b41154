// The public collectives: checks, and then one of the algorithms on the stream.
#pragma once

#include "comm/group.hpp"

namespace ht {

void all_gather(Group& group, const ht_tensor* part, const ht_tensor* whole, const int64_t* counts,
                Stream& stream);
void reduce_scatter(Group& group, const ht_tensor* whole, const ht_tensor* part,
                    const int64_t* counts, ht_reduction reduction, Stream& stream);
void all_reduce(Group& group, const ht_tensor* tensor, ht_reduction reduction, Stream& stream);
void broadcast(Group& group, const ht_tensor* tensor, int32_t root, Stream& stream);
void all_to_all(Group& group, const ht_tensor* x, const int64_t* send_counts, const ht_tensor* y,
                const int64_t* receive_counts, Stream& stream);
void barrier(Group& group, Stream& stream);

}  // namespace ht
