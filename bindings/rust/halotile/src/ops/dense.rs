use super::Activation;
use crate::{Tensor, TensorMut};

op! {
    /// `c = bias + residual + a b`. Transpose an operand with [`Tensor::permute`].
    Gemm<'s>: ht_gemm_args,
    needs { a: Tensor<'s>, b: Tensor<'s>, c: TensorMut<'s> }
    takes { bias: Tensor<'s>, residual: Tensor<'s>, prefer_vendor: bool }
    runs { ht_gemm_workspace, ht_gemm }
}

op! {
    /// The gradient of a bias: the sums of `[N,H,W,C]` for each sample, and in all.
    ChannelSums<'s>: ht_channel_sums_args,
    needs { x: Tensor<'s> }
    takes { per_sample: TensorMut<'s>, total: TensorMut<'s> }
    runs { ht_channel_sums_workspace, ht_channel_sums }
}

op! {
    /// `y = x * activation(gate)`.
    GluForward<'s>: ht_glu_forward_args,
    needs { activation: Activation, x: Tensor<'s>, gate: Tensor<'s>, y: TensorMut<'s> }
    takes {}
    runs { ht_glu_forward_workspace, ht_glu_forward }
}

op! {
    GluBackward<'s>: ht_glu_backward_args,
    needs {
        activation: Activation, x: Tensor<'s>, gate: Tensor<'s>, dy: Tensor<'s>,
        dx: TensorMut<'s>, dgate: TensorMut<'s>,
    }
    takes {}
    runs { ht_glu_backward_workspace, ht_glu_backward }
}
