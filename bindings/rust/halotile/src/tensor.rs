use std::ops::{Deref, Range};
use std::{marker::PhantomData, os::raw::c_void};

use crate::error::refuse;
use crate::stream::Brand;
use crate::{sys, DType, Device, Element, Queue, Result, Storage};

const MAX_RANK: usize = sys::HT_MAX_RANK as usize;

/// A view of memory that one scope's work may read.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'s> {
    data: *mut c_void,
    device: Device,
    dtype: DType,
    rank: usize,
    shape: [i64; MAX_RANK],
    strides: [i64; MAX_RANK],
    scope: Brand<'s>,
}

/// A view that the work may write too. It can be copied, since a stream runs its work in order and
/// the host sees the memory only afterwards.
#[derive(Clone, Copy, Debug)]
pub struct TensorMut<'s>(Tensor<'s>);

/// The sizes and the strides of a dense tensor, and its count of elements.
pub(crate) fn dense(shape: &[usize]) -> Result<([i64; MAX_RANK], [i64; MAX_RANK], usize)> {
    if shape.len() > MAX_RANK {
        return refuse(format!("shape is {shape:?}, but may have at most {MAX_RANK} dimensions"));
    }
    let (mut sizes, mut strides, mut span) = ([0; MAX_RANK], [0; MAX_RANK], 1i64);
    for (dim, &size) in shape.iter().enumerate().rev() {
        (sizes[dim], strides[dim]) = (size as i64, span);
        span = match i64::try_from(size.max(1)).ok().and_then(|size| size.checked_mul(span)) {
            Some(span) => span,
            None => {
                return refuse(format!("shape is {shape:?}, but must have under 2^63 elements"))
            }
        };
    }
    Ok((sizes, strides, if shape.contains(&0) { 0 } else { span as usize }))
}

fn require_count(shape: &[usize], count: usize) -> Result {
    match dense(shape)?.2 {
        needed if needed == count => Ok(()),
        needed => refuse(format!(
            "shape is {shape:?}, which has {needed} elements, but the data has {count}; \
             slice the data or change the shape"
        )),
    }
}

impl<'s> Queue<'s, '_> {
    /// All of `data`, dense with the last dimension fastest.
    pub fn input<S: Storage + ?Sized>(&self, data: &'s S, shape: &[usize]) -> Result<Tensor<'s>> {
        let (first, count) = data.elements();
        require_count(shape, count)?;
        let (device, dtype) = (data.device(), S::Element::DTYPE);
        // SAFETY: the borrow lasts for the scope, and a Tensor is never written.
        Ok(unsafe { TensorMut::from_raw(self, first as *mut c_void, device, dtype, shape) }?.0)
    }

    /// The same, to be written as well.
    pub fn output<S: Storage + ?Sized>(
        &self,
        data: &'s mut S,
        shape: &[usize],
    ) -> Result<TensorMut<'s>> {
        require_count(shape, data.elements().1)?;
        let (device, dtype) = (data.device(), S::Element::DTYPE);
        // SAFETY: the borrow is exclusive, and lasts for the scope.
        unsafe { TensorMut::from_raw(self, data.first_mut().cast(), device, dtype, shape) }
    }
}

impl<'s> Tensor<'s> {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> Vec<usize> {
        self.shape[..self.rank].iter().map(|&size| size as usize).collect()
    }

    /// Dimension `i` of the result is `order[i]` of this.
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        if order.len() != self.rank || !(0..self.rank).all(|dim| order.contains(&dim)) {
            let rank = self.rank;
            return refuse(format!("order is {order:?}, but must list each of 0..{rank} once"));
        }
        let mut permuted = self;
        for (to, &from) in order.iter().enumerate() {
            (permuted.shape[to], permuted.strides[to]) = (self.shape[from], self.strides[from]);
        }
        Ok(permuted)
    }

    /// A range of one dimension.
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Result<Self> {
        if dim >= self.rank || range.start > range.end || range.end > self.shape[dim] as usize {
            let shape = self.shape();
            return refuse(format!("{range:?} of dimension {dim} must lie inside shape {shape:?}"));
        }
        self.shape[dim] = range.len() as i64;
        if !self.shape[..self.rank].contains(&0) {
            let bytes = range.start * self.strides[dim] as usize * self.dtype.size();
            self.data = self.data.cast::<u8>().wrapping_add(bytes).cast();
        }
        Ok(self)
    }

    /// The same elements in another shape. They must be dense.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let (_, own_strides, count) = dense(&self.shape())?;
        require_count(shape, count)?;
        let is_moved = |dim: usize| self.shape[dim] > 1 && self.strides[dim] != own_strides[dim];
        if count > 0 && (0..self.rank).any(is_moved) {
            let strides = &self.strides[..self.rank];
            return refuse(format!("strides are {strides:?}, but must be dense; copy it first"));
        }
        let (sizes, strides, _) = dense(shape)?;
        Ok(Self { rank: shape.len(), shape: sizes, strides, ..self })
    }

    /// For calls through [`sys`]. It points into `self`.
    pub fn raw(&self) -> sys::ht_tensor {
        sys::ht_tensor {
            data: self.data,
            device: self.device.raw(),
            rank: self.rank as i32,
            dtype: self.dtype as sys::ht_dtype,
            shape: self.shape.as_ptr(),
            strides: self.strides.as_ptr(),
            byte_offset: 0,
        }
    }
}

impl<'s> TensorMut<'s> {
    /// A dense view of another library's memory.
    ///
    /// # Safety
    /// `data` holds so many elements on `device`. Until the scope ends they stay there, and
    /// nothing touches them but in the order of the queue's stream.
    pub unsafe fn from_raw(
        _queue: &Queue<'s, '_>,
        data: *mut c_void,
        device: Device,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let (rank, (shape, strides, _)) = (shape.len(), dense(shape)?);
        Ok(Self(Tensor { data, device, dtype, rank, shape, strides, scope: PhantomData }))
    }

    /// See [`Tensor::permute`].
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        self.0.permute(order).map(Self)
    }

    /// See [`Tensor::narrow`].
    pub fn narrow(self, dim: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(dim, range).map(Self)
    }

    /// See [`Tensor::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }
}

impl<'s> Deref for TensorMut<'s> {
    type Target = Tensor<'s>;
    fn deref(&self) -> &Tensor<'s> {
        &self.0
    }
}

impl<'s> From<TensorMut<'s>> for Tensor<'s> {
    fn from(tensor: TensorMut<'s>) -> Self {
        tensor.0
    }
}
