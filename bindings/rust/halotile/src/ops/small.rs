use crate::lower::c_enum;
use crate::{Tensor, TensorMut};

c_enum! {
    Activation { None = HT_ACTIVATION_NONE, Silu = HT_ACTIVATION_SILU, Gelu = HT_ACTIVATION_GELU }
}

c_enum! {
    Distribution { Normal = HT_RANDOM_NORMAL, Uniform = HT_RANDOM_UNIFORM }
}

desc! {
    /// A `scale` of 0 means 1.
    Random: ht_random_desc {
        distribution: Distribution, seed: u64, purpose: u32, scale: f32, offset: f64,
    }
}

desc! {
    /// A `max_period` of 0 means 10,000.
    TimestepEmbedding: ht_timestep_embedding_desc {
        cosines_first: bool, frequency_shift: f32, max_period: f32,
    }
}

methods! {
    's;
    /// Converts between floats. It is also how data enters and leaves a GPU.
    copy = ht_copy(x: Tensor<'s>, y: TensorMut<'s>);
    fill = ht_fill(value: f32, y: TensorMut<'s>);
    /// Inputs broadcast, here and in the next four, and the output may be one of them.
    add = ht_add(a: Tensor<'s>, b: Tensor<'s>, y: TensorMut<'s>);
    /// `y = alpha * a + beta * b`.
    mix = ht_mix(alpha: Tensor<'s>, a: Tensor<'s>, beta: Tensor<'s>, b: Tensor<'s>, y: TensorMut<'s>);
    clamp = ht_clamp(x: Tensor<'s>, low: f32, high: f32, y: TensorMut<'s>);
    silu_forward = ht_silu_forward(x: Tensor<'s>, y: TensorMut<'s>);
    silu_backward = ht_silu_backward(x: Tensor<'s>, dy: Tensor<'s>, dx: TensorMut<'s>);
    /// From `[N,H,W,C]` to `[N,2H,2W,C]`, by nearest neighbours.
    upsample2x_forward = ht_upsample2x_forward(x: Tensor<'s>, y: TensorMut<'s>);
    upsample2x_backward = ht_upsample2x_backward(dy: Tensor<'s>, dx: TensorMut<'s>);
    /// `y[n] = table[indices[n]]`. An index outside the table fails the stream.
    embedding_forward = ht_embedding_forward(table: Tensor<'s>, indices: Tensor<'s>, y: TensorMut<'s>);
    embedding_backward = ht_embedding_backward(indices: Tensor<'s>, dy: Tensor<'s>, dtable: TensorMut<'s>);
    timestep_embedding = ht_timestep_embedding(desc: TimestepEmbedding, timesteps: Tensor<'s>, y: TensorMut<'s>);
    /// Row n of `y` depends only on `desc` and on `sequences[n]`.
    random = ht_random(desc: Random, sequences: Tensor<'s>, y: TensorMut<'s>);
    /// The mean squared error of each row of `[N,E]`, and the gradient of their sum.
    mse_loss = ht_mse_loss(prediction: Tensor<'s>, target: Tensor<'s>, losses: TensorMut<'s>, dprediction: Option<TensorMut<'s>>);
}
