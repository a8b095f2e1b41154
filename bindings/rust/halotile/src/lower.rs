//! How Rust values become the fields of the C structs.

use std::{any::Any, ptr, rc::Rc};

use crate::{sys, Tensor, TensorMut};

/// A C struct with its `struct_size` and the given fields, and zero in the rest.
macro_rules! sized {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let raw = $crate::sys::$name {
            struct_size: std::mem::size_of::<$crate::sys::$name>() as u32,
            $($field $(: $value)?,)*
            ..Default::default()
        };
        raw
    }};
}
pub(crate) use sized;

/// Holds what the arguments of one call point to.
#[derive(Default)]
pub struct Held(Vec<Rc<dyn Any>>);

impl Held {
    pub fn keep<T: 'static>(&mut self, value: T) -> *const T {
        let kept = Rc::new(value);
        let address = Rc::as_ptr(&kept);
        self.0.push(kept);
        address
    }
}

pub trait Lower {
    type Raw;
    /// The result may point into `self` and `held`.
    fn lower(&self, held: &mut Held) -> Self::Raw;
}

impl Lower for Tensor<'_> {
    type Raw = *const sys::ht_tensor;
    fn lower(&self, held: &mut Held) -> Self::Raw {
        held.keep(self.raw())
    }
}

impl Lower for TensorMut<'_> {
    type Raw = *const sys::ht_tensor;
    fn lower(&self, held: &mut Held) -> Self::Raw {
        held.keep(self.raw())
    }
}

impl Lower for bool {
    type Raw = i32;
    fn lower(&self, _: &mut Held) -> i32 {
        (*self).into()
    }
}

/// What C takes to mean "absent" or "the default".
pub trait Absent {
    const ABSENT: Self;
}

impl<T> Absent for *const T {
    const ABSENT: Self = ptr::null();
}

impl<T: Lower> Lower for Option<T>
where
    T::Raw: Absent,
{
    type Raw = T::Raw;
    fn lower(&self, held: &mut Held) -> T::Raw {
        self.as_ref().map_or(Absent::ABSENT, |value| value.lower(held))
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Absent for $type {
            const ABSENT: Self = 0 as $type;
        }
        impl Lower for $type {
            type Raw = Self;
            fn lower(&self, _: &mut Held) -> Self {
                *self
            }
        }
    )*};
}
numbers!(i32, i64, u32, u64, f32, f64);

/// A public enum whose values are C's constants. The first is the default.
macro_rules! c_enum {
    ($(#[$doc:meta])* $name:ident { $first:ident = $zero:ident $(, $other:ident = $value:ident)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(i32)]
        pub enum $name {
            #[default]
            $first = $crate::sys::$zero,
            $($other = $crate::sys::$value),*
        }

        impl $crate::lower::Lower for $name {
            type Raw = i32;
            fn lower(&self, _: &mut $crate::lower::Held) -> i32 {
                *self as i32
            }
        }
    };
}
pub(crate) use c_enum;
