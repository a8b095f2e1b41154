//! The kernels. Small ones are methods of [`Queue`]. Each of the others is a struct for
//! [`Queue::run`], whose `new` takes what the op needs and whose methods add what is optional.
//! Fields have the names that `halotile.h` documents.

#[macro_use]
mod define;
mod attention;
mod conv;
mod dense;
mod halo;
mod norms;
mod optimizer;
mod small;

pub use self::{attention::*, conv::*, dense::*, halo::*, norms::*, optimizer::*, small::*};

use crate::error::check;
use crate::lower::Held;
use crate::{Group, Queue, Result};

// Private, so that nothing outside can pass for an op.
mod entries {
    use crate::lower::Held;
    use crate::sys::{ht_group, ht_status, ht_stream, ht_workspace};

    pub trait Args<'s> {
        type Raw;
        fn args(&self, held: &mut Held) -> Self::Raw;
    }

    pub type Query<Raw> =
        unsafe extern "C" fn(*const Raw, *const ht_stream, *mut usize) -> ht_status;
    pub type Run<Raw> = unsafe extern "C" fn(*const Raw, ht_workspace, *mut ht_stream) -> ht_status;

    pub trait Whole<'s>: Args<'s> {
        const QUERY: Query<Self::Raw>;
        const RUN: Run<Self::Raw>;
    }

    pub type ShardedQuery<Raw> = unsafe extern "C" fn(
        *const Raw,
        *const ht_group,
        *const i64,
        *const ht_stream,
        *mut usize,
    ) -> ht_status;
    pub type ShardedRun<Raw> = unsafe extern "C" fn(
        *const Raw,
        *mut ht_group,
        *const i64,
        ht_workspace,
        *mut ht_stream,
    ) -> ht_status;

    pub trait Sharded<'s>: Args<'s> {
        const QUERY: ShardedQuery<Self::Raw>;
        const RUN: ShardedRun<Self::Raw>;
    }
}

/// What [`Queue::run`] takes.
pub trait Op<'s>: entries::Whole<'s> {}

/// What [`Queue::run_sharded`] takes.
pub trait ShardedOp<'s>: entries::Sharded<'s> {}

impl<'s> Queue<'s, '_> {
    pub fn run<O: Op<'s>>(&self, op: O) -> Result {
        let mut held = Held::default();
        let args = op.args(&mut held);
        // SAFETY: args points into op and held, and its tensors belong to this scope.
        let workspace = self.workspace(|bytes| unsafe { O::QUERY(&args, self.raw(), bytes) })?;
        check(unsafe { O::RUN(&args, workspace, self.raw()) })
    }

    /// Collective. Gives this rank its part of the result for an image or a sequence that is cut
    /// among the ranks, whose parts have the lengths in `counts`.
    pub fn run_sharded<O: ShardedOp<'s>>(&self, op: O, group: &Group, counts: &[usize]) -> Result {
        let counts = group.counts("counts", Some(counts))?;
        let (group, counts) = (group.raw(), counts.raw());
        let mut held = Held::default();
        let args = op.args(&mut held);
        let stream = self.raw();
        // SAFETY: as above, and counts has an entry a rank.
        let workspace =
            self.workspace(|bytes| unsafe { O::QUERY(&args, group, counts, stream, bytes) })?;
        check(unsafe { O::RUN(&args, group, counts, workspace, stream) })
    }
}
