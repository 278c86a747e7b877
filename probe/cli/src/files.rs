//! The report files that a command was asked for.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use probe_core::dump::Dump;
use probe_core::format::{INDEX, MANIFEST};
use probe_viewer::{Site, Study};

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
        write_html(self.html.as_ref(), &Site::new(dumps, study, self.redact))
    }
}

/// Run before the work, so that a long comparison does not end on a mistyped path.
pub fn check(paths: &[&Option<PathBuf>]) -> Result<()> {
    let paths: Vec<&PathBuf> = paths.iter().copied().flatten().collect();
    for (index, path) in paths.iter().enumerate() {
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let is_recorded = path.ends_with("run.json") || (folder.join(MANIFEST).exists() && folder.join(INDEX).exists());
        if path.is_dir() {
            bail!("{}: it is a folder; name a file", path.display());
        } else if !folder.is_dir() {
            bail!("{}: there is no folder {}", path.display(), folder.display());
        } else if path.exists() && is_recorded && (folder.join(MANIFEST).exists() || folder.join("rank0").exists()) {
            bail!("{}: it is part of a dump, and will not be overwritten", path.display());
        } else if paths[..index].contains(path) {
            bail!("{}: it is named for two reports", path.display());
        }
    }
    Ok(())
}

pub fn write(path: Option<&PathBuf>, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    let write = || {
        // A report may show prompts, as its dumps do.
        let mut out = BufWriter::new(File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?);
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

pub fn write_html(path: Option<&PathBuf>, site: &Site) -> Result<()> {
    // Made first, so that a damaged dump does not cost the user an earlier report.
    let page = path.map(|_| probe_viewer::html(site)).transpose()?.unwrap_or_default();
    write(path, |out| Ok(out.write_all(page.as_bytes())?))
}
