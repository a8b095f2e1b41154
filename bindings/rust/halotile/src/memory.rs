use std::{marker::PhantomData, os::raw::c_void, ptr};

use crate::error::{check, refuse};
use crate::{sys, DType, Element, Result, Stream, TensorMut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Cpu,
    Cuda(u16),
}

impl Device {
    /// At least 1, or an error that says why there is none.
    pub fn gpu_count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        check(unsafe { sys::ht_gpu_count(&mut count) })?;
        Ok(count as usize)
    }

    pub(crate) fn raw(self) -> sys::ht_device {
        match self {
            Self::Cpu => sys::ht_device { r#type: sys::HT_DEVICE_CPU, index: 0 },
            Self::Cuda(index) => {
                sys::ht_device { r#type: sys::HT_DEVICE_CUDA, index: index.into() }
            }
        }
    }
}

/// Uninitialised bytes on a device.
pub(crate) struct Allocation {
    device: Device,
    pub data: *mut c_void,
    pub bytes: usize,
}

// SAFETY: it owns its memory, which any thread may free, and shares only the address.
unsafe impl Send for Allocation {}
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let mut data = ptr::null_mut();
        // SAFETY: it only writes the address.
        check(unsafe { sys::ht_allocate(device.raw(), bytes, &mut data) })?;
        Ok(Self { device, data, bytes })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: every scope that used the memory has ended.
        unsafe { sys::ht_free(self.device.raw(), self.data) };
    }
}

/// Memory on a stream's device. Data enters and leaves by [`Queue::copy`](crate::Queue::copy).
pub struct Buffer<T> {
    memory: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub fn zeros(stream: &mut Stream, len: usize) -> Result<Self> {
        let bytes = match len.checked_mul(T::DTYPE.size()) {
            Some(bytes) if bytes < isize::MAX as usize => bytes,
            _ => return refuse(format!("len is {len}, but a buffer must be under 2^63 bytes")),
        };
        // Only floats can be filled, and a float's zero is every dtype's.
        let halves = (bytes + 1) >> 1;
        let memory = Allocation::new(stream.device(), 2 * halves)?;
        stream.scope(|queue| {
            // SAFETY: the memory is ours alone, and outlives the scope.
            let all = unsafe {
                TensorMut::from_raw(queue, memory.data, memory.device, DType::F16, &[halves])
            };
            queue.fill(0.0, all?)
        })?;
        Ok(Self { memory, len, element: PhantomData })
    }
}

/// What a tensor can borrow its elements from.
///
/// # Safety
/// `elements` gives so many initialised elements on `device`, which stay where they are while
/// `self` is borrowed. `first_mut` gives the same address, and leave to write there.
pub unsafe trait Storage {
    type Element: Element;
    fn elements(&self) -> (*const Self::Element, usize);
    fn first_mut(&mut self) -> *mut Self::Element;
    fn device(&self) -> Device {
        Device::Cpu
    }
}

macro_rules! host_storage {
    ($type:ty $(, const $length:ident)?) => {
        unsafe impl<T: Element $(, const $length: usize)?> Storage for $type {
            type Element = T;
            fn elements(&self) -> (*const T, usize) {
                (self.as_ptr(), self.len())
            }
            fn first_mut(&mut self) -> *mut T {
                self.as_mut_ptr()
            }
        }
    };
}
host_storage!([T]);
host_storage!(Vec<T>);
host_storage!([T; N], const N);

unsafe impl<T: Element> Storage for Buffer<T> {
    type Element = T;
    fn elements(&self) -> (*const T, usize) {
        (self.memory.data.cast(), self.len)
    }
    fn first_mut(&mut self) -> *mut T {
        self.memory.data.cast()
    }
    fn device(&self) -> Device {
        self.memory.device
    }
}
