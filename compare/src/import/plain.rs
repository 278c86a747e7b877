//! A file or folder of tensors, such as a checkpoint: one step, with each tensor as a saved value.

use std::path::{Path, PathBuf};

use probe_core::dump::{Call, Rank, Step};
use probe_core::error::{Error, Result};
use probe_core::format::record::{CallKind, Site};
use probe_core::value::Slot;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::files::{entries, extension_of, name_of, natural_key};
use super::payloads::{Contents, Payloads, Stored, Unsummarized};
use super::{CHECKPOINT_SLOT, gguf, new_rank, numpy, safetensors, torch};

const MAX_FOLDER_DEPTH: usize = 8;

type Read = fn(&Path) -> Result<Contents>;

fn reader_for(path: &Path) -> Option<Read> {
    Some(match extension_of(path) {
        "npy" => numpy::read_npy,
        "npz" => numpy::read_npz,
        "pt" | "pth" => torch::read,
        "bin" if name_of(path).starts_with("pytorch_model") => torch::read,
        "safetensors" => safetensors::read,
        _ => return None,
    })
}

pub fn is_tensor_file(path: &Path) -> bool {
    reader_for(path).is_some() && !path.is_dir()
}

pub fn read_file(path: &Path) -> Result<Contents> {
    reader_for(path).ok_or_else(|| Error::refused(path, "it is no .pt or .npy file"))?(path)
}

fn find_files(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    for entry in entries(folder)?.into_iter().filter(|entry| !name_of(entry).starts_with('.')) {
        if entry.join("run.json").is_file() || entry.join("dump.json").is_file() {
            return Err(Error::foreign(folder, format!("it holds a dump further down, at {}", entry.display())));
        } else if entry.is_dir() && !entry.is_symlink() && depth < MAX_FOLDER_DEPTH {
            find_files(&entry, depth + 1, found)?;
        } else if reader_for(&entry).is_some() {
            found.push(entry);
        }
    }
    Ok(())
}

/// The shards of one checkpoint, whose tensors go by their keys alone.
fn shards(folder: &Path, files: &[PathBuf]) -> Option<Vec<PathBuf>> {
    ["safetensors", "bin"].into_iter().find_map(|extension| {
        let is_shard = |file: &&PathBuf| file.parent() == Some(folder) && extension_of(file) == extension;
        let shards: Vec<PathBuf> = files.iter().filter(is_shard).cloned().collect();
        let is_model = folder.join("config.json").is_file() || shards.len() == files.len();
        (is_model && !shards.is_empty()).then_some(shards)
    })
}

pub fn named_contents(path: &Path) -> Result<Contents> {
    // A model's folder may hold its conversions too, so a GGUF file is read only when it is named.
    if gguf::is_gguf(path) {
        return gguf::read(path);
    }
    let mut files = Vec::from_iter(reader_for(path).filter(|_| !path.is_dir()).map(|_| path.to_owned()));
    find_files(path, 0, &mut files)?;
    let shards = shards(path, &files);
    let read = shards.as_ref().unwrap_or(&files).par_iter().map(|file| Ok((file, read_file(file)?)));
    let read = read.collect::<Result<Vec<_>>>()?;
    let mut keys = FxHashSet::default();
    let by_key =
        shards.is_some() && read.iter().flat_map(|(_, slots)| slots).all(|slot| keys.insert(slot.name.clone()));
    let mut all = Vec::new();
    for (file, slots) in read {
        let stem = file.strip_prefix(path).ok().filter(|_| !by_key).map(|rest| rest.with_extension(""));
        let stem = stem.unwrap_or_default().to_string_lossy().into_owned();
        all.extend(slots.into_iter().map(|Slot { name, value }| {
            let name = match (&stem[..], name.as_str()) {
                ("", "") => "tensor".into(),
                ("", only) | (only, "") => only.into(),
                _ => format!("{stem}.{name}").into(),
            };
            Slot { name, value }
        }));
    }
    Ok(all)
}

pub fn open(path: &Path) -> Result<Option<Vec<Rank>>> {
    let contents = named_contents(path)?;
    if contents.is_empty() {
        return Ok(None);
    }
    let is_weight =
        |slot: &&Slot<Stored>| slot.name.as_str().ends_with("weight") || slot.name.as_str().ends_with("bias");
    let is_checkpoint = gguf::is_gguf(path) || 2 * contents.iter().filter(is_weight).count() >= contents.len();
    Ok(Some(vec![rank_of(path, contents, if is_checkpoint { super::CHECKPOINT } else { super::LOOSE_FILES })]))
}

pub fn rank_of(path: &Path, mut contents: Contents, origin: &str) -> Rank {
    contents.sort_by_cached_key(|slot| natural_key(slot.name.as_str()));
    let is_checkpoint = origin == super::CHECKPOINT;
    let build = move |number, payloads: &Payloads| {
        let call = |Slot { name, value }: &Slot<Stored>| {
            let value = value.clone().try_map(|stored| payloads.summarize(stored))?;
            let slot = Slot { name: if is_checkpoint { CHECKPOINT_SLOT } else { "output.0" }.into(), value };
            Ok(Call::returned(Site::new(CallKind::Saved, name.as_str(), ""), None, vec![], vec![slot]))
        };
        Ok(Step::from_calls(number, contents.par_iter().map(call).collect::<Result<_>>()?))
    };
    new_rank(origin, path.to_owned(), 0, vec![0], Unsummarized::source(build))
}
