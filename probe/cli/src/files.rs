//! The report files that a command was asked for. Each is private, and none takes the place of the user's own work.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use probe_compare::align::mapping_file::{self, Authorship};
use probe_compare::report::csv;
use probe_core::dump::Dump;
use probe_core::format::{INDEX, MANIFEST};
use probe_viewer::{Site, Study};

const PRIVATE: u32 = 0o600;

#[derive(clap::Args)]
pub struct Reports {
    /// Write the result as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write a report that opens in a browser, offline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Leave out tensor values, prompts and token ids, so that the result can be shared
    #[arg(long)]
    pub redact: bool,
}

impl Reports {
    pub fn write_html(&self, dumps: Vec<Dump>, study: Study) -> Result<()> {
        self.html.as_ref().map_or(Ok(()), |path| write_html(path, &Site::new(dumps, study, self.redact)))
    }
}

/// Run before the work, so that a long comparison does not end on a mistyped path. `inputs` are the files and folders
/// that the command reads.
pub fn check(outputs: &[&Option<PathBuf>], inputs: &[&Path]) -> Result<()> {
    let inputs: Vec<PathBuf> = inputs.iter().filter_map(|input| input.canonicalize().ok()).collect();
    let mut taken = Vec::new();
    for path in outputs.iter().copied().flatten() {
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if path.is_dir() {
            bail!("{}: it is a folder; name a file", path.display());
        }
        let Some(folder) = folder.canonicalize().ok().filter(|folder| folder.is_dir()) else {
            bail!("{}: there is no folder {}", path.display(), folder.display());
        };
        let real = path.canonicalize().unwrap_or_else(|_| folder.join(path.file_name().unwrap_or_default()));
        if let Some(why) = reason_to_keep(&real, &inputs) {
            bail!("{}: {why}, and will not be overwritten", path.display());
        }
        if taken.iter().any(|other: &PathBuf| *other == real || is_same_file(other, &real)) {
            bail!("{}: it is named for two reports", path.display());
        }
        taken.push(real);
    }
    Ok(())
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    identity(a).is_some_and(|known| Some(known) == identity(b))
}

/// All paths are canonical.
fn reason_to_keep(path: &Path, inputs: &[PathBuf]) -> Option<&'static str> {
    let folder = path.parent().filter(|_| path.is_file())?;
    let is_of_a_run = path.ends_with("run.json") && folder.join("rank0").exists();
    let is_of_a_rank = folder.join(MANIFEST).exists() && folder.join(INDEX).exists();
    let lies_in_an_input = inputs.iter().any(|input| path.starts_with(input));
    if inputs.iter().any(|input| is_same_file(input, path)) {
        Some("it is an input of this command")
    } else if is_of_a_run || ((is_of_a_rank || lies_in_an_input) && !is_earlier_report(path)) {
        Some("it is part of a dump")
    } else if mapping_file::authorship(path) == Authorship::Edited {
        Some("it is a mapping that was edited")
    } else {
        None
    }
}

fn is_earlier_report(path: &Path) -> bool {
    let mut first_line = String::new();
    let _ = File::open(path).and_then(|file| BufReader::new(file.take(1024)).read_line(&mut first_line));
    first_line.starts_with("<!doctype html>")
        || first_line.trim_end() == csv::HEADER.join(",")
        || mapping_file::authorship(path) == Authorship::Written
        || is_earlier_json(path)
}

fn is_earlier_json(path: &Path) -> bool {
    #[derive(serde::Deserialize)]
    struct Earlier {
        #[serde(rename = "summary")]
        _summary: String,
    }
    // A pipe or a terminal would wait for its reader.
    path.is_file()
        && File::open(path).is_ok_and(|file| serde_json::from_reader::<_, Earlier>(BufReader::new(file)).is_ok())
}

/// Takes back the verdict that an earlier run left in the file of `--json`, so that no script reads it as this run's.
/// It reads the command line's words, since the command may have failed on one of them.
pub fn retract_json(arguments: &[OsString]) {
    let words: Vec<&[u8]> = arguments.iter().map(|word| word.as_bytes()).take_while(|word| word != b"--").collect();
    let after_flag = words.windows(2).filter(|pair| pair[0] == b"--json").map(|pair| pair[1]);
    for name in after_flag.chain(words.iter().filter_map(|word| word.strip_prefix(b"--json="))) {
        retract(Path::new(std::ffi::OsStr::from_bytes(name)));
    }
}

pub fn retract(path: &Path) {
    if is_earlier_json(path) {
        let error = serde_json::json!({"verdict": "error", "summary": "the last command failed, and gave no result."});
        // The command's own error is the one to report.
        let _ = write_json(Some(&path.to_owned()), &error);
    }
}

pub fn write(path: Option<&PathBuf>, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    let write = || {
        // A report may show prompts, as its dumps do.
        let file = File::options().write(true).create(true).truncate(false).mode(PRIVATE).open(path)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(PRIVATE)).context("it cannot be made private")?;
            file.set_len(0)?;
        }
        let mut out = BufWriter::new(file);
        fill(&mut out)?;
        anyhow::Ok(out.flush()?)
    };
    write().with_context(|| path.display().to_string())
}

pub fn write_json(path: Option<&PathBuf>, report: &impl serde::Serialize) -> Result<()> {
    write(path, |out| {
        serde_json::to_writer_pretty(&mut *out, report)?;
        Ok(writeln!(out)?)
    })
}

pub fn write_html(path: &PathBuf, site: &Site) -> Result<()> {
    // Made first, so that a damaged dump does not cost the user an earlier report.
    let page = probe_viewer::html(site)?;
    write(Some(path), |out| Ok(out.write_all(page.as_bytes())?))
}
