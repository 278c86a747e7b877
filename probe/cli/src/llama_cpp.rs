//! Gets the recorder into llama.cpp, whose programs run no Python.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::launch;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libprobe_llama.so"));
/// A program names its libraries near its start.
const BYTES_LOOKED_AT: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    None,
    /// It is one of llama.cpp's programs, with the library built into it.
    Static,
    /// It loads llama.cpp as a library, or is a script that names one of its programs.
    Shared,
}

fn use_by(word: &OsStr) -> Use {
    let Some(program) = launch::program_named(word) else { return Use::None };
    let mut start = Vec::new();
    let _ = std::fs::File::open(&program).and_then(|file| file.take(BYTES_LOOKED_AT).read_to_end(&mut start));
    let holds = |text: &[u8]| start.windows(text.len()).any(|found| found == text);
    match start.starts_with(b"\x7fELF") {
        true if holds(b"libllama") => Use::Shared,
        true if program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"llama-")) => Use::Static,
        false if start.starts_with(b"#!") && holds(b"llama-") && !launch::is_python(word) => Use::Shared,
        _ => Use::None,
    }
}

/// A word may be a whole command line for a shell.
pub fn use_in(command: &[OsString]) -> Use {
    let words =
        command.iter().flat_map(|word| word.to_str().and_then(shlex::split).unwrap_or_default()).map(OsString::from);
    words.chain(command.iter().cloned()).map(|word| use_by(&word)).max().unwrap_or(Use::None)
}

/// Adds the library to the variables of a command that uses llama.cpp. The file must live as long as the command.
pub fn preload(command: &[OsString], variables: &mut Vec<(String, OsString)>) -> Result<Option<NamedTempFile>> {
    if use_in(command) != Use::Shared {
        return Ok(None);
    }
    let mut file = tempfile::Builder::new()
        .prefix("libprobe_llama-")
        .suffix(".so")
        .tempfile()
        .context("cannot make a temporary file")?;
    file.write_all(LIBRARY).with_context(|| file.path().display().to_string())?;
    // Some libraries, such as a sanitiser's, must come first.
    let others = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty());
    let all: Vec<OsString> = others.into_iter().chain([PathBuf::from(file.path()).into()]).collect();
    variables.push(("LD_PRELOAD".into(), all.join(OsStr::new(":"))));
    Ok(Some(file))
}
