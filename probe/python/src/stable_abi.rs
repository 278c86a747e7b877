//! torch's stable C ABI, which says where a host tensor's storage lies. Asking that in Python takes four calls, each of
//! which costs more than the copy of a small tensor.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;

const SUCCESS: i32 = 0;

type Getter<T> = unsafe extern "C" fn(*mut c_void, *mut T) -> i32;

struct Functions {
    from_python: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut c_void) -> i32,
    delete: unsafe extern "C" fn(*mut c_void) -> i32,
    is_negated: Getter<bool>,
    first_element: Getter<*mut c_void>,
    storage_offset: Getter<i64>,
    storage_size: Getter<i64>,
}

impl Functions {
    /// `None` for a torch that predates one of them.
    fn find() -> Option<Self> {
        // SAFETY: this only looks up a library that is loaded already. Each field has the type of its function in
        // torch's `shim.h`, which the stable ABI keeps.
        unsafe {
            let library = libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if library.is_null() {
                return None;
            }
            Some(Self {
                from_python: function(library, c"torch_tensor_from_pyobject")?,
                delete: function(library, c"aoti_torch_delete_tensor_object")?,
                is_negated: function(library, c"torch_is_neg")?,
                first_element: function(library, c"aoti_torch_get_data_ptr")?,
                storage_offset: function(library, c"aoti_torch_get_storage_offset")?,
                storage_size: function(library, c"aoti_torch_get_storage_size")?,
            })
        }
    }
}

/// # Safety
/// `library` must be open, and `F` the type of a pointer to this function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for both.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// A reference to a tensor. It does not keep the tensor from being given another storage.
pub struct Handle<'py> {
    functions: &'static Functions,
    tensor: *mut c_void,
    gil: PhantomData<Python<'py>>,
}

impl<'py> Handle<'py> {
    /// For a tensor of torch's that has a storage. Of any other, torch would log an error.
    pub fn of(tensor: &Bound<'py, PyAny>) -> Option<Self> {
        static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
        let functions = FUNCTIONS.get_or_init(Functions::find).as_ref()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the object is alive, the GIL is held, and torch checks the object's type.
        let status = unsafe { (functions.from_python)(tensor.as_ptr(), &mut handle) };
        (status == SUCCESS).then(|| Self { functions, tensor: handle, gil: PhantomData })
    }

    /// Whether its elements are stored with the opposite sign.
    pub fn is_negated(&self) -> Option<bool> {
        self.get(self.functions.is_negated)
    }

    /// The address and the size of its storage.
    pub fn extent(&self, element_size: usize) -> Option<(u64, u64)> {
        let first_element = self.get(self.functions.first_element)? as u64;
        let offset = u64::try_from(self.get(self.functions.storage_offset)?).ok()?;
        let address = first_element.checked_sub(offset.checked_mul(element_size as u64)?)?;
        Some((address, self.get(self.functions.storage_size)?.try_into().ok()?))
    }

    fn get<T: Default>(&self, getter: Getter<T>) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the handle lives until `self` is dropped, and a getter writes one `T`.
        (unsafe { getter(self.tensor, &mut value) } == SUCCESS).then_some(value)
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { (self.functions.delete)(self.tensor) };
    }
}
