//! `probe check`.

use std::path::PathBuf;

use anyhow::Result;
use probe_compare::diagnose::check::{Checkup, check};
use probe_viewer::Study;

use crate::terminal::{self, BAD, GOOD, PLAIN, Page, UNSURE};
use crate::{Console, Exit, files};

const MOST_SHOWN: usize = 4;

/// Say what is wrong in one dump, with no golden run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  probe check npu")]
pub struct Arguments {
    /// The dump's folder
    dump: PathBuf,
    /// A further engine that was recorded by itself, such as the decode engine. May be repeated
    #[arg(long, value_name = "DUMP")]
    engine: Vec<PathBuf>,
    #[command(flatten)]
    reports: files::Reports,
}

pub fn run(Arguments { dump, engine, reports }: Arguments, console: Console<'_>) -> Result<Exit> {
    files::check(
        &[&reports.json, &reports.html],
        &Vec::from_iter([&dump].into_iter().chain(&engine).map(PathBuf::as_path)),
    )?;
    let mut dump = probe_compare::open(&dump, reports.redact)?;
    probe_compare::add_engines(&mut dump, &engine, reports.redact)?;
    let checkup = terminal::with_progress("checking", |progress| check(&dump, reports.redact, progress))?;
    console.show(&page(&checkup, &dump.path.display().to_string()), &checkup)?;
    files::write_json(reports.json.as_ref(), &checkup)?;
    let exit = match (checkup.findings.is_empty(), checkup.complete) {
        (false, _) => Exit::Finding,
        (true, true) => Exit::Fine,
        (true, false) => Exit::Inconclusive,
    };
    reports.write_html(vec![dump], Study::Check(checkup)).map(|()| exit)
}

fn page(checkup: &Checkup, dump: &str) -> Page {
    let mut page = Page::default();
    if checkup.findings.is_empty() {
        page.styled(if checkup.complete { GOOD } else { UNSURE }, &checkup.summary);
    }
    for (index, finding) in checkup.findings.iter().take(MOST_SHOWN).enumerate() {
        page.gap();
        page.styled(if index == 0 { BAD } else { PLAIN }, &finding.sentence(checkup.has_ranks));
        page.gap();
        page.labelled(&finding.evidence(checkup.has_ranks, dump));
    }
    page.gap();
    if checkup.findings.len() > MOST_SHOWN {
        page.line(&format!("There are {} more findings; --json lists them.", checkup.findings.len() - MOST_SHOWN));
    }
    checkup.notes.iter().for_each(|note| page.line(note));
    page
}
