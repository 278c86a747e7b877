//! DLPack's C exchange API, which describes a tensor without a Python call for each of its properties.

use std::ffi::{c_int, c_void};

use probe_core::dtype::Dtype;
use probe_core::value::{Layout, Name};
use pyo3::ffi;
use pyo3::prelude::*;

const CPU: i32 = 1;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

#[repr(C)]
struct ExchangeApi {
    major: u32,
    minor: u32,
    previous: *const c_void,
    unused: [*const c_void; 3],
    describe: Option<Describe>,
}

#[derive(Clone, Copy)]
pub struct Exchange(Describe);

impl Exchange {
    /// `None` for frameworks that predate the API or have moved past its first version.
    pub fn of(class: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let name = c"dlpack_exchange_api".as_ptr();
        // SAFETY: a capsule of this name holds a table that lives as long as the process and starts with its
        // version; version 1 has the layout of `ExchangeApi`.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
                return None;
            }
            let api = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<ExchangeApi>();
            if (*api).major == 1 { (*api).describe.map(Self) } else { None }
        }
    }

    /// The layout of a dense tensor, with the address of its first element as `storage`. For one that is not on the
    /// host, also DLPack's numbers for its kind of device and for the device itself.
    ///
    /// # Safety
    /// `tensor` must be an instance of the class that this came from.
    pub unsafe fn layout(self, tensor: &Bound<'_, PyAny>) -> Option<(Layout, Option<(i32, i32)>)> {
        // SAFETY: all zeros is a valid `DlTensor`. The call fills it with pointers to `ndim` sizes and strides,
        // which stay valid until Python code runs again.
        unsafe {
            let mut found: DlTensor = std::mem::zeroed();
            if self.0(tensor.as_ptr(), &mut found) != 0 {
                drop(PyErr::take(tensor.py()));
                return None;
            }
            let dimensions = usize::try_from(found.ndim).ok()?;
            if found.lanes != 1 || (dimensions > 0 && found.strides.is_null()) {
                return None;
            }
            let layout = Layout {
                dtype: dtype(found.code, found.bits)?,
                shape: (0..dimensions).map(|axis| *found.shape.add(axis) as usize).collect(),
                strides: (0..dimensions).map(|axis| *found.strides.add(axis) as isize).collect(),
                device: Name::new_inline("cpu"),
                storage: found.data as u64 + found.byte_offset,
                offset: 0,
            };
            Some((layout, (found.device_type != CPU).then_some((found.device_type, found.device_id))))
        }
    }
}

fn dtype(code: u8, bits: u8) -> Option<Dtype> {
    Some(match (code, bits) {
        (0, 8) => Dtype::I8,
        (0, 16) => Dtype::I16,
        (0, 32) => Dtype::I32,
        (0, 64) => Dtype::I64,
        (1, 8) => Dtype::U8,
        (1, 16) => Dtype::U16,
        (1, 32) => Dtype::U32,
        (1, 64) => Dtype::U64,
        (2, 16) => Dtype::F16,
        (2, 32) => Dtype::F32,
        (2, 64) => Dtype::F64,
        (4, 16) => Dtype::Bf16,
        (6, 8) => Dtype::Bool,
        (10, 8) => Dtype::F8E4m3,
        (12, 8) => Dtype::F8E5m2,
        _ => return None,
    })
}
