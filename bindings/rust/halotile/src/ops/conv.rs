use std::ops::Range;

use super::Activation;
use crate::error::check;
use crate::lower::{c_enum, Held, Lower};
use crate::{sys, Queue, Result, Tensor, TensorMut};

c_enum! {
    /// `Auto` may be Winograd's; `Direct` does only the products in the formula.
    ConvAlgorithm { Auto = HT_CONV_AUTO, Direct = HT_CONV_DIRECT }
}

desc! {
    /// Strides and `groups` of 0 mean 1.
    Conv2d: ht_conv2d_desc {
        stride_h: i32, stride_w: i32, pad_top: i32, pad_bottom: i32, pad_left: i32, pad_right: i32,
        groups: i32, algorithm: ConvAlgorithm, whole_height: i64, x_first_row: i64,
        y_first_row: i64, upsample: bool, input_activation: Activation, allow_vendor: bool,
    }
}

impl Conv2d {
    /// With the same padding on all four sides.
    pub fn padded(pad: i32) -> Self {
        Self { pad_top: pad, pad_bottom: pad, pad_left: pad, pad_right: pad, ..Self::default() }
    }
}

impl<'s> Queue<'s, '_> {
    /// The input's rows, halo included, that a band of `y_rows` needs from `desc.y_first_row` on.
    pub fn conv2d_input_rows(
        &self,
        desc: Conv2d,
        weight: Tensor<'s>,
        y_rows: usize,
    ) -> Result<Range<usize>> {
        let mut held = Held::default();
        let (desc, weight) = (desc.lower(&mut held), weight.lower(&mut held));
        let (mut first, mut count) = (0, 0);
        // SAFETY: the arguments outlive the call.
        check(unsafe {
            sys::ht_conv2d_input_rows(
                desc,
                weight,
                y_rows as i64,
                self.raw(),
                &mut first,
                &mut count,
            )
        })?;
        Ok(first as usize..(first + count) as usize)
    }
}

op! {
    /// `x` is `[N,H,W,C]`, `weight` is `[K,R,S,C/groups]` and `y` is `[N,P,Q,K]`.
    Conv2dForward<'s>: ht_conv2d_forward_args,
    needs { x: Tensor<'s>, weight: Tensor<'s>, y: TensorMut<'s> }
    takes { desc: Conv2d, bias: Tensor<'s>, sample_bias: Tensor<'s>, residual: Tensor<'s> }
    runs { ht_conv2d_forward_workspace, ht_conv2d_forward }
    shards { ht_sharded_conv2d_forward_workspace, ht_sharded_conv2d_forward }
}

op! {
    Conv2dBackward<'s>: ht_conv2d_backward_args,
    needs { x: Tensor<'s>, weight: Tensor<'s>, dy: Tensor<'s> }
    takes {
        desc: Conv2d, dx_residual: Tensor<'s>, dx: TensorMut<'s>, dweight: TensorMut<'s>,
        dbias: TensorMut<'s>, dsample_bias: TensorMut<'s>,
    }
    runs { ht_conv2d_backward_workspace, ht_conv2d_backward }
    shards { ht_sharded_conv2d_backward_workspace, ht_sharded_conv2d_backward }
}

desc! {
    /// Causal with `pad_front` = D - 1.
    Conv3d: ht_conv3d_desc { stride_t: i32, pad_front: i32, pad_back: i32, frame: Conv2d }
}

op! {
    /// `x` is `[N,T,H,W,C]`, `weight` is `[K,D,R,S,C]` and `y` is `[N,O,P,Q,K]`.
    Conv3dForward<'s>: ht_conv3d_forward_args,
    needs { x: Tensor<'s>, weight: Tensor<'s>, y: TensorMut<'s> }
    takes { desc: Conv3d, bias: Tensor<'s>, residual: Tensor<'s> }
    runs { ht_conv3d_forward_workspace, ht_conv3d_forward }
}

op! {
    Conv3dBackward<'s>: ht_conv3d_backward_args,
    needs { x: Tensor<'s>, weight: Tensor<'s>, dy: Tensor<'s> }
    takes { desc: Conv3d, dx: TensorMut<'s>, dweight: TensorMut<'s>, dbias: TensorMut<'s> }
    runs { ht_conv3d_backward_workspace, ht_conv3d_backward }
}
