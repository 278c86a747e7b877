//! Records an unmodified llama.cpp. The loader takes the functions below for llama.cpp's and ggml's own, and each
//! passes its call on.
//!
//! They are safe to call as those are, and their unsafe blocks rest on that alone. llama.cpp's functions may throw, so
//! all are `C-unwind`.
#![expect(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks, reason = "the one contract is stated above")]

mod ggml;
mod llama;
mod modules;
mod requests;
mod session;
mod step;
mod symbols;

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, Once, PoisonError};

use probe_core::recorder::say;
use rustc_hash::FxBuildHasher;

use llama::{Batch, Pointer};
use requests::{Row, Sequences};
use session::Session;
use step::Step;
use symbols::function;

/// With `is_asked` it says whether it wants a node, and without it is handed the node and says whether to go on.
type Callback = unsafe extern "C-unwind" fn(node: &ggml::Tensor, is_asked: bool, data: Pointer) -> bool;

/// The call of `llama_decode` that this thread is in.
struct Decoding {
    session: &'static Session,
    memory: Pointer,
    /// The rows that no graph has computed yet. `None` in a warm-up.
    rows: Option<Vec<Row>>,
}

/// One graph that is being computed.
struct Computing {
    step: Option<Step>,
    /// The program may have a callback too.
    other: Option<(Callback, Pointer)>,
    other_wants_the_node: bool,
}

thread_local! {
    static DECODING: RefCell<Option<Decoding>> = const { RefCell::new(None) };
}

/// The program's own callback for each scheduler, with its data, by their addresses.
static CALLBACKS: Mutex<Vec<(usize, Callback, usize)>> = Mutex::new(Vec::new());

/// A fault of ours must not take the engine down.
fn shielded<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok().flatten()
}

/// A function that was called can be found, since the caller was linked against it.
macro_rules! real {
    ($name:literal, fn($($argument:ty),*) $(-> $result:ty)?) => {
        function!($name, unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?).unwrap_or_else(|| std::process::abort())
    };
}

/// It also ends the call if llama.cpp throws.
struct EndOfDecoding(Cell<Option<Decoding>>);

impl Drop for EndOfDecoding {
    fn drop(&mut self) {
        if let Some(Decoding { session, .. }) = DECODING.replace(self.0.take()) {
            // A server is killed when it is no longer needed, and never says that it is idle.
            session.probe.idle();
        }
    }
}

