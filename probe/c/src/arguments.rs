//! The structs of `probe.h`, and how they are read.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::str::FromStr;
use std::sync::Once;

use probe_core::engine::{self, Axis};
use probe_core::recorder::say;

#[repr(C)]
pub struct Tensor {
    pub dtype: *const c_char,
    shape: *const usize,
    dimensions: usize,
    pub data: *const c_void,
    bytes: usize,
    pub axes: *const c_char,
    pub source: u64,
    pub source_output: usize,
}

#[repr(C)]
pub struct Op {
    pub name: *const c_char,
    pub class_name: *const c_char,
    pub role: *const c_char,
    pub output_axes: *const c_char,
    pub is_operator: bool,
}

#[repr(C)]
pub struct Coordinate {
    pub index: u32,
    pub size: u32,
}

/// # Safety
/// The pointer is null, or to text that ends in a zero and outlives the result.
pub unsafe fn text<'a>(pointer: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller promises it.
    if pointer.is_null() { "".into() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy() }
}

/// # Safety
/// The pointer is null, or to so many items that outlive the result.
pub unsafe fn items<'a, T>(pointer: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller promises it.
    if pointer.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(pointer, count) } }
}

/// A word that is not known is left out, and the first such gets a line on standard error.
pub fn word<T: FromStr<Err = String>>(text: &str) -> Option<T> {
    static WARNING: Once = Once::new();
    let warn = |reason: String| WARNING.call_once(|| say(&format!("a statement is left out: {reason}")));
    Some(text).filter(|text| !text.is_empty())?.parse().map_err(warn).ok()
}

pub fn axes(text: &str) -> Option<Vec<Axis>> {
    text.split_whitespace().map(word).collect::<Option<Vec<_>>>().filter(|axes| !axes.is_empty())
}

impl Tensor {
    /// # Safety
    /// Its pointers are as `probe.h` describes them.
    pub unsafe fn shape(&self) -> &[usize] {
        // SAFETY: the caller promises it.
        unsafe { items(self.shape, self.dimensions) }
    }

    /// # Safety
    /// Its pointers are as `probe.h` describes them.
    pub unsafe fn read(&self) -> engine::Tensor<'_> {
        // SAFETY: the caller promises it.
        unsafe { engine::Tensor::new(&text(self.dtype), self.shape(), items(self.data.cast::<u8>(), self.bytes)) }
    }
}
