//! `probe demo`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use probe_compare::report::Report;
use probe_compare::{Both, Comparison, Options};
use probe_core::dump::Dump;
use probe_core::format::manifest::Task;
use probe_demo::{FAULT, FAULTY_MODULE, FAULTY_STEP, Run};
use probe_viewer::Site;

use crate::terminal::QUIET;
use crate::{Exit, compare, files};

/// Record a small decoder twice, once with a planted fault, and compare the runs
#[derive(clap::Args)]
#[command(after_help = "It exits 0 if the planted fault is found.\n\nExample:\n  probe demo --dump-path demo")]
pub struct Arguments {
    /// Where to leave the two dumps and the HTML report [default: a new temporary folder]
    #[arg(long, value_name = "DIR")]
    dump_path: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let folder = match arguments.dump_path {
        Some(folder) => folder,
        None => tempfile::Builder::new().prefix("probe-demo-").tempdir().context("no temporary folder")?.keep(),
    };
    let comparison = compare_runs(&folder)?;
    let Both { target, golden } = comparison.alignment.dumps().map(|dump| dump.path.clone());
    let report = comparison.report.clone();
    // Named after the dump, whose name is always a new one.
    let html = target.with_extension("html");
    files::write_html(&html, &Site::of_comparison(comparison, false))?;

    let mut page = compare::page(&report);
    let (target, golden) = (target.display(), golden.display());
    page.gap();
    page.styled(QUIET, "A small decoder just ran twice on this CPU: in float32, and in bfloat16 with a planted fault,");
    page.styled(QUIET, &format!("where {FAULTY_MODULE} {FAULT}."));
    page.line(&format!("Open {} in a browser, or try:", html.display()));
    page.line(&format!("  probe compare {target} {golden}"));
    page.line(&format!("  probe show {target} {FAULTY_MODULE}"));
    page.print()?;
    Ok(if has_named_the_fault(&report) { Exit::Fine } else { Exit::Inconclusive })
}

pub fn compare_runs(folder: &Path) -> Result<Comparison> {
    let record = |name: &str, is_target: bool| {
        let run = Run { bf16: is_target, faulty: is_target, task: Task::Tensor };
        anyhow::Ok(Dump::open(&probe_demo::record(&folder.join(name), run).map_err(|reason| anyhow!(reason))?)?)
    };
    let dumps = Both::new(record("target", true)?, record("golden", false)?);
    Ok(probe_compare::compare(dumps, &Options { keeps_every_step: true, ..Options::default() }, &|_, _| ())?)
}

pub fn has_named_the_fault(report: &Report) -> bool {
    let place = report.first_divergence.as_ref().map(|divergence| &divergence.place);
    place.is_some_and(|place| place.step == FAULTY_STEP && place.module == Some(FAULTY_MODULE.into()))
}
