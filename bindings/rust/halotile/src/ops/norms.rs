use super::Activation;
use crate::{Tensor, TensorMut};

desc! {
    /// An `eps` of 0 means 1e-5.
    GroupNorm: ht_group_norm_desc { groups: i32, eps: f32, activation: Activation }
}

op! {
    /// `x` and `y` are `[N,H,W,C]`. Backward needs `stats`, which is `[N,groups,2]`.
    GroupNormForward<'s>: ht_group_norm_forward_args,
    needs { desc: GroupNorm, x: Tensor<'s>, y: TensorMut<'s>, stats: TensorMut<'s> }
    takes { weight: Tensor<'s>, bias: Tensor<'s> }
    runs { ht_group_norm_forward_workspace, ht_group_norm_forward }
    shards { ht_sharded_group_norm_forward_workspace, ht_sharded_group_norm_forward }
}

methods! {
    's;
    /// For an image in bands of rows: a band's `[N,H,groups,2]`.
    group_norm_row_stats = ht_group_norm_row_stats(desc: GroupNorm, x: Tensor<'s>, row_stats: TensorMut<'s>);
    /// From those of all rows, each of `W * C / groups` elements, to the whole image's `stats`.
    group_norm_merge_stats = ht_group_norm_merge_stats(desc: GroupNorm, row_stats: Tensor<'s>, row_elements: i64, stats: TensorMut<'s>);
}

op! {
    /// Forward on a band, given the whole image's `stats`.
    GroupNormApply<'s>: ht_group_norm_forward_args,
    needs { desc: GroupNorm, x: Tensor<'s>, y: TensorMut<'s>, stats: Tensor<'s> }
    takes { weight: Tensor<'s>, bias: Tensor<'s> }
    runs { ht_group_norm_apply_workspace, ht_group_norm_apply }
}

op! {
    /// A band first gives its `sums`, and then takes the total of all bands' as `whole_sums`.
    GroupNormBackward<'s>: ht_group_norm_backward_args,
    needs { desc: GroupNorm, x: Tensor<'s>, stats: Tensor<'s>, dy: Tensor<'s> }
    takes {
        weight: Tensor<'s>, bias: Tensor<'s>, dx_residual: Tensor<'s>, dx: TensorMut<'s>,
        dweight: TensorMut<'s>, dbias: TensorMut<'s>, sums: TensorMut<'s>, whole_sums: Tensor<'s>,
        whole_height: i64,
    }
    runs { ht_group_norm_backward_workspace, ht_group_norm_backward }
    shards { ht_sharded_group_norm_backward_workspace, ht_sharded_group_norm_backward }
}

desc! {
    /// An `eps` of 0 means 1e-5.
    LayerNorm: ht_layer_norm_desc { rms: bool, eps: f32 }
}

op! {
    /// LayerNorm or RMSNorm on `[B,L,C]`, after a gated residual and before adaLN and RoPE.
    LayerNormForward<'s>: ht_layer_norm_forward_args,
    needs { x: Tensor<'s>, y: TensorMut<'s> }
    takes {
        desc: LayerNorm, branch: Tensor<'s>, gate: Tensor<'s>, weight: Tensor<'s>,
        bias: Tensor<'s>, scale: Tensor<'s>, shift: Tensor<'s>, cos: Tensor<'s>, sin: Tensor<'s>,
        sum: TensorMut<'s>, stats: TensorMut<'s>,
    }
    runs { ht_layer_norm_forward_workspace, ht_layer_norm_forward }
}

op! {
    LayerNormBackward<'s>: ht_layer_norm_backward_args,
    needs { x: Tensor<'s>, stats: Tensor<'s>, dy: Tensor<'s> }
    takes {
        desc: LayerNorm, branch: Tensor<'s>, gate: Tensor<'s>, weight: Tensor<'s>,
        bias: Tensor<'s>, scale: Tensor<'s>, cos: Tensor<'s>, sin: Tensor<'s>, dsum: Tensor<'s>,
        dx: TensorMut<'s>, dbranch: TensorMut<'s>, dgate: TensorMut<'s>, dweight: TensorMut<'s>,
        dbias: TensorMut<'s>, dscale: TensorMut<'s>, dshift: TensorMut<'s>,
    }
    runs { ht_layer_norm_backward_workspace, ht_layer_norm_backward }
}
