#include "tests/support/attention.hpp"

namespace ht::test {

Results run_attention(const ht_attention_desc* desc, const AttentionTensors& in,
                      const Stream& stream, Layouts layouts) {
  const auto like = [&](const Tensor& model) {
    return Tensor(model.view().dtype, model.shape(), layouts.next());
  };
  const Tensor out = like(in.dout), dq = like(in.q), dk = like(in.k), dv = like(in.v);
  const Tensor lse(HT_FLOAT32, Shape(out.shape().begin(), out.shape().end() - 1), layouts.next());
  kAttentionForward.run({0, desc, in.q, in.k, in.v, in.mask, out, lse}, stream);
  kAttentionBackward.run({0, desc, in.q, in.k, in.v, in.mask, out, lse, in.dout, dq, dk, dv},
                         stream);
  return {{"out", out.read()},
          {"lse", lse.read()},
          {"dq", dq.read()},
          {"dk", dk.read()},
          {"dv", dv.read()}};
}

}  // namespace ht::test
