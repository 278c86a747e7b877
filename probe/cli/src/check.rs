//! `probe check`.

use std::path::PathBuf;

use anyhow::Result;
use probe_compare::check::{Checkup, check};
use probe_compare::words::grouped;
use probe_core::dump::Dump;

use crate::terminal::{self, BAD, GOOD, PLAIN, Page, UNSURE};
use crate::{Exit, files};

const MOST_SHOWN: usize = 4;

/// Say what is wrong in one dump, with no golden run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  probe check npu")]
pub struct Arguments {
    /// The dump's folder
    dump: PathBuf,
    /// Write the result as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    files::check(&[&arguments.json])?;
    let dump = Dump::open(&arguments.dump)?;
    let checkup = terminal::with_progress("checking", |progress| check(&dump, progress))?;
    page(&checkup, &arguments.dump.display().to_string()).print()?;
    files::write_json(arguments.json.as_ref(), &checkup)?;
    Ok(match (checkup.findings.is_empty(), checkup.complete) {
        (false, _) => Exit::Finding,
        (true, true) => Exit::Fine,
        (true, false) => Exit::Inconclusive,
    })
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
        let mut lines: Vec<_> =
            [("source", finding.spot.source.to_string())].into_iter().filter(|(_, line)| !line.is_empty()).collect();
        let shown = finding.consequences.iter().take(MOST_SHOWN);
        lines.extend(shown.map(|consequence| ("then", consequence.sentence(checkup.has_ranks))));
        if finding.consequence_count > MOST_SHOWN {
            lines.push(("then", format!("and {} more", grouped((finding.consequence_count - MOST_SHOWN) as u64))));
        }
        lines.extend(finding.advice.as_ref().map(|advice| ("next", advice.replace("DUMP", dump))));
        page.labelled(&lines);
    }
    page.gap();
    if checkup.findings.len() > MOST_SHOWN {
        page.line(&format!("There are {} more findings; --json lists them.", checkup.findings.len() - MOST_SHOWN));
    }
    checkup.notes.iter().for_each(|note| page.line(note));
    page
}
