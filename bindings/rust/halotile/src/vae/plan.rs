use std::{fs::File, ptr};

use super::{shape_of, Vae};
use crate::error::{check, number, refuse};
use crate::lower::sized;
use crate::tensor::dense;
use crate::{sys, DType, Group, Result, Stream};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Half {
    #[default]
    Decoder,
    Encoder,
}

/// Where what does not fit may go.
#[derive(Clone, Copy, Debug, Default)]
pub enum Spill<'a> {
    #[default]
    Nowhere,
    ToHost,
    /// Open to read and write. It is overwritten, and serves one pass or tape at a time.
    ToFile(&'a File),
}

#[derive(Clone, Copy, Default)]
pub struct PlanOptions<'a> {
    pub half: Half,
    /// Of the computation.
    pub dtype: DType,
    /// The most that a rank takes of its device, beyond the caller's tensors.
    pub memory_bytes: Option<usize>,
    pub spill: Spill<'a>,
    /// Whether backward gives the input's gradient.
    pub input_gradient: bool,
    /// Those that backward gives, with an entry a weight.
    pub weight_gradients: Option<&'a [bool]>,
    /// Its ranks plan and run together, on the same weights and input. Each gets the whole result.
    pub group: Option<&'a Group>,
}

/// The fastest schedule that fits, for one half of a VAE at one size.
pub struct Plan<'a> {
    pub(super) raw: *mut sys::ht_vae_plan,
    pub(super) weight_count: usize,
    pub(super) spill: Spill<'a>,
    info: sys::ht_vae_plan_info,
}

pub(super) fn require_one_a_weight(name: &str, count: usize, weights: usize) -> Result {
    if count == weights {
        return Ok(());
    }
    refuse(format!("{name} has {count} entries, but needs one for each of Vae::weights: {weights}"))
}

impl<'a> Plan<'a> {
    /// It serves any stream with this one's settings.
    pub fn new(
        vae: &Vae,
        input_shape: &[usize],
        options: PlanOptions<'a>,
        stream: &Stream,
    ) -> Result<Self> {
        let weight_count = vae.weights.len();
        if let Some(wanted) = options.weight_gradients {
            require_one_a_weight("weight_gradients", wanted.len(), weight_count)?;
        }
        let (sizes, ..) = dense(input_shape)?;
        let input = sys::ht_tensor {
            rank: input_shape.len() as i32,
            dtype: sys::HT_FLOAT32,
            shape: sizes.as_ptr(),
            ..Default::default()
        };
        let desc = sized!(ht_vae_plan_desc {
            encodes: (options.half == Half::Encoder).into(),
            input: &input,
            dtype: options.dtype as u32,
            // To C, 0 is no limit.
            memory_bytes: number(
                "memory_bytes",
                options.memory_bytes.map_or(0, |most| most.max(1))
            )?,
            spill: match options.spill {
                Spill::Nowhere => sys::HT_SPILL_NOWHERE,
                Spill::ToHost => sys::HT_SPILL_TO_HOST,
                Spill::ToFile(_) => sys::HT_SPILL_TO_FILE,
            },
            input_gradient: options.input_gradient.into(),
            weight_gradients: options
                .weight_gradients
                .map_or(ptr::null(), |all| all.as_ptr().cast()),
            group: options.group.map_or(ptr::null_mut(), Group::raw),
        });
        let info = sized!(ht_vae_plan_info {});
        let mut plan = Self { raw: ptr::null_mut(), weight_count, spill: options.spill, info };
        // SAFETY: what desc points to outlives the call.
        check(unsafe { sys::ht_vae_plan_create(vae.raw, &desc, stream.raw(), &mut plan.raw) })?;
        check(unsafe { sys::ht_vae_plan_describe(plan.raw, &mut plan.info) })?;
        Ok(plan)
    }

    pub fn output_shape(&self) -> Vec<usize> {
        shape_of(&self.info.output_shape, self.info.output_rank)
    }

    /// Exactly what a run takes of this rank's device.
    pub fn memory_bytes(&self) -> usize {
        self.info.memory_bytes as usize
    }

    pub fn spill_bytes(&self) -> usize {
        self.info.spill_bytes as usize
    }
}

impl Drop for Plan<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, or null.
        unsafe { sys::ht_vae_plan_destroy(self.raw) };
    }
}
