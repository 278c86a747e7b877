//! Finds the functions of llama.cpp and ggml in the process. Nothing is linked, so any build will do.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

/// Gives the function of this name and type, or `None` if the process has none but ours.
macro_rules! function {
    ($name:literal, $signature:ty) => {{
        static FOUND: std::sync::OnceLock<Option<$signature>> = std::sync::OnceLock::new();
        // SAFETY: each use states the signature that the function's header has.
        let typed =
            |address: std::ptr::NonNull<std::ffi::c_void>| unsafe { std::mem::transmute::<_, $signature>(address) };
        *FOUND.get_or_init(|| $crate::symbols::find($name).map(typed))
    }};
}
pub(crate) use function;

pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name ends in a zero.
    let next = NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) });
    next.or_else(|| in_a_private_library(name))
}

/// A library that Python's ctypes has loaded is not searched by default, although its own calls reach us.
fn in_a_private_library(name: &CStr) -> Option<NonNull<c_void>> {
    unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and `paths` is the vector below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the callback only appends to the vector.
    unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut paths).cast()) };
    // SAFETY: the names end in a zero, and RTLD_NOLOAD runs no code of a library.
    let in_library = |path: &CString| unsafe {
        let library = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))
    };
    paths
        .iter()
        .filter_map(in_library)
        .find(|&address| library_of(address.as_ptr()) != library_of(find as *const c_void))
}

fn library_of(address: *const c_void) -> *mut c_void {
    // SAFETY: the struct is valid as zeros, and dladdr takes any address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &raw mut info);
        info.dli_fbase
    }
}
