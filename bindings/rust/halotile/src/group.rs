use std::{ffi::CString, os::raw::c_char, ptr, time::Duration};

use crate::error::{c_text, check, copy_of, number, refuse};
use crate::lower::sized;
use crate::{sys, Device, Result};

/// Where the ranks of a job find each other.
#[derive(Clone, Debug, Default)]
pub enum Meeting {
    /// For a job of one rank.
    #[default]
    Nowhere,
    /// On one host, under a name that no other job there is using.
    Named(String),
    /// At "host:port", where rank 0 admits those with its token.
    At { address: String, token: String },
}

#[derive(Clone, Debug)]
pub struct GroupOptions {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// The rank's GPU, for collectives on its streams. CPU streams work either way.
    pub device: Device,
    /// Lines, such as "seed=3", that must be the same on all ranks.
    pub settings: String,
    /// For all to arrive. This and the next two have the defaults of `group.h`.
    pub join_timeout: Option<Duration>,
    /// Of silence, after which a rank counts as frozen.
    pub heartbeat_timeout: Option<Duration>,
    /// To wait for a live rank's call.
    pub late_timeout: Option<Duration>,
}

impl GroupOptions {
    pub fn new(rank: usize, size: usize, meeting: Meeting) -> Self {
        Self {
            rank,
            size,
            meeting,
            device: Device::Cpu,
            settings: String::new(),
            join_timeout: None,
            heartbeat_timeout: None,
            late_timeout: None,
        }
    }

    /// What torchrun, Open MPI or Slurm says, or else one rank. Also gives the rank's number among
    /// those of its host, by which it can pick a GPU.
    pub fn from_launcher() -> Result<(Self, usize)> {
        let mut launcher = sized!(ht_launcher_info {});
        // SAFETY: it fills the struct, and ends each text with a zero.
        check(unsafe { sys::ht_launcher_read(&mut launcher) })?;
        let [name, address, token] = [&launcher.name[..], &launcher.address, &launcher.token]
            .map(|text| unsafe { copy_of(text.as_ptr()) });
        let meeting = match (name.is_empty(), address.is_empty()) {
            (_, false) => Meeting::At { address, token },
            (false, true) => Meeting::Named(name),
            (true, true) => Meeting::Nowhere,
        };
        let options = Self::new(launcher.rank as usize, launcher.size as usize, meeting);
        Ok((options, launcher.local_rank as usize))
    }
}

/// Some or all of a job's ranks. No call hangs: if a rank dies, freezes, leaves or makes another
/// call, the job fails with an error that names it. A rank leaves when it drops its last group.
///
/// A job's groups serve one thread at a time, so each stays on the thread that made it.
pub struct Group {
    raw: *mut sys::ht_group,
    rank: usize,
    size: usize,
}

/// An entry a rank, or none for an even split.
pub(crate) struct Counts(Option<Vec<i64>>);

impl Counts {
    pub fn raw(&self) -> *const i64 {
        self.0.as_ref().map_or(ptr::null(), Vec::as_ptr)
    }
}

fn pointer_to(text: &Option<CString>) -> *const c_char {
    text.as_ref().map_or(ptr::null(), |text| text.as_ptr())
}

impl Group {
    /// Returns once all ranks have joined. They may be processes or threads.
    pub fn join(options: &GroupOptions) -> Result<Self> {
        let (name, address, token) = match &options.meeting {
            Meeting::Nowhere => (None, None, None),
            Meeting::Named(name) => (Some(c_text("name", name)?), None, None),
            Meeting::At { address, token } => {
                (None, Some(c_text("address", address)?), Some(c_text("token", token)?))
            }
        };
        let settings = c_text("settings", &options.settings)?;
        // To C, 0 is the default.
        let seconds =
            |time: Option<Duration>| time.map_or(0.0, |time| time.as_secs_f64().max(1e-9));
        let desc = sized!(ht_group_desc {
            rank: number("rank", options.rank)?,
            size: number("size", options.size)?,
            name: pointer_to(&name),
            address: pointer_to(&address),
            token: pointer_to(&token),
            settings: settings.as_ptr(),
            device: options.device.raw(),
            join_seconds: seconds(options.join_timeout),
            heartbeat_seconds: seconds(options.heartbeat_timeout),
            late_seconds: seconds(options.late_timeout),
        });
        // SAFETY: desc's texts outlive the call.
        Self::made_by(|raw| unsafe { sys::ht_group_create(&desc, raw) })
    }

    /// A group of these of its ranks, in this order. Only they call this.
    pub fn subset(&self, ranks: &[usize]) -> Result<Self> {
        let ranks = ranks.iter().map(|&rank| number("a rank", rank)).collect::<Result<Vec<_>>>()?;
        let count = number("the count of ranks", ranks.len())?;
        let desc = sized!(ht_group_subset_desc { count, ranks: ranks.as_ptr() });
        // SAFETY: desc's ranks outlive the call.
        Self::made_by(|raw| unsafe { sys::ht_group_subset(self.raw, &desc, raw) })
    }

    fn made_by(create: impl FnOnce(&mut *mut sys::ht_group) -> sys::ht_status) -> Result<Self> {
        let mut group = Self { raw: ptr::null_mut(), rank: 0, size: 0 };
        check(create(&mut group.raw))?;
        let mut info = sized!(ht_group_info {});
        // SAFETY: it fills the struct.
        check(unsafe { sys::ht_group_describe(group.raw, &mut info) })?;
        (group.rank, group.size) = (info.rank as usize, info.size as usize);
        Ok(group)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// For calls through [`sys`].
    pub fn raw(&self) -> *mut sys::ht_group {
        self.raw
    }

    /// The job's failure, if it has one yet.
    pub fn check(&self) -> Result {
        // SAFETY: the handle is ours, here and below, and each text outlives its call.
        check(unsafe { sys::ht_group_check(self.raw) })
    }

    /// Fails the job on all ranks, with this rank's number and reason.
    pub fn abort(&self, reason: &str) -> Result {
        check(unsafe { sys::ht_group_abort(self.raw, c_text("reason", reason)?.as_ptr()) })
    }

    /// Declares long work, for which the others wait as long as this rank lives. `None` ends it.
    pub fn busy(&self, work: Option<&str>) -> Result {
        let work = work.map(|work| c_text("work", work)).transpose()?;
        check(unsafe { sys::ht_group_busy(self.raw, pointer_to(&work)) })
    }

    /// Says where this rank is, such as "step 120", for messages about the calls that follow.
    pub fn mark(&self, place: &str) -> Result {
        check(unsafe { sys::ht_group_mark(self.raw, c_text("place", place)?.as_ptr()) })
    }

    pub(crate) fn counts(&self, name: &str, counts: Option<&[usize]>) -> Result<Counts> {
        match counts {
            None => Ok(Counts(None)),
            Some(counts) if counts.len() == self.size => {
                let counts = counts.iter().map(|&count| number("a count", count));
                Ok(Counts(Some(counts.collect::<Result<_>>()?)))
            }
            Some(counts) => refuse(format!(
                "{name} is {counts:?}, but must have an entry for each of the {} ranks",
                self.size
            )),
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, or null. Queued collectives keep the job alive.
        unsafe { sys::ht_group_destroy(self.raw) };
    }
}
