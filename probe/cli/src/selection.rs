//! The arguments that pick ops, steps and ranks out of a dump.

use std::path::PathBuf;

use probe_compare::base::select::Selection;
use probe_core::pattern::Pattern;

#[derive(clap::Args)]
pub struct Picking {
    /// The dump's folder
    pub dump: PathBuf,
    /// A module path or op name, or its end; * and ? are wildcards
    op: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

impl Picking {
    pub fn selection(&self) -> Selection {
        self.scope.selection(self.op.as_deref())
    }
}

#[derive(clap::Args)]
pub struct Scope {
    /// Only these steps, as in 0,4-6
    #[arg(long, value_delimiter = ',', value_parser = range)]
    step: Vec<(u64, u64)>,
    /// Only these ranks
    #[arg(long, value_delimiter = ',', value_parser = range)]
    rank: Vec<(u64, u64)>,
}

impl Scope {
    pub fn selection(&self, op: Option<&str>) -> Selection {
        Selection { op: op.map(Pattern::new), steps: self.step.clone(), ranks: self.rank.clone() }
    }
}

pub fn range(text: &str) -> Result<(u64, u64), &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok());
    range.filter(|(first, last)| first <= last).ok_or("expected a number, or a rising range such as 4-6")
}
