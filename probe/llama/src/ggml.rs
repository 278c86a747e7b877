//! ggml's tensors. Their struct has no stable layout, so ours is checked against tensors that the library makes.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::symbols::function;

/// The start of `ggml_tensor`.
#[repr(C)]
pub struct Tensor {
    kind: c_int,
    buffer: *const c_void,
    /// The innermost dimension first.
    pub sizes: [i64; 4],
    /// In bytes.
    strides: [usize; 4],
    op: c_int,
    op_params: [i32; 16],
    flags: i32,
    sources: [*const Tensor; 10],
    view_source: *const Tensor,
    view_offset: usize,
    data: *const c_void,
    name: [u8; 64],
}

#[repr(C)]
struct InitParams {
    bytes: usize,
    memory: *mut c_void,
    no_alloc: bool,
}

type Name = unsafe extern "C" fn(c_int) -> *const c_char;

/// # Safety
/// The pointer is null, or to text that lives as long as the process.
pub unsafe fn static_text(pointer: *const c_char) -> &'static str {
    // SAFETY: the caller promises it.
    if pointer.is_null() { "" } else { unsafe { CStr::from_ptr(pointer) }.to_str().unwrap_or_default() }
}

/// Whether this ggml lays its tensors out as [`Tensor`] does. No tensor may be read otherwise.
pub fn has_known_layout() -> Option<bool> {
    type Context = *mut c_void;
    let init = function!(c"ggml_init", unsafe extern "C" fn(InitParams) -> Context)?;
    let free = function!(c"ggml_free", unsafe extern "C" fn(Context))?;
    let new = function!(c"ggml_new_tensor_2d", unsafe extern "C" fn(Context, c_int, i64, i64) -> *const Tensor)?;
    let multiply =
        function!(c"ggml_mul_mat", unsafe extern "C" fn(Context, *const Tensor, *const Tensor) -> *const Tensor)?;
    let transpose = function!(c"ggml_transpose", unsafe extern "C" fn(Context, *const Tensor) -> *const Tensor)?;
    let set_name = function!(c"ggml_set_name", unsafe extern "C" fn(*const Tensor, *const c_char) -> *const Tensor)?;
    let data = function!(c"ggml_get_data", unsafe extern "C" fn(*const Tensor) -> *const c_void)?;
    const HALF: c_int = 1;
    // SAFETY: the tensors lie in a context far larger than they are, so a field in a wrong place is read within it.
    unsafe {
        let context = init(InitParams { bytes: 1 << 16, memory: std::ptr::null_mut(), no_alloc: false });
        let (a, b) = (new(context, HALF, 3, 5), new(context, 0, 3, 7));
        let (product, view) = (&*set_name(multiply(context, a, b), c"product".as_ptr()), &*transpose(context, a));
        let fits = (product.sizes, product.strides[..2].to_vec()) == ([5, 7, 1, 1], vec![4, 20])
            && product.sources[..3] == [a, b, std::ptr::null()]
            && (view.kind, view.view_source, view.data) == (HALF, a, data(a))
            && product.name() == "product"
            && product.op() == "MUL_MAT";
        free(context);
        Some(fits)
    }
}

/// # Safety
/// `graph` is a `ggml_cgraph` that outlives the result, and the layout is known.
pub unsafe fn nodes_of<'a>(graph: *mut c_void) -> Option<Vec<&'a Tensor>> {
    let count = function!(c"ggml_graph_n_nodes", unsafe extern "C" fn(*mut c_void) -> c_int)?;
    let node = function!(c"ggml_graph_node", unsafe extern "C" fn(*mut c_void, c_int) -> *const Tensor)?;
    // SAFETY: the caller promises it.
    unsafe { (0..count(graph)).map(|index| node(graph, index).as_ref()).collect() }
}

impl Tensor {
    /// The scheduler calls its copy of a tensor for another device `CUDA0#name#0`.
    pub fn name(&self) -> &str {
        let name = CStr::from_bytes_until_nul(&self.name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default();
        name.split('#').nth(1).unwrap_or(name)
    }

    /// Such as `MUL_MAT`, or `NONE` for an input or a weight.
    pub fn op(&self) -> &'static str {
        // SAFETY: the number is that of an op, and ggml's names are constants.
        function!(c"ggml_op_name", Name).map_or("", |name| unsafe { static_text(name(self.op)) })
    }

    /// torch's name for its type, or else ggml's.
    pub fn dtype(&self) -> &'static str {
        // SAFETY: the number is that of a type, and ggml's names are constants.
        match function!(c"ggml_type_name", Name).map_or("", |name| unsafe { static_text(name(self.kind)) }) {
            "f32" => "float32",
            "f16" => "float16",
            "bf16" => "bfloat16",
            "i32" => "int32",
            "i64" => "int64",
            other => other,
        }
    }

    pub fn source(&self, index: usize) -> Option<&Self> {
        // SAFETY: a graph's tensors live as long as the graph.
        unsafe { self.sources[index].as_ref() }
    }

    pub fn sources(&self) -> impl Iterator<Item = &Self> {
        (0..self.sources.len()).filter_map(|index| self.source(index))
    }

    /// The tensor whose memory it shares, or else itself.
    pub fn base(&self) -> &Self {
        // SAFETY: a graph's tensors live as long as the graph.
        unsafe { self.view_source.as_ref() }.unwrap_or(self)
    }

    pub fn elements(&self) -> usize {
        self.sizes.iter().product::<i64>() as usize
    }

    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Its elements in row-major order, from whichever device. `None` for a type that is stored in blocks.
    pub fn read(&self) -> Option<Vec<u8>> {
        let get = function!(c"ggml_backend_tensor_get", unsafe extern "C" fn(*const Tensor, *mut u8, usize, usize))?;
        let size = match self.dtype() {
            "float16" | "bfloat16" => 2,
            "float32" | "int32" => 4,
            "int64" => 8,
            _ => return None,
        };
        if self.elements() == 0 || self.data.is_null() || self.base().buffer.is_null() {
            return (self.elements() == 0).then(Vec::new);
        }
        let (sizes, strides) = (self.sizes.map(|size| size as usize), self.strides);
        let mut span = vec![0; size + (0..4).map(|axis| (sizes[axis] - 1) * strides[axis]).sum::<usize>()];
        // SAFETY: the tensor has memory, and the span ends with its last element.
        unsafe { get(self, span.as_mut_ptr(), 0, span.len()) };
        if (0..4).all(|axis| sizes[axis] == 1 || strides[axis] == size * sizes[..axis].iter().product::<usize>()) {
            return Some(span);
        }
        let offset_of = |element: usize| {
            (0..4)
                .map(|axis| element / sizes[..axis].iter().product::<usize>() % sizes[axis] * strides[axis])
                .sum::<usize>()
        };
        Some((0..self.elements()).flat_map(|element| &span[offset_of(element)..][..size]).copied().collect())
    }

    pub fn read_integers(&self) -> Option<Vec<i32>> {
        let bytes = self.read().filter(|_| self.dtype() == "int32")?;
        Some(bytes.as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes)).collect())
    }
}
