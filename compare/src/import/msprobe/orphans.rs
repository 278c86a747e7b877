//! Tensor files that no list names. msprobe writes its list late, so a crash leaves these as the only record.

use std::path::Path;

use probe_core::dump::Call;
use probe_core::error::{Error, Result};
use probe_core::format::record::CallKind;
use probe_core::value::{Name, Slot, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::site_of;
use super::values::{TENSOR_FOLDER, lone_tensor};
use crate::import::files::{entries, name_of};
use crate::import::payloads::Payloads;

/// The op and the slot of `<op>.<input|kwargs|output|parameters>.<keys>.pt`.
fn split(file: &str) -> Option<(&str, &str)> {
    let stem = file.rsplit_once('.')?.0;
    let direction = stem.find(".forward.").or_else(|| stem.find(".backward."))?;
    let starts = [".input.", ".kwargs.", ".output.", ".parameters."].map(|part| stem[direction..].find(part));
    let at = direction + starts.into_iter().flatten().min()?;
    Some((&stem[..at], &stem[at + 1..]))
}

/// The calls that `listed` lacks, in the order in which their files were written.
pub fn calls(folder: &Path, listed: &FxHashSet<&str>, payloads: &Payloads) -> Result<Vec<Call>> {
    let mut files = entries(&folder.join(TENSOR_FOLDER))?;
    files.retain(|file| !file.is_symlink() && split(name_of(file)).is_some_and(|(op, _)| !listed.contains(op)));
    files.sort_by_cached_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
    let (mut calls, mut places) = (Vec::<Call>::new(), FxHashMap::<Name, usize>::default());
    for file in &files {
        let Some((op, slot)) = split(name_of(file)) else { continue };
        let place = *places.entry(op.into()).or_insert(calls.len());
        if place == calls.len() {
            calls.push(Call::returned(site_of(op), None, vec![], vec![]));
        }
        match lone_tensor(file).and_then(|stored| payloads.summarize(stored)) {
            Ok(tensor) => {
                let slots =
                    if slot.starts_with("output") { &mut calls[place].outputs } else { &mut calls[place].inputs };
                slots.push(Slot { name: slot.into(), value: Value::Tensor(tensor) });
            }
            Err(Error::Damaged { .. }) => payloads.note_missing(file.clone()),
            Err(other) => return Err(other),
        }
    }
    // An operator's inputs are saved before it runs.
    if let Some(last) = calls.last_mut().filter(|last| last.outputs.is_empty() && last.site.kind == CallKind::Operator)
    {
        last.outcome = None;
    }
    Ok(calls)
}
