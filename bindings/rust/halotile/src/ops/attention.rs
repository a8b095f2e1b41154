use crate::{Tensor, TensorMut};

desc! {
    /// A `scale` of 0 means 1 / sqrt(D).
    Attention: ht_attention_desc { scale: f32, causal: bool, causal_offset: i64 }
}

op! {
    /// Fused attention on `[B,H,L,D]`. Backward needs `lse`.
    AttentionForward<'s>: ht_attention_forward_args,
    needs { q: Tensor<'s>, k: Tensor<'s>, v: Tensor<'s>, out: TensorMut<'s> }
    takes { desc: Attention, mask: Tensor<'s>, lse: TensorMut<'s> }
    runs { ht_attention_forward_workspace, ht_attention_forward }
    shards { ht_sharded_attention_forward_workspace, ht_sharded_attention_forward }
}

op! {
    AttentionBackward<'s>: ht_attention_backward_args,
    needs {
        q: Tensor<'s>, k: Tensor<'s>, v: Tensor<'s>, out: Tensor<'s>, lse: Tensor<'s>,
        dout: Tensor<'s>, dq: TensorMut<'s>, dk: TensorMut<'s>, dv: TensorMut<'s>,
    }
    takes { desc: Attention, mask: Tensor<'s> }
    runs { ht_attention_backward_workspace, ht_attention_backward }
    shards { ht_sharded_attention_backward_workspace, ht_sharded_attention_backward }
}

op! {
    /// ReLU linear attention on `[B,H,L,D]`. `state` is `[B,H,D,Dv+1]`.
    LinearAttentionForward<'s>: ht_linear_attention_forward_args,
    needs { q: Tensor<'s>, k: Tensor<'s>, v: Tensor<'s>, out: TensorMut<'s>, state: TensorMut<'s> }
    takes { eps: f32 }
    runs { ht_linear_attention_forward_workspace, ht_linear_attention_forward }
}

op! {
    LinearAttentionBackward<'s>: ht_linear_attention_backward_args,
    needs {
        q: Tensor<'s>, k: Tensor<'s>, v: Tensor<'s>, state: Tensor<'s>, dout: Tensor<'s>,
        dq: TensorMut<'s>, dk: TensorMut<'s>, dv: TensorMut<'s>,
    }
    takes { eps: f32 }
    runs { ht_linear_attention_backward_workspace, ht_linear_attention_backward }
}
