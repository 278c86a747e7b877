//! The C twin of `probe_core::engine`. `include/probe.h` documents each function.
//!
//! All of them are safe to call with pointers that are as that header describes them, and their unsafe blocks rest on
//! that alone.
#![expect(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks, reason = "the one contract is stated above")]

mod arguments;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use arguments::{Coordinate, Op, Tensor, axes, items, text, word};
use probe_core::engine::{self, Access, Mesh, Outputs, Probe, State};

pub struct Pass {
    pass: engine::Pass,
    /// A call's number is its place here, counted from 1.
    ended: Vec<Outputs>,
}

fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

unsafe fn path<'a>(pointer: *const c_char) -> Option<&'a Path> {
    (!pointer.is_null()).then(|| Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes())))
}

unsafe fn read_all<'a>(tensors: *const Tensor, count: usize) -> Vec<engine::Tensor<'a>> {
    unsafe { items(tensors, count).iter().map(|tensor| tensor.read()).collect() }
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_from_env() -> *mut Probe {
    handle(Probe::from_env())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_tensors(dump_path: *const c_char) -> *mut Probe {
    handle(unsafe { path(dump_path) }.map(Probe::tensors).unwrap_or_default())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_statistics(dump_path: *const c_char) -> *mut Probe {
    handle(unsafe { path(dump_path) }.map(Probe::statistics).unwrap_or_default())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_close(recorder: *mut Probe) -> bool {
    recorder.is_null() || unsafe { Box::from_raw(recorder) }.close()
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_set_on(recorder: Option<&Probe>, on: bool) {
    recorder.iter().for_each(|recorder| recorder.set_on(on));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_setting(recorder: Option<&Probe>, name: *const c_char, value: *const c_char) {
    recorder.iter().for_each(|recorder| unsafe { recorder.setting(&text(name), &text(value)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_weight(
    recorder: Option<&Probe>,
    module: *const c_char,
    name: *const c_char,
    weight: Option<&Tensor>,
) {
    let Some((recorder, weight)) = recorder.zip(weight) else { return };
    unsafe {
        match weight.data.is_null() {
            true => recorder.weight_layout(&text(module), &text(name), &text(weight.dtype), weight.shape()),
            false => recorder.weight(&text(module), &text(name), &weight.read()),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_table(recorder: Option<&Probe>, module: *const c_char, rows: u64) {
    recorder.iter().for_each(|recorder| recorder.table(&unsafe { text(module) }, rows));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_class_role(recorder: Option<&Probe>, class_name: *const c_char, role: *const c_char) {
    if let Some((recorder, role)) = recorder.zip(word(&unsafe { text(role) })) {
        recorder.class_role(&unsafe { text(class_name) }, role);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_mesh(recorder: Option<&Probe>, places: Option<&[Coordinate; 5]>) {
    let Some((recorder, places)) = recorder.zip(places) else { return };
    let [data, pipeline, tensor, expert, context] =
        places.each_ref().map(|it| engine::Coordinate { index: it.index, size: it.size });
    recorder.mesh(Mesh { data, pipeline, tensor, expert, context });
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_idle(recorder: Option<&Probe>) {
    recorder.iter().for_each(|recorder| recorder.idle());
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_begin_pass(recorder: Option<&Probe>) -> *mut Pass {
    recorder.map_or(std::ptr::null_mut(), |recorder| handle(Pass { pass: recorder.pass(), ended: Vec::new() }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_end_pass(pass: *mut Pass, error: *const c_char) {
    if !pass.is_null() {
        let mut ended = unsafe { Box::from_raw(pass) };
        if !error.is_null() {
            ended.pass.fail(unsafe { text(error) });
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_request(
    pass: Option<&mut Pass>,
    name: *const c_char,
    first_position: u64,
    tokens: *const u32,
    count: usize,
) {
    if let Some(Pass { pass, .. }) = pass {
        unsafe { pass.request(&text(name), first_position, items(tokens, count)) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_request_after(
    pass: Option<&mut Pass>,
    name: *const c_char,
    earlier: *const u32,
    earlier_count: usize,
    tokens: *const u32,
    count: usize,
) {
    if let Some(Pass { pass, .. }) = pass {
        unsafe { pass.request_after(&text(name), items(earlier, earlier_count), items(tokens, count)) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_wants(pass: Option<&Pass>, path: *const c_char) -> bool {
    pass.is_some_and(|it| it.pass.wants(&unsafe { text(path) }))
}

unsafe fn described(op: &Op, inputs: &[Tensor], ended: &[Outputs]) -> engine::Op {
    let [name, class, role, output_axes] =
        [op.name, op.class_name, op.role, op.output_axes].map(|it| unsafe { text(it) });
    let mut stated = if op.is_operator { engine::Op::operator(&name) } else { engine::Op::module(&name) }.class(&class);
    if let Some(role) = word(&role) {
        stated = stated.role(role);
    }
    if let Some(axes) = axes(&output_axes) {
        stated = stated.output_axes(0, &axes);
    }
    for (index, input) in inputs.iter().enumerate() {
        if let Some(axes) = axes(&unsafe { text(input.axes) }) {
            stated = stated.input_axes(index, &axes);
        }
        if let Some(source) = (input.source as usize).checked_sub(1).and_then(|call| ended.get(call)) {
            stated = stated.source(index, source, input.source_output);
        }
    }
    stated
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_enter(pass: Option<&mut Pass>, op: Option<&Op>, inputs: *const Tensor, count: usize) {
    if let Some((Pass { pass, ended }, op)) = pass.filter(|it| it.pass.is_recording()).zip(op) {
        unsafe { pass.enter(|| described(op, items(inputs, count), ended), &read_all(inputs, count)[..]) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_exit(pass: Option<&mut Pass>, outputs: *const Tensor, count: usize) -> u64 {
    let Some(Pass { pass, ended }) = pass.filter(|it| it.pass.is_recording()) else { return 0 };
    ended.push(pass.exit::<&str>(Ok(&unsafe { read_all(outputs, count) }[..])));
    ended.len() as u64
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_exit_with_error(pass: Option<&mut Pass>, error: *const c_char) {
    if let Some(Pass { pass, .. }) = pass {
        pass.exit(Err::<&engine::Tensor<'_>, _>(unsafe { text(error) }));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_save(pass: Option<&mut Pass>, name: *const c_char, values: *const Tensor, count: usize) {
    if let Some(Pass { pass, .. }) = pass {
        unsafe { pass.save(&text(name), &read_all(values, count)[..]) };
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn probe_key(pass: Option<&mut Pass>, key: f64) {
    if let Some(Pass { pass, .. }) = pass {
        pass.key(key);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn probe_state(
    pass: Option<&mut Pass>,
    is_written: bool,
    name: *const c_char,
    request: *const c_char,
    start: u64,
    end: u64,
    layer: i32,
    hash: u64,
) {
    let Some(Pass { pass, .. }) = pass else { return };
    pass.state(|| State {
        access: if is_written { Access::Written } else { Access::Read },
        name: unsafe { text(name) }.as_ref().into(),
        request: (!request.is_null()).then(|| unsafe { text(request) }.as_ref().into()),
        positions: (start <= end).then_some(start..end),
        layer: layer.try_into().ok(),
        hash,
    });
}
