use crate::sys;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum DType {
    #[default]
    F32 = sys::HT_FLOAT32,
    F16 = sys::HT_FLOAT16,
    Bf16 = sys::HT_BFLOAT16,
    F64 = sys::HT_FLOAT64,
    I64 = sys::HT_INT64,
    I32 = sys::HT_INT32,
    I16 = sys::HT_INT16,
    I8 = sys::HT_INT8,
    U8 = sys::HT_UINT8,
    Bool = sys::HT_BOOL,
}

impl DType {
    /// Bytes an element.
    pub fn size(self) -> usize {
        (self as usize >> 8 & 0xff) / 8
    }
}

/// The bits of an IEEE half. [`Queue::copy`](crate::Queue::copy) converts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16. [`Queue::copy`](crate::Queue::copy) converts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// Any value but 0 is true, which Rust's own `bool` does not allow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bool(pub u8);

/// What a tensor can hold.
///
/// # Safety
/// The type has the size of `DTYPE`, and every pattern of bits is a value of it.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {
        $(unsafe impl Element for $type { const DTYPE: DType = DType::$dtype; })*
    };
}
elements!(f32 => F32, F16 => F16, Bf16 => Bf16, f64 => F64, Bool => Bool);
elements!(i64 => I64, i32 => I32, i16 => I16, i8 => I8, u8 => U8);