unsafe fn begin_decoding(context: Pointer, batch: &Batch) -> EndOfDecoding {
    let decoding = shielded(|| unsafe {
        let model = llama::model_of(context);
        let session = Session::open(model).filter(|session| session.model == model.addr())?;
        let rows = Some(batch.rows(context)).filter(|rows| !llama::is_warm_up(model, rows));
        Some(Decoding { session, memory: llama::memory_of(context), rows })
    });
    EndOfDecoding(DECODING.replace(decoding).into())
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_decode(context: Pointer, batch: Batch) -> i32 {
    let _end = unsafe { begin_decoding(context, &batch) };
    let decode = real!(c"llama_decode", fn(Pointer, Batch) -> i32);
    unsafe { decode(context, batch) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_encode(context: Pointer, batch: Batch) -> i32 {
    let _end = unsafe { begin_decoding(context, &batch) };
    let encode = real!(c"llama_encode", fn(Pointer, Batch) -> i32);
    unsafe { encode(context, batch) }
}

unsafe fn set_callback(scheduler: Pointer, callback: Option<(Callback, Pointer)>) {
    let set = real!(c"ggml_backend_sched_set_eval_callback", fn(Pointer, Option<Callback>, Pointer));
    unsafe { set(scheduler, callback.map(|it| it.0), callback.map_or(std::ptr::null_mut(), |it| it.1)) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_eval_callback(
    scheduler: Pointer,
    callback: Option<Callback>,
    data: Pointer,
) {
    let mut callbacks = CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner);
    callbacks.retain(|&(own, ..)| own != scheduler.addr());
    callbacks.extend(callback.map(|callback| (scheduler.addr(), callback, data.expose_provenance())));
    unsafe { set_callback(scheduler, callback.map(|callback| (callback, data))) };
}

/// `None` if this graph is not to be recorded.
unsafe fn begin_step(decoding: &mut Decoding, graph: Pointer) -> Option<Step> {
    static WARNING: Once = Once::new();
    let nodes = unsafe { ggml::nodes_of(graph) }?;
    let Some(model) = modules::find(&nodes) else {
        // A graph that only shifts the cache has no weights.
        if nodes.iter().any(|node| node.op() == "MUL_MAT_ID" || node.name().starts_with("result")) {
            WARNING.call_once(|| say("this model's graph has no layers that probe knows, and is not recorded"));
        }
        return None;
    };
    let Decoding { session, memory, rows } = decoding;
    session.describe_once(&model);
    let (waiting, mut pass) = (rows.as_mut()?, session.probe.pass());
    let tokens = model.tokens.filter(|_| !waiting.is_empty()).and_then(ggml::Tensor::read_integers);
    let positions = model.positions.and_then(ggml::Tensor::read_integers);
    if let Some(rows) = tokens.as_ref().and_then(|tokens| requests::take_rows(waiting, tokens, positions.as_deref())) {
        session.list(*memory, &rows, &mut pass);
    }
    let count = tokens.map_or_else(|| model.root.children[0].outputs[0].sizes[1] as usize, |tokens| tokens.len());
    pass.is_recording().then(|| Step::new(pass, &model.root, count.max(1)))
}

unsafe extern "C-unwind" fn on_node(node: &ggml::Tensor, is_asked: bool, data: Pointer) -> bool {
    let computing = unsafe { &mut *data.cast::<Computing>() };
    let ask_other =
        |is_asked| computing.other.is_some_and(|(callback, data)| unsafe { callback(node, is_asked, data) });
    if is_asked {
        computing.other_wants_the_node = ask_other(true);
        return computing.other_wants_the_node || computing.step.as_ref().is_some_and(|step| step.wants(node));
    }
    let goes_on = !computing.other_wants_the_node || ask_other(false);
    computing.step = computing.step.take().and_then(|mut step| {
        shielded(|| {
            step.take(node);
            Some(step)
        })
    });
    goes_on
}

/// It gives the scheduler the program's own callback back, also if ggml throws.
struct EndOfComputing(Pointer, Option<(Callback, Pointer)>);

impl Drop for EndOfComputing {
    fn drop(&mut self) {
        unsafe { set_callback(self.0, self.1) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_graph_compute_async(scheduler: Pointer, graph: Pointer) -> c_int {
    let compute = real!(c"ggml_backend_sched_graph_compute_async", fn(Pointer, Pointer) -> c_int);
    let step = shielded(|| DECODING.with_borrow_mut(|decoding| unsafe { begin_step(decoding.as_mut()?, graph) }));
    if step.is_none() {
        return unsafe { compute(scheduler, graph) };
    }
    let other =
        CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner).iter().copied().find(|it| it.0 == scheduler.addr());
    let other = other.map(|(_, callback, data)| (callback, std::ptr::with_exposed_provenance_mut(data)));
    let mut computing = Computing { step, other, other_wants_the_node: false };
    let status = unsafe {
        let _end = EndOfComputing(scheduler, other);
        set_callback(scheduler, Some((on_node, (&raw mut computing).cast())));
        compute(scheduler, graph)
    };
    shielded(|| {
        computing.step.map(|step| step.finish((status != 0).then(|| format!("ggml has failed with status {status}"))))
    });
    status
}

fn change_sequences(memory: Pointer, change: impl FnOnce(&mut Sequences)) {
    shielded(|| Session::get().map(|session| session.change_sequences(memory, change)));
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_memory_seq_cp(memory: Pointer, from: i32, to: i32, start: i32, end: i32) {
    change_sequences(memory, |sequences| if start <= 0 { sequences.copy(from, to) } else { sequences.forget(to) });
    let copy = real!(c"llama_memory_seq_cp", fn(Pointer, i32, i32, i32, i32));
    unsafe { copy(memory, from, to, start, end) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_memory_seq_add(memory: Pointer, sequence: i32, start: i32, end: i32, shift: i32) {
    change_sequences(memory, |sequences| sequences.forget(sequence));
    let add = real!(c"llama_memory_seq_add", fn(Pointer, i32, i32, i32, i32));
    unsafe { add(memory, sequence, start, end, shift) }
}

/// The end of a state holds its last layer's values, which depend on all of its tokens.
unsafe fn hash_of_state(state: *const u8, bytes: usize) -> u64 {
    const HASHED_BYTES: usize = 1 << 20;
    let hashed = if state.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(state, bytes) } };
    FxBuildHasher.hash_one((bytes, &hashed[hashed.len().saturating_sub(HASHED_BYTES)..]))
}

/// A server moves the prompts of idle slots to the host's memory, and brings them back for a later request.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_state_seq_get_data_ext(
    context: Pointer,
    state: *mut u8,
    bytes: usize,
    sequence: i32,
    flags: u32,
) -> usize {
    let get = real!(c"llama_state_seq_get_data_ext", fn(Pointer, *mut u8, usize, i32, u32) -> usize);
    unsafe {
        let written = get(context, state, bytes, sequence, flags);
        change_sequences(llama::memory_of(context), |sequences| {
            sequences.save(sequence, hash_of_state(state, written))
        });
        written
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_state_seq_set_data_ext(
    context: Pointer,
    state: *const u8,
    bytes: usize,
    sequence: i32,
    flags: u32,
) -> usize {
    let set = real!(c"llama_state_seq_set_data_ext", fn(Pointer, *const u8, usize, i32, u32) -> usize);
    unsafe {
        change_sequences(llama::memory_of(context), |sequences| {
            sequences.restore(sequence, hash_of_state(state, bytes))
        });
        set(context, state, bytes, sequence, flags)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn llama_state_seq_load_file(
    context: Pointer,
    path: *const c_char,
    sequence: i32,
    tokens: Pointer,
    room: usize,
    count: Pointer,
) -> usize {
    let load = real!(c"llama_state_seq_load_file", fn(Pointer, *const c_char, i32, Pointer, usize, Pointer) -> usize);
    unsafe {
        change_sequences(llama::memory_of(context), |sequences| sequences.forget(sequence));
        load(context, path, sequence, tokens, room, count)
    }
}
