//! Picks calls out of a dump, for `show`, `export` and Python.

use probe_core::dump::{Dump, Rank, Step};
use probe_core::format::manifest::selects;
use probe_core::value::Name;

use crate::base::words::{numbered, some_of};
use crate::{Error, Result};
use probe_core::pattern::Pattern;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub op: Option<Pattern>,
    /// Inclusive ranges; empty for all.
    pub steps: Vec<(u64, u64)>,
    pub ranks: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Picked {
    pub call: usize,
    /// How many calls of the same name came before it in the step.
    pub repeat: usize,
}

impl Selection {
    /// Fails if the dump has none of the steps or ranks.
    pub fn steps_of<'a>(&self, dump: &'a Dump) -> Result<Vec<(&'a Rank, u64)>> {
        let ranks: Vec<_> = dump.ranks.iter().filter(|rank| selects(&self.ranks, rank.number().into())).collect();
        let steps_of = |rank: &'a Rank| rank.steps.iter().map(move |&step| (rank, step));
        let steps: Vec<_> =
            ranks.iter().copied().flat_map(steps_of).filter(|&(_, step)| selects(&self.steps, step)).collect();
        let (noun, present) = match ranks.first() {
            _ if !steps.is_empty() => return Ok(steps),
            None => ("rank", dump.ranks.iter().map(|rank| rank.number().into()).collect()),
            Some(rank) => ("step", rank.steps.clone()),
        };
        let present = if present.is_empty() { "none".into() } else { numbered(noun, &present) };
        Err(Error::Request(format!("{}: no such {noun}; the dump has {present}", dump.path.display())))
    }

    pub fn calls_in(&self, step: &Step) -> Vec<Picked> {
        let mut repeats = rustc_hash::FxHashMap::<&Name, usize>::default();
        let mut picked = Vec::new();
        for (call, site) in step.calls.iter().map(|call| &call.site).enumerate() {
            if self.op.as_ref().is_none_or(|op| op.names(&site.name) || op.names(site.label())) {
                let repeat = repeats.entry(site.label()).or_default();
                picked.push(Picked { call, repeat: *repeat });
                *repeat += 1;
            }
        }
        picked
    }

    /// Visits each step that has a selected call, until `visit` returns false. Fails if there is none.
    pub fn visit(&self, dump: &Dump, mut visit: impl FnMut(&Rank, &Step, &[Picked]) -> Result<bool>) -> Result<()> {
        let (mut found, mut names) = (false, Vec::new());
        for (rank, number) in self.steps_of(dump)? {
            let step = rank.step(number)?;
            let picked = self.calls_in(&step);
            found |= !picked.is_empty();
            if !picked.is_empty() && !visit(rank, &step, &picked)? {
                break;
            }
            if !found && names.is_empty() {
                names = step.calls.iter().map(|call| call.site.label().clone()).collect();
            }
        }
        let Some(wanted) = self.op.as_ref().map(Pattern::text).filter(|_| !found) else { return Ok(()) };
        names.sort();
        names.dedup();
        names.sort_by_cached_key(|name| {
            let name = name.to_string();
            let ending: String =
                name.chars().skip(name.chars().count().saturating_sub(wanted.chars().count() + 1)).collect();
            strsim::levenshtein(&ending, wanted)
        });
        let nearest = some_of(names.iter().take(3), 3);
        Err(Error::Request(format!("{}: no op is named {wanted:?}; the nearest are {nearest}", dump.path.display())))
    }
}
