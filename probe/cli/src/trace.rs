//! `probe trace`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use probe_compare::diagnose::trace::{Hop, Trace, trace};
use probe_core::format::record::CallKind;
use probe_viewer::Study;

use crate::selection::Scope;
use crate::terminal::{GOOD, PLAIN, Page, UNSURE, header};
use crate::{Console, Exit, files};

/// A longer path loses its middle.
const MOST_HOPS: usize = 16;

/// Say where a value came from
#[derive(clap::Args)]
#[command(
    after_help = "It exits 0 if the value is in the dump, and 1 if not.\n\nExamples:\n  probe trace npu -1082130432\n  probe trace npu nan"
)]
pub struct Arguments {
    /// The dump's folder
    dump: PathBuf,
    /// An integer, a float, bits in hex, nan or inf
    #[arg(allow_hyphen_values = true)]
    value: String,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    reports: files::Reports,
}

pub fn run(Arguments { dump, value, scope, reports }: Arguments, console: Console<'_>) -> Result<Exit> {
    let needle = value.parse().map_err(|why| anyhow!("{value:?}: {why}"))?;
    files::check(&[&reports.json, &reports.html], &[&dump])?;
    let dump = probe_compare::open(&dump, reports.redact)?;
    let found = trace(&dump, value.trim(), needle, &scope.selection(None), reports.redact)?;
    console.show(&page(&found), &found)?;
    files::write_json(reports.json.as_ref(), &found)?;
    let exit = if found.path.is_empty() { Exit::Finding } else { Exit::Fine };
    reports.write_html(vec![dump], Study::Trace(found)).map(|()| exit)
}

fn page(trace: &Trace) -> Page {
    let mut page = Page::default();
    page.styled(if trace.origin.is_some() { GOOD } else { UNSURE }, &trace.summary);
    page.gap();
    let row = |hop: &Hop| {
        let link = hop.evidence.map_or("", |evidence| evidence.words());
        let link = if hop.reinterpreted { format!("{link}, reinterpreted") } else { link.into() };
        (
            PLAIN,
            vec![
                hop.spot.when(trace.has_ranks),
                hop.spot.to_string(),
                hop.value.clone(),
                link,
                if hop.spot.kind == CallKind::Operator { hop.spot.source.to_string() } else { String::new() },
            ],
        )
    };
    if !trace.path.is_empty() {
        let mut rows: Vec<_> = trace.path.iter().map(row).collect();
        if rows.len() > MOST_HOPS {
            let skipped = (PLAIN, vec!["...".into(), format!("{} more; --json lists them", rows.len() - MOST_HOPS)]);
            rows.splice(MOST_HOPS / 2..rows.len() - MOST_HOPS / 2, [skipped]);
        }
        page.table([header(&["when", "where", "value", "link", "source"])].into_iter().chain(rows));
        page.gap();
    }
    if !trace.candidates.is_empty() {
        page.line("Others in that step give the same bits, with nothing to tie them to this chain:");
        page.table(trace.candidates.iter().map(row));
        page.gap();
    }
    trace.readings_sentence().iter().chain(&trace.notes).for_each(|note| page.line(note));
    page
}
