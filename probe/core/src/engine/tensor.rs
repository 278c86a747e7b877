//! What an engine hands over to be recorded.

use std::borrow::Cow;

use zerocopy::IntoBytes;

use crate::dtype::Dtype;
use crate::value::{Layout, Shape};

/// A tensor's elements in row-major order, as little-endian bytes.
pub struct Tensor<'a> {
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    pub(super) bytes: Cow<'a, [u8]>,
}

impl<'a> Tensor<'a> {
    /// `dtype` is torch's name for the type, such as `"bfloat16"`. One that is not known is kept as raw bytes.
    pub fn new(dtype: &str, shape: &[usize], bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        let bytes = bytes.into();
        let raw = || {
            let size = bytes.len().checked_div(Layout::contiguous(Dtype::U8, shape).elements());
            Dtype::named(dtype, size.and_then(|size| u8::try_from(size).ok()).unwrap_or(1).max(1))
        };
        Self { dtype: Dtype::known(dtype).unwrap_or_else(raw), shape: Shape::from_slice(shape), bytes }
    }
}

/// What can be recorded. It is asked only while recording is on, so it may copy from a device.
pub trait Record {
    /// Usually one. None, or one whose bytes do not fit its shape, is a gap.
    fn tensors(&self) -> Vec<Tensor<'_>>;
}

impl Record for Tensor<'_> {
    fn tensors(&self) -> Vec<Tensor<'_>> {
        vec![Tensor {
            dtype: self.dtype.clone(),
            shape: Shape::from_slice(&self.shape),
            bytes: Cow::Borrowed(&self.bytes),
        }]
    }
}

macro_rules! record_numbers {
    ($($number:ty => $dtype:literal),*) => {$(
        impl Record for Vec<$number> {
            fn tensors(&self) -> Vec<Tensor<'_>> {
                vec![Tensor::new($dtype, &[self.len()], self.as_bytes())]
            }
        }
    )*};
}

record_numbers!(f32 => "float32", f64 => "float64", i32 => "int32", i64 => "int64", u32 => "uint32");

/// Several values, in their order.
impl<R: Record, const N: usize> Record for [&R; N] {
    fn tensors(&self) -> Vec<Tensor<'_>> {
        self.iter().flat_map(|value| tensors_or_gap(*value)).collect()
    }
}

/// Any number of values, in their order.
impl Record for [Tensor<'_>] {
    fn tensors(&self) -> Vec<Tensor<'_>> {
        self.iter().flat_map(Record::tensors).collect()
    }
}

pub(super) fn tensors_or_gap(value: &(impl Record + ?Sized)) -> Vec<Tensor<'_>> {
    let mut tensors = value.tensors();
    if tensors.is_empty() {
        tensors.push(Tensor::new("uint8", &[1], &[][..]));
    }
    tensors
}
