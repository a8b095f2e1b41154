use std::ffi::{CStr, CString};
use std::{fmt, os::raw::c_char};

use crate::sys;

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The call is wrong.
    InvalidArgument,
    /// The call is sound, but this build or machine cannot do it.
    Unsupported,
    OutOfMemory,
    /// A rank died, froze, left or gave up.
    RankFailed,
    /// Ranks disagree about a collective.
    RankMismatch,
    /// A rank never joined, or never made its call.
    Timeout,
    /// The operating system refused something.
    System,
    /// A bug in halotile, or a status that is newer than this crate.
    Internal,
    /// A progress callback asked to stop.
    Cancelled,
    /// An input holds NaN or infinity, or a result overflowed.
    NotFinite,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub status: Status,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub(crate) fn refuse<T>(message: String) -> Result<T> {
    Err(Error { status: Status::InvalidArgument, message })
}

/// Call it at once: the next failure on this thread replaces the message.
pub(crate) fn check(status: sys::ht_status) -> Result {
    let status = match status {
        sys::HT_OK => return Ok(()),
        sys::HT_INVALID_ARGUMENT => Status::InvalidArgument,
        sys::HT_UNSUPPORTED => Status::Unsupported,
        sys::HT_OUT_OF_MEMORY => Status::OutOfMemory,
        sys::HT_RANK_FAILED => Status::RankFailed,
        sys::HT_RANK_MISMATCH => Status::RankMismatch,
        sys::HT_TIMEOUT => Status::Timeout,
        sys::HT_SYSTEM => Status::System,
        sys::HT_CANCELLED => Status::Cancelled,
        sys::HT_NOT_FINITE => Status::NotFinite,
        _ => Status::Internal,
    };
    // SAFETY: the message lasts until this thread's next call.
    Err(Error { status, message: unsafe { copy_of(sys::ht_last_error()) } })
}

/// # Safety
/// `text` ends with a zero.
pub(crate) unsafe fn copy_of(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

pub(crate) fn c_text(name: &str, text: &str) -> Result<CString> {
    CString::new(text).or_else(|_| refuse(format!("{name} is {text:?}; take out its zero byte")))
}

/// A size or an index, as the C type that takes it.
pub(crate) fn number<T: TryFrom<usize>>(name: &str, value: usize) -> Result<T> {
    let kind = std::any::type_name::<T>();
    T::try_from(value).or_else(|_| refuse(format!("{name} is {value}, but must fit an {kind}")))
}
