use std::os::{raw::c_void, unix::io::AsRawFd};
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::{any::Any, ops::ControlFlow, ptr};

use super::plan::require_one_a_weight;
use super::{Plan, Spill};
use crate::error::check;
use crate::lower::{sized, Held, Lower};
use crate::{sys, Queue, Result, Tensor, TensorMut};

/// A plan with its weights and input. Unlike an op, each call returns when its work is done.
#[must_use = "a pass does nothing until it is run forward or backward"]
pub struct Pass<'p, 's> {
    plan: &'p Plan<'p>,
    stream: *mut sys::ht_stream,
    weights: &'p [Option<Tensor<'s>>],
    x: Tensor<'s>,
    progress: Option<Progress<'p>>,
}

/// What a forward pass keeps for its backward. It holds the plan's memory.
pub struct Tape {
    raw: *mut sys::ht_vae_tape,
}

struct Progress<'p> {
    callback: Box<dyn FnMut(f64) -> ControlFlow<()> + 'p>,
    panic: Option<Box<dyn Any + Send>>,
}

// A panic must not pass through C, so it cancels the pass and resumes afterwards.
unsafe extern "C" fn report(done: f64, data: *mut c_void) -> i32 {
    // SAFETY: Pass::run gave this address, and is waiting on this thread.
    let progress = unsafe { &mut *data.cast::<Progress<'_>>() };
    if progress.panic.is_none() {
        match catch_unwind(AssertUnwindSafe(|| (progress.callback)(done))) {
            Ok(flow) => return flow.is_break().into(),
            Err(panic) => progress.panic = Some(panic),
        }
    }
    1
}

impl Plan<'_> {
    /// `weights` has an entry for each of [`Vae::weights`](super::Vae::weights). Those of the other
    /// half may be `None`.
    pub fn pass<'p, 's>(
        &'p self,
        queue: &Queue<'s, '_>,
        weights: &'p [Option<Tensor<'s>>],
        x: impl Into<Tensor<'s>>,
    ) -> Pass<'p, 's> {
        Pass { plan: self, stream: queue.raw(), weights, x: x.into(), progress: None }
    }
}

impl<'p, 's> Pass<'p, 's> {
    /// Called up to 100 times with the share that is done. To break stops the pass on all ranks.
    /// It is `Send` so that it cannot hold the queue or the group, which are in use.
    pub fn progress(self, callback: impl FnMut(f64) -> ControlFlow<()> + Send + 'p) -> Self {
        Self { progress: Some(Progress { callback: Box::new(callback), panic: None }), ..self }
    }

    pub fn forward(self, y: TensorMut<'s>) -> Result {
        self.run_forward(y, ptr::null_mut())
    }

    /// The same, and it keeps what spares backward from running forward again.
    pub fn forward_with_tape(self, y: TensorMut<'s>) -> Result<Tape> {
        let mut tape = Tape { raw: ptr::null_mut() };
        self.run_forward(y, &mut tape.raw)?;
        Ok(tape)
    }

    /// Overwrites `dx` and the fp32 `gradients`, as the plan asked for. `gradients` is empty, or has
    /// an entry a weight.
    pub fn backward(
        self,
        tape: Option<Tape>,
        dy: impl Into<Tensor<'s>>,
        dx: Option<TensorMut<'s>>,
        gradients: &[Option<TensorMut<'s>>],
    ) -> Result {
        if !gradients.is_empty() {
            require_one_a_weight("gradients", gradients.len(), self.plan.weight_count)?;
        }
        let (held, dy) = (&mut Held::default(), dy.into());
        let gradients = raw_list(gradients.iter().map(|gradient| gradient.as_deref()));
        let args = sized!(ht_vae_args {
            dy: dy.lower(held),
            dx: dx.lower(held),
            gradients: if gradients.is_empty() { ptr::null() } else { gradients.as_ptr() },
        });
        let tape = tape.as_ref().map_or(ptr::null_mut(), |tape| tape.raw);
        // SAFETY: args points to what outlives the call, and each list has an entry a weight.
        self.run(args, |plan, args, stream| unsafe {
            sys::ht_vae_backward(plan, args, tape, stream)
        })
    }

    fn run_forward(self, y: TensorMut<'s>, tape: *mut *mut sys::ht_vae_tape) -> Result {
        let y = y.raw();
        let args = sized!(ht_vae_args { y: &y });
        // SAFETY: as above.
        self.run(args, |plan, args, stream| unsafe {
            sys::ht_vae_forward(plan, args, stream, tape)
        })
    }

    fn run(
        mut self,
        mut args: sys::ht_vae_args,
        entry: impl FnOnce(*const sys::ht_vae_plan, &sys::ht_vae_args, *mut sys::ht_stream) -> i32,
    ) -> Result {
        require_one_a_weight("weights", self.weights.len(), self.plan.weight_count)?;
        let (weights, x) = (raw_list(self.weights.iter().map(Option::as_ref)), self.x.raw());
        (args.weights, args.x) = (weights.as_ptr(), &x);
        if let Spill::ToFile(file) = self.plan.spill {
            args.scratch_file = file.as_raw_fd();
        }
        if let Some(progress) = &mut self.progress {
            args.progress = Some(report);
            args.progress_data = (progress as *mut Progress<'_>).cast();
        }
        let outcome = check(entry(self.plan.raw, &args, self.stream));
        match self.progress.and_then(|progress| progress.panic) {
            Some(panic) => resume_unwind(panic),
            None => outcome,
        }
    }
}

fn raw_list<'a, 's: 'a>(
    tensors: impl Iterator<Item = Option<&'a Tensor<'s>>>,
) -> Vec<sys::ht_tensor> {
    tensors.map(|tensor| tensor.map(Tensor::raw).unwrap_or_default()).collect()
}

impl Drop for Tape {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, or null.
        unsafe { sys::ht_vae_tape_destroy(self.raw) };
    }
}
