use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::{cell::RefCell, marker::PhantomData, ptr};

use crate::error::{check, number};
use crate::lower::sized;
use crate::memory::Allocation;
use crate::{sys, Device, Result};

/// Invariant, so that what belongs to one scope cannot pass for another's.
pub(crate) type Brand<'s> = PhantomData<*mut &'s ()>;

/// Zero means the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamOptions {
    pub device: Device,
    /// Default: the processors that the caller may run on.
    pub threads: usize,
    /// A test mode: the work is held back until the host waits, and runs in a seeded legal order.
    pub shuffle_seed: u64,
    /// On a GPU, fp32 convolution and GEMM round their inputs to 11 bits.
    pub tf32: bool,
}

/// Runs its work in order, apart from the caller. It owns the workspace of its ops.
pub struct Stream {
    raw: *mut sys::ht_stream,
    device: Device,
    // The last is the largest. Queued work may still be using the others.
    workspaces: RefCell<Vec<Allocation>>,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Stream {}

/// Queues work on a stream, within [`Stream::scope`].
pub struct Queue<'s, 'env: 's> {
    stream: &'s Stream,
    scope: Brand<'s>,
    outside: Brand<'env>,
}

impl Stream {
    pub fn cpu() -> Result<Self> {
        Self::new(StreamOptions::default())
    }

    pub fn new(options: StreamOptions) -> Result<Self> {
        let desc = sized!(ht_stream_desc {
            device: options.device.raw(),
            threads: number("threads", options.threads)?,
            shuffle_seed: options.shuffle_seed,
            tf32: options.tf32.into(),
        });
        let mut raw = ptr::null_mut();
        // SAFETY: desc holds no pointer.
        check(unsafe { sys::ht_stream_create(&desc, &mut raw) })?;
        Ok(Self { raw, device: options.device, workspaces: RefCell::default() })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// For calls through [`sys`].
    pub fn raw(&self) -> *mut sys::ht_stream {
        self.raw
    }

    /// Runs `body`, and then waits for the work that it queued, even if it failed or panicked.
    /// The error is the body's if it has one, and otherwise the work's. Once work has failed, so
    /// does every later scope of this stream.
    pub fn scope<'env, T>(
        &'env mut self,
        body: impl for<'s> FnOnce(&'s Queue<'s, 'env>) -> Result<T>,
    ) -> Result<T> {
        let queue = Queue { stream: self, scope: PhantomData, outside: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&queue)));
        let finished = queue.sync();
        let mut workspaces = self.workspaces.borrow_mut();
        let outgrown = workspaces.len().saturating_sub(1);
        workspaces.drain(..outgrown);
        let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        finished.map(|()| value)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. A failure of its work has been reported by a scope.
        unsafe { sys::ht_stream_destroy(self.raw) };
    }
}

impl Queue<'_, '_> {
    /// Waits for the work queued so far.
    pub fn sync(&self) -> Result {
        // SAFETY: the stream outlives its scope.
        check(unsafe { sys::ht_stream_sync(self.raw()) })
    }

    pub fn device(&self) -> Device {
        self.stream.device
    }

    /// For calls through [`sys`].
    pub fn raw(&self) -> *mut sys::ht_stream {
        self.stream.raw
    }

    /// At least as large as `query` says, and good until the scope ends.
    pub(crate) fn workspace(
        &self,
        query: impl FnOnce(&mut usize) -> sys::ht_status,
    ) -> Result<sys::ht_workspace> {
        let mut bytes = 0;
        check(query(&mut bytes))?;
        let mut workspaces = self.stream.workspaces.borrow_mut();
        if bytes > workspaces.last().map_or(0, |largest| largest.bytes) {
            workspaces.push(Allocation::new(self.device(), bytes)?);
        }
        let data = workspaces.last().map_or(ptr::null_mut(), |largest| largest.data);
        Ok(sys::ht_workspace { data, bytes })
    }
}
