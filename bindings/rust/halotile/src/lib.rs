//! Safe Rust over halotile's kernels, collectives, sharding and exact VAE.
//!
//! A [`Stream`] runs work apart from the caller, so memory must stay put until the stream has
//! passed it. [`Stream::scope`] sees to that, as [`std::thread::scope`] does for threads: tensors
//! borrow their memory for the whole scope, and the scope waits for the stream before it ends.
//!
//! ```
//! use halotile::{ops::Gemm, Stream};
//!
//! let (a, b, mut c) = ([1.0f32, 2.0, 3.0, 4.0], [1.0f32, 1.0], [0.0f32; 2]);
//! Stream::cpu()?.scope(|queue| {
//!     let c = queue.output(&mut c, &[2, 1])?;
//!     queue.run(Gemm::new(queue.input(&a, &[2, 2])?, queue.input(&b, &[2, 1])?, c))?;
//!     queue.add(c, c, c)
//! })?;
//! assert_eq!(c, [6.0, 14.0]);
//! # Ok::<(), halotile::Error>(())
//! ```
//!
//! So memory cannot be freed while work on it may be queued,
//!
//! ```compile_fail,E0597
//! halotile::Stream::cpu().unwrap().scope(|queue| {
//!     let mut short_lived = vec![0.0f32; 4];
//!     queue.fill(1.0, queue.output(&mut short_lived, &[4])?)
//! });
//! ```
//!
//! nor read,
//!
//! ```compile_fail,E0503
//! let mut y = [0.0f32; 4];
//! halotile::Stream::cpu().unwrap().scope(|queue| {
//!     queue.fill(1.0, queue.output(&mut y, &[4])?)?;
//!     Ok(y[0])
//! });
//! ```
//!
//! nor handed to a second stream.
//!
//! ```compile_fail,E0521
//! let mut y = [0.0f32; 4];
//! halotile::Stream::cpu().unwrap().scope(|first| {
//!     let y = first.output(&mut y, &[4])?;
//!     halotile::Stream::cpu()?.scope(|second| second.fill(1.0, y))
//! });
//! ```
//!
//! `halotile.h` gives each call's maths and shapes. What is not wrapped here is in [`sys`].
#![deny(unsafe_op_in_unsafe_fn)]

mod collectives;
mod element;
mod error;
mod group;
mod lower;
mod memory;
pub mod ops;
pub mod shards;
mod stream;
mod tensor;
pub mod vae;

pub use collectives::{Message, Reduction};
pub use element::{Bf16, Bool, DType, Element, F16};
pub use error::{Error, Result, Status};
pub use group::{Group, GroupOptions, Meeting};
pub use halotile_sys as sys;
pub use memory::{Buffer, Device, Storage};
pub use stream::{Queue, Stream, StreamOptions};
pub use tensor::{Tensor, TensorMut};

/// The library's "major.minor.patch".
pub fn version() -> String {
    // SAFETY: the text is static.
    unsafe { error::copy_of(sys::ht_version()) }
}
