//! Parameters, gradients and optimizer state, sharded over a group. `shards.h` gives the order of a
//! step's calls, with which the result has the same bits on any number of ranks.

use std::{marker::PhantomData, ops::Range, os::raw::c_void, ptr};

use crate::error::{check, number, refuse};
use crate::lower::{c_enum, sized, Held, Lower};
use crate::{sys, DType, Device, Group, Queue, Result, Stream, Tensor, TensorMut};

c_enum! {
    /// `All` gathers a unit for each use, `Gradients` keeps it whole until it expires, and with
    /// `Nothing` each rank keeps all of every array.
    Strategy { All = HT_STRATEGY_ALL, Gradients = HT_STRATEGY_GRADIENTS, Nothing = HT_STRATEGY_NOTHING }
}

/// A flat array, of which a rank keeps one range.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parameter {
    pub elements: usize,
    pub dtype: DType,
    /// The parameters of a unit are made whole together. From 0, with no gaps.
    pub unit: usize,
    /// With no gradient and no state.
    pub frozen: bool,
    /// Of the whole value, if that is not `dtype`.
    pub compute_dtype: Option<DType>,
}

/// One of a parameter's arrays. All but the value are fp32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Value,
    Gradient,
    State(u8),
}

/// Everything starts at zero.
pub struct Shards<'g> {
    raw: *mut sys::ht_shards,
    parameters: Vec<Parameter>,
    device: Device,
    rank: usize,
    group: PhantomData<&'g Group>,
}

/// Shards within a scope, whose stream orders all that is done to them.
pub struct ShardQueue<'s, 'env> {
    shards: &'s Shards<'s>,
    queue: &'s Queue<'s, 'env>,
}

// SAFETY, throughout: the handle is ours, and the library checks each index.

impl<'g> Shards<'g> {
    /// They live on the stream's device. `states` is the arrays a parameter: AdamW has 2.
    pub fn new(
        parameters: &[Parameter],
        states: usize,
        strategy: Strategy,
        group: &'g Group,
        stream: &Stream,
    ) -> Result<Self> {
        let lower = |parameter: &Parameter| {
            Ok(sys::ht_parameter_desc {
                elements: number("elements", parameter.elements)?,
                dtype: parameter.dtype as u32,
                unit: number("unit", parameter.unit)?,
                frozen: parameter.frozen.into(),
                compute_dtype: parameter.compute_dtype.unwrap_or(parameter.dtype) as u32,
                ..Default::default()
            })
        };
        let lowered = parameters.iter().map(lower).collect::<Result<Vec<_>>>()?;
        let desc = sized!(ht_shards_desc {
            parameter_count: number("the count of parameters", lowered.len())?,
            parameters: lowered.as_ptr(),
            states: number("states", states)?,
            strategy: strategy as i32,
        });
        let mut raw = ptr::null_mut();
        check(unsafe { sys::ht_shards_create(group.raw(), &desc, stream.raw(), &mut raw) })?;
        let (parameters, device, rank) = (parameters.to_vec(), stream.device(), group.rank());
        Ok(Self { raw, parameters, device, rank, group: PhantomData })
    }

    /// The elements of a parameter that a rank keeps.
    pub fn range(&self, parameter: usize, rank: usize) -> Result<Range<usize>> {
        let (parameter, rank) = (number("parameter", parameter)?, number("rank", rank)?);
        let (mut first, mut count) = (0, 0);
        check(unsafe { sys::ht_shards_range(self.raw, parameter, rank, &mut first, &mut count) })?;
        Ok(first as usize..(first + count) as usize)
    }

    /// Lends them to a scope, until it ends.
    pub fn on<'s, 'env>(&'s mut self, queue: &'s Queue<'s, 'env>) -> Result<ShardQueue<'s, 'env>> {
        let (own, given) = (self.device, queue.device());
        if own != given {
            return refuse(format!("queue is on {given:?}, but must be on the shards' {own:?}"));
        }
        Ok(ShardQueue { shards: self, queue })
    }
}

impl Drop for Shards<'_> {
    fn drop(&mut self) {
        unsafe { sys::ht_shards_destroy(self.raw) };
    }
}

type Locate = unsafe extern "C" fn(*const sys::ht_shards, i32, i32, *mut *mut c_void) -> i32;
type ForUnit = unsafe extern "C" fn(*mut sys::ht_shards, i32, *mut sys::ht_stream) -> i32;

