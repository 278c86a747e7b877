//! What is asked of llama.cpp's own API: a batch's rows, and a model's settings.

use std::ffi::{c_char, c_int, c_void};

use crate::ggml::static_text;
use crate::requests::Row;
use crate::symbols::function;

pub type Pointer = *mut c_void;

/// `llama_batch`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Batch {
    count: i32,
    tokens: *const i32,
    embeddings: *const f32,
    positions: *const i32,
    sequence_counts: *const i32,
    sequences: *const *const i32,
    has_logits: *const i8,
    /// A later version may have more fields, and must be handed those too.
    rest: std::mem::MaybeUninit<[usize; 16]>,
}

/// Whether this llama.cpp lays its batches out as [`Batch`] does.
pub fn has_known_layout() -> Option<bool> {
    let of_tokens = function!(c"llama_batch_get_one", unsafe extern "C" fn(*const i32, i32) -> Batch)?;
    let new = function!(c"llama_batch_init", unsafe extern "C" fn(i32, i32, i32) -> Batch)?;
    let free = function!(c"llama_batch_free", unsafe extern "C" fn(Batch))?;
    let tokens = [1, 2, 3];
    // SAFETY: no pointer of these batches is followed.
    unsafe {
        let (plain, of_embeddings) = (of_tokens(tokens.as_ptr(), 3), new(1, 1, 1));
        let are_null = |it: Batch| {
            [
                it.tokens.is_null(),
                it.embeddings.is_null(),
                it.positions.is_null(),
                it.sequence_counts.is_null(),
                it.sequences.is_null(),
                it.has_logits.is_null(),
            ]
        };
        let fits = (plain.count, plain.tokens) == (3, tokens.as_ptr())
            && are_null(plain) == [false, true, true, true, true, true]
            && are_null(of_embeddings) == [true, false, false, false, false, false];
        free(of_embeddings);
        Some(fits)
    }
}

/// # Safety
/// `context` is a `llama_context`.
pub unsafe fn memory_of(context: Pointer) -> Pointer {
    // SAFETY: the caller promises it.
    function!(c"llama_get_memory", unsafe extern "C" fn(Pointer) -> Pointer)
        .map_or(context, |get| unsafe { get(context) })
}

/// # Safety
/// `context` is a `llama_context`.
pub unsafe fn model_of(context: Pointer) -> Pointer {
    // SAFETY: the caller promises it.
    function!(c"llama_get_model", unsafe extern "C" fn(Pointer) -> Pointer)
        .map_or(context, |get| unsafe { get(context) })
}

impl Batch {
    /// It is empty for a batch of embeddings.
    ///
    /// # Safety
    /// The batch is one that `llama_decode` is about to be given for this context, and its layout is known.
    pub unsafe fn rows(&self, context: Pointer) -> Vec<Row> {
        let last_position = function!(c"llama_memory_seq_pos_max", unsafe extern "C" fn(Pointer, i32) -> i32);
        let count = if self.tokens.is_null() { 0 } else { self.count.max(0) as usize };
        // SAFETY: each array is null or has an entry for every token, and llama.cpp fills in the same defaults.
        unsafe {
            let (memory, mut next_positions) = (memory_of(context), rustc_hash::FxHashMap::default());
            let row = |index: usize| {
                let listed = !self.sequences.is_null()
                    && !self.sequence_counts.is_null()
                    && *self.sequence_counts.add(index) > 0;
                let sequences = match listed {
                    true => std::slice::from_raw_parts(
                        *self.sequences.add(index),
                        *self.sequence_counts.add(index) as usize,
                    )
                    .to_vec(),
                    false => vec![0],
                };
                let position = if self.positions.is_null() {
                    let cached =
                        || last_position.filter(|_| !memory.is_null()).map_or(-1, |last| last(memory, sequences[0]));
                    *next_positions.entry(sequences[0]).and_modify(|last| *last += 1).or_insert_with(|| cached() + 1)
                } else {
                    *self.positions.add(index)
                };
                let has_logits =
                    if self.has_logits.is_null() { index + 1 == count } else { *self.has_logits.add(index) != 0 };
                Row { token: *self.tokens.add(index) as u32, position: position.max(0) as usize, sequences, has_logits }
            };
            (0..count).map(row).collect()
        }
    }
}

/// llama.cpp's programs warm up with the first and the last token of a text, and test their cache with two zeros.
///
/// # Safety
/// `model` is a `llama_model`.
pub unsafe fn is_warm_up(model: Pointer, rows: &[Row]) -> bool {
    type Special = unsafe extern "C" fn(Pointer) -> i32;
    let vocabulary = function!(c"llama_model_get_vocab", unsafe extern "C" fn(Pointer) -> Pointer);
    let specials = [function!(c"llama_vocab_bos", Special), function!(c"llama_vocab_eos", Special)];
    // SAFETY: the caller promises it.
    let specials = specials.map(|special| special.zip(vocabulary).map(|(special, of)| unsafe { special(of(model)) }));
    let tokens: Vec<i32> = rows.iter().map(|row| row.token as i32).collect();
    let of_warm_up: Vec<i32> = specials.into_iter().flatten().filter(|&token| token >= 0).collect();
    rows.first().is_some_and(|row| row.position == 0) && (tokens == of_warm_up || tokens == [0, 0])
}

/// The version, and those keys of the model's file that steer its arithmetic.
///
/// # Safety
/// `model` is a `llama_model`.
pub unsafe fn settings(model: Pointer) -> Option<Vec<(String, String)>> {
    type ByIndex = unsafe extern "C" fn(Pointer, i32, *mut u8, usize) -> i32;
    let count = function!(c"llama_model_meta_count", unsafe extern "C" fn(Pointer) -> c_int)?;
    let (key, value) = (
        function!(c"llama_model_meta_key_by_index", ByIndex)?,
        function!(c"llama_model_meta_val_str_by_index", ByIndex)?,
    );
    let text = |read: ByIndex, index: i32| {
        let mut text = [0; 128];
        // SAFETY: the function writes no more than it is told that it may.
        let length = unsafe { read(model, index, text.as_mut_ptr(), text.len()) };
        String::from_utf8_lossy(&text[..(length.max(0) as usize).min(text.len() - 1)]).into_owned()
    };
    // SAFETY: the caller promises it.
    let entries: Vec<_> = (0..unsafe { count(model) }).map(|index| (text(key, index), text(value, index))).collect();
    let architecture = &entries.iter().find(|(key, _)| key == "general.architecture")?.1;
    let own = entries
        .iter()
        .filter_map(|(key, value)| Some((format!("engine.gguf{}", key.strip_prefix(architecture)?), value.clone())));
    let version = function!(c"ggml_version", unsafe extern "C" fn() -> *const c_char);
    // SAFETY: the version is a constant.
    let version = version.map(|version| ("ggml".into(), unsafe { static_text(version()) }.into()));
    Some(own.chain(version).chain([("model".into(), architecture.clone())]).collect())
}
