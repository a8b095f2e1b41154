use crate::{Tensor, TensorMut};

op! {
    /// `padded` is this rank's `part`, between the slices `before` and `after` it along `dim`.
    HaloForward<'s>: ht_halo_args,
    needs { dim: i32, before: i64, after: i64, part: Tensor<'s>, padded: TensorMut<'s> }
    takes { zero_pads: bool }
    shards { ht_halo_forward_workspace, ht_halo_forward }
}

op! {
    /// The gradient of `part`, from that of `padded`.
    HaloBackward<'s>: ht_halo_args,
    needs { dim: i32, before: i64, after: i64, padded: Tensor<'s>, part: TensorMut<'s> }
    takes { zero_pads: bool }
    shards { ht_halo_backward_workspace, ht_halo_backward }
}