impl<'s> ShardQueue<'s, '_> {
    /// This rank's range of one array. Write values only while their unit is not prefetched,
    /// acquired or waiting to expire.
    pub fn local(&self, parameter: usize, array: Array) -> Result<TensorMut<'s>> {
        let count = self.shards.range(parameter, self.shards.rank)?.len();
        let own = self.shards.parameters[parameter];
        let dtype = if array == Array::Value { own.dtype } else { DType::F32 };
        self.tensor(sys::ht_shards_local, parameter, array, dtype, &[count])
    }

    /// The elements that [`Self::local`] holds.
    pub fn local_range(&self, parameter: usize) -> Result<Range<usize>> {
        self.shards.range(parameter, self.shards.rank)
    }

    /// A whole parameter, between `acquire` and `release`. Afterwards the view shows another unit's
    /// numbers.
    pub fn whole_value(&self, parameter: usize) -> Result<Tensor<'s>> {
        let own = self.described(parameter)?;
        let dtype = own.compute_dtype.unwrap_or(own.dtype);
        Ok(*self.tensor(sys::ht_shards_whole, parameter, Array::Value, dtype, &[own.elements])?)
    }

    /// Its gradient for this microbatch, between `begin_gradients` and `reduce_gradients`.
    pub fn whole_gradient(&self, parameter: usize) -> Result<TensorMut<'s>> {
        let shape = [self.described(parameter)?.elements];
        self.tensor(sys::ht_shards_whole, parameter, Array::Gradient, DType::F32, &shape)
    }

    /// Collective. Starts to gather a unit, beside the work that follows.
    pub fn prefetch(&self, unit: usize) -> Result {
        self.for_unit(sys::ht_shards_prefetch, unit)
    }

    /// Collective. Later work waits until the unit is whole.
    pub fn acquire(&self, unit: usize) -> Result {
        self.for_unit(sys::ht_shards_acquire, unit)
    }

    pub fn release(&self, unit: usize) -> Result {
        self.for_unit(sys::ht_shards_release, unit)
    }

    /// Forgets the released units that [`Strategy::Gradients`] has kept whole.
    pub fn expire(&self) -> Result {
        check(unsafe { sys::ht_shards_expire(self.shards.raw, self.queue.raw()) })
    }

    pub fn zero_gradients(&self) -> Result {
        check(unsafe { sys::ht_shards_zero_gradients(self.shards.raw, self.queue.raw()) })
    }

    /// Gives the unit whole gradients, zeroed.
    pub fn begin_gradients(&self, unit: usize) -> Result {
        self.for_unit(sys::ht_shards_begin_gradients, unit)
    }

    /// Collective. Adds the whole gradients of the first `contributors` ranks to their owners'.
    pub fn reduce_gradients(&self, unit: usize, contributors: usize) -> Result {
        let (unit, ranks) = (number("unit", unit)?, number("contributors", contributors)?);
        check(unsafe {
            sys::ht_shards_reduce_gradients(self.shards.raw, unit, ranks, self.queue.raw())
        })
    }

    /// Collective. Later work waits until the local gradients are complete.
    pub fn finish_gradients(&self) -> Result {
        check(unsafe {
            sys::ht_shards_finish_gradients(self.shards.raw, ptr::null_mut(), self.queue.raw())
        })
    }

    /// Collective. The L2 norm of all gradients, times `scale`. Both have one fp32 element.
    pub fn gradient_norm(&self, scale: Option<Tensor<'s>>, norm: TensorMut<'s>) -> Result {
        let held = &mut Held::default();
        let (scale, norm) = (scale.lower(held), norm.lower(held));
        check(unsafe {
            sys::ht_shards_gradient_norm(self.shards.raw, scale, norm, self.queue.raw())
        })
    }

    fn described(&self, parameter: usize) -> Result<Parameter> {
        self.local_range(parameter).map(|_| self.shards.parameters[parameter])
    }

    fn for_unit(&self, entry: ForUnit, unit: usize) -> Result {
        check(unsafe { entry(self.shards.raw, number("unit", unit)?, self.queue.raw()) })
    }

    fn tensor(
        &self,
        locate: Locate,
        parameter: usize,
        array: Array,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut<'s>> {
        let array = match array {
            Array::Value => sys::HT_SHARD_VALUE,
            Array::Gradient => sys::HT_SHARD_GRADIENT,
            Array::State(index) => sys::HT_SHARD_STATE + i32::from(index),
        };
        let mut data = ptr::null_mut();
        check(unsafe {
            locate(self.shards.raw, number("parameter", parameter)?, array, &mut data)
        })?;
        // SAFETY: shards without a lender free nothing until they are dropped, and the scope has
        // borrowed them. No Rust reference ever points into their memory.
        unsafe { TensorMut::from_raw(self.queue, data, self.shards.device, dtype, shape) }
    }
}
