// Calls an op that needs scratch memory, giving it exactly what its query asks for, full of NaN and
// at the alignment that leaves it the least room.
#pragma once

#include "tests/support/buffer.hpp"
#include "tests/support/stream.hpp"

namespace ht::test {

template <class Args>
struct Op {
  ht_status (*query)(const Args*, const ht_stream*, size_t*);
  ht_status (*launch)(const Args*, ht_workspace, ht_stream*);

  // Fills in struct_size, and waits for the op.
  void run(Args args, const Stream& stream) const {
    args = sized(args);
    size_t bytes = 0;
    check(query(&args, stream, &bytes));
    const Buffer workspace(static_cast<int64_t>(bytes), 1);
    stream.finish(launch(&args, {workspace.data(), bytes}, stream));
  }

  // The status for arguments that should be refused. The query need not see what is wrong.
  ht_status attempt(Args args, const Stream& stream) const {
    args = sized(args);
    size_t bytes = 0;
    if (query(&args, stream, &bytes) != HT_OK) bytes = 0;
    const Buffer workspace(static_cast<int64_t>(bytes), 1);
    const ht_status status = launch(&args, {workspace.data(), bytes}, stream);
    stream.sync();
    return status;
  }
};

#define HT_TEST_OP(NAME) \
  Op { ht_##NAME##_workspace, ht_##NAME }

template <class Args>
Op(ht_status (*)(const Args*, const ht_stream*, size_t*),
   ht_status (*)(const Args*, ht_workspace, ht_stream*)) -> Op<Args>;

inline constexpr auto kAttentionForward = HT_TEST_OP(attention_forward);
inline constexpr auto kAttentionBackward = HT_TEST_OP(attention_backward);
inline constexpr auto kChannelSums = HT_TEST_OP(channel_sums);
inline constexpr auto kConvForward = HT_TEST_OP(conv2d_forward);
inline constexpr auto kConvBackward = HT_TEST_OP(conv2d_backward);
inline constexpr auto kGemm = HT_TEST_OP(gemm);
inline constexpr auto kGroupNormForward = HT_TEST_OP(group_norm_forward);
inline constexpr auto kGroupNormApply = HT_TEST_OP(group_norm_apply);
inline constexpr auto kGroupNormBackward = HT_TEST_OP(group_norm_backward);

#undef HT_TEST_OP

}  // namespace ht::test
