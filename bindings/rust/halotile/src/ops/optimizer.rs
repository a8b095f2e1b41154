use crate::error::{check, number};
use crate::lower::{sized, Held, Lower};
use crate::{sys, Queue, Result, Tensor, TensorMut};

/// One parameter, or one shard of it, as flat arrays. The moments are fp32 and start at zero.
#[derive(Clone, Copy, Debug)]
pub struct AdamWTensors<'s> {
    pub parameter: TensorMut<'s>,
    pub gradient: Tensor<'s>,
    pub first_moment: TensorMut<'s>,
    pub second_moment: TensorMut<'s>,
    /// The parameter's exponential moving average.
    pub average: Option<TensorMut<'s>>,
    /// Gets the new parameter, in a dtype of its own.
    pub copy: Option<TensorMut<'s>>,
}

/// What changes from step to step is in tensors of one element, so that no step waits for the host.
#[derive(Clone, Copy, Debug)]
pub struct AdamW<'s> {
    pub rate: Tensor<'s>,
    /// `i64`, counted from 1.
    pub step: Tensor<'s>,
    pub gradient_scale: Option<Tensor<'s>>,
    /// Needed with `max_norm`. If it is not finite, nothing changes.
    pub gradient_norm: Option<Tensor<'s>>,
    pub average_decay: Option<Tensor<'s>>,
    pub betas: (f64, f64),
    pub eps: f64,
    pub weight_decay: f64,
    pub max_norm: Option<f64>,
}

impl<'s> AdamW<'s> {
    /// With betas of 0.9 and 0.999, and neither decay nor clipping.
    pub fn new(rate: impl Into<Tensor<'s>>, step: impl Into<Tensor<'s>>) -> Self {
        Self {
            rate: rate.into(),
            step: step.into(),
            gradient_scale: None,
            gradient_norm: None,
            average_decay: None,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.0,
            max_norm: None,
        }
    }
}

impl AdamWTensors<'_> {
    fn raw(&self) -> sys::ht_adamw_tensors {
        sys::ht_adamw_tensors {
            parameter: self.parameter.raw(),
            gradient: self.gradient.raw(),
            first_moment: self.first_moment.raw(),
            second_moment: self.second_moment.raw(),
            average: self.average.as_deref().map(Tensor::raw).unwrap_or_default(),
            copy: self.copy.as_deref().map(Tensor::raw).unwrap_or_default(),
        }
    }
}

impl<'s> Queue<'s, '_> {
    pub fn adamw_step(&self, settings: &AdamW<'s>, tensors: &[AdamWTensors<'s>]) -> Result {
        let held = &mut Held::default();
        let tensors: Vec<_> = tensors.iter().map(AdamWTensors::raw).collect();
        let args = sized!(ht_adamw_args {
            count: number("the count of tensors", tensors.len())?,
            tensors: tensors.as_ptr(),
            rate: settings.rate.lower(held),
            step: settings.step.lower(held),
            gradient_scale: settings.gradient_scale.lower(held),
            gradient_norm: settings.gradient_norm.lower(held),
            average_decay: settings.average_decay.lower(held),
            beta1: settings.betas.0,
            beta2: settings.betas.1,
            eps: settings.eps,
            weight_decay: settings.weight_decay,
            max_norm: settings.max_norm.lower(held),
        });
        // SAFETY: args points to what outlives the call, and its tensors belong to this scope.
        check(unsafe { sys::ht_adamw_step(&args, self.raw()) })
    }
}
