//! The exact VAE: diffusers' AutoencoderKL, AutoencoderDC and AutoencoderKLWan, in bounded memory
//! and on any number of ranks. Tensors have PyTorch's shapes, and latents are unscaled.

mod config;
mod pass;
mod plan;

use std::ptr;

pub use config::Config;
pub use pass::{Pass, Tape};
pub use plan::{Half, Plan, PlanOptions, Spill};

use crate::error::{c_text, check, copy_of};
use crate::lower::sized;
use crate::{sys, Result};

/// An architecture, without weights.
pub struct Vae {
    raw: *mut sys::ht_vae,
    weights: Vec<Weight>,
    info: Info,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    pub is_video: bool,
    pub latent_channels: usize,
    /// Pixels along a latent's side.
    pub scale: usize,
    /// T latent frames stand for 1 + (T - 1) * `time_scale` frames.
    pub time_scale: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weight {
    /// In diffusers.
    pub name: String,
    pub shape: Vec<usize>,
    pub half: Half,
}

fn shape_of(sizes: &[i64], rank: i32) -> Vec<usize> {
    sizes[..rank as usize].iter().map(|&size| size as usize).collect()
}

// SAFETY, throughout: the handle is ours, and what a call is given outlives it.
impl Vae {
    /// From the object in a diffusers `config.json`.
    pub fn new(config: &Config) -> Result<Self> {
        let mut held = config::Lowered::default();
        let mut vae = Self { raw: ptr::null_mut(), weights: Vec::new(), info: Info::default() };
        check(unsafe { sys::ht_vae_create(&held.value(config, 0)?, &mut vae.raw) })?;
        let mut info = sized!(ht_vae_info {});
        check(unsafe { sys::ht_vae_describe(vae.raw, &mut info) })?;
        vae.info = Info {
            is_video: info.is_video != 0,
            latent_channels: info.latent_channels as usize,
            scale: info.scale as usize,
            time_scale: info.time_scale as usize,
        };
        for index in 0..info.weight_count {
            let mut weight = sized!(ht_vae_weight_info {});
            check(unsafe { sys::ht_vae_weight_describe(vae.raw, index, &mut weight) })?;
            vae.weights.push(Weight {
                name: unsafe { copy_of(weight.name) },
                shape: shape_of(&weight.shape, weight.rank),
                half: if weight.encodes != 0 { Half::Encoder } else { Half::Decoder },
            });
        }
        Ok(vae)
    }

    pub fn info(&self) -> Info {
        self.info
    }

    /// In the order in which a [`Pass`] takes them.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// A weight's place in that order. It knows the attention names of older files too.
    pub fn find_weight(&self, name: &str) -> Result<usize> {
        let (name, mut index) = (c_text("name", name)?, 0);
        check(unsafe { sys::ht_vae_weight_find(self.raw, name.as_ptr(), &mut index) })?;
        Ok(index as usize)
    }
}

impl Drop for Vae {
    fn drop(&mut self) {
        unsafe { sys::ht_vae_destroy(self.raw) };
    }
}
