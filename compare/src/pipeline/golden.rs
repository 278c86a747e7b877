//! A golden run against which a recording is compared while it runs.

use std::fmt;
use std::path::Path;
use std::sync::OnceLock;

use probe_core::dump::{Dump, Rank};
use probe_core::recorder::{Finding, Judge, Steps};
use rayon::ThreadPool;

use super::{Options, compare_with};
use crate::base::tuning::STEPS_POOLED;
use crate::base::{Both, Error, Result};
use crate::import;
use crate::judge::Verdict;
use crate::report::Report;
use crate::semantics::listing::{Here, Lister, Listing};

pub struct Golden {
    dump: Dump,
    /// The tokens of its steps are read once.
    listings: OnceLock<Vec<(u64, Listing)>>,
    /// The engine needs the other cores.
    one_thread: ThreadPool,
}

impl fmt::Debug for Golden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dump.path.fmt(f)
    }
}

impl Golden {
    pub fn open(path: &Path) -> Result<Self> {
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build();
        let one_thread = one_thread.map_err(|cause| Error::Request(format!("no thread to compare with: {cause}")))?;
        Ok(Self { dump: import::open(path)?, listings: OnceLock::new(), one_thread })
    }

    /// A process sees only its own rank, which it can hold against no other shard than its like.
    fn rank_like(&self, own: &Rank) -> Result<Dump> {
        let like = self.dump.rank(own.number()).filter(|rank| rank.manifest.world_size == own.manifest.world_size);
        let lacking = || Error::Request(format!("{} did not run on the same ranks", self.dump.path.display()));
        like.map(|rank| Dump { path: rank.folder.clone(), ranks: vec![rank.clone()] }).ok_or_else(lacking)
    }

    fn compare(&self, run: &Dump, steps: Steps) -> Result<Report> {
        let dumps = Both::new(run.clone(), self.rank_like(&run.ranks[0])?);
        let options = Options { steps: vec![steps], ..Options::default() };
        Ok(self.one_thread.install(|| compare_with(dumps, &options, &|_, _| {}, self))?.report)
    }

    /// Fewer steps show less, so they must name the same place by themselves.
    fn fewest_steps(&self, run: &Dump, all: Steps, report: &Report) -> Steps {
        let place_in =
            |report: &Report| report.first_divergence.as_ref().map(|it| (it.place.step, it.place.name().to_string()));
        let Some((step, _)) = place_in(report) else { return all };
        let shows_it = |&steps: &Steps| {
            self.compare(run, steps)
                .is_ok_and(|it| it.verdict == Verdict::Diverged && place_in(&it) == place_in(report))
        };
        [(step, step), (step, all.1.min(step + STEPS_POOLED as u64))].into_iter().find(shows_it).unwrap_or(all)
    }
}

impl Judge for Golden {
    fn judge(&self, run: &Dump, steps: Steps) -> Finding {
        match self.compare(run, steps) {
            Ok(report) => match report.verdict {
                Verdict::Match => Finding::Agrees,
                Verdict::Inconclusive => Finding::Doubt { sentence: report.summary },
                Verdict::Diverged => {
                    Finding::Diverged { steps: self.fewest_steps(run, steps, &report), sentence: report.summary }
                }
            },
            Err(error) => Finding::Doubt { sentence: format!("inconclusive because {error}.") },
        }
    }
}

impl Lister for Golden {
    fn listings(&self, rank: &Rank) -> probe_core::error::Result<Vec<(u64, Listing)>> {
        let is_ours = self
            .dump
            .rank(rank.number())
            .is_some_and(|ours| (&ours.folder, &ours.steps) == (&rank.folder, &rank.steps));
        match self.listings.get() {
            Some(known) if is_ours => Ok(known.clone()),
            None if is_ours => Here.listings(rank).map(|read| self.listings.get_or_init(|| read).clone()),
            _ => Here.listings(rank),
        }
    }
}
