//! Lines the golden run up with the target, where the two batch, shard or fuse differently.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use probe_core::dump::{Dump, Rank};
use probe_core::format::record::CallKind;
use probe_core::value::Name;

use super::forks::{self, Fork};
use super::gather::Runs;
use super::infer::infer;
use super::mirror::{Mappings, mirror};
use super::recipe::Mapping;
use super::requests::Pairing;
use super::tokens::{Tokens, Unit};
use crate::report::{SIDES, losses};
use crate::words::{counted, grouped, some_of};
use crate::{Error, Result};

/// How the runs were lined up.
#[derive(Default)]
pub struct Alignment {
    /// The target's.
    pub tokens: Tokens,
    pub is_by_token: bool,
    /// `None` where steps, ranks and names pair as they are.
    pub mapping: Option<Mapping>,
    /// A mapping was looked for, and no float of the target was found in the golden run.
    pub is_unrelated: bool,
    pub forks: Vec<Fork>,
    /// Clauses, each of which rules out a match.
    pub doubts: Vec<String>,
    pub remarks: Vec<String>,
    /// Those of the golden run, which its rearranged form no longer shows.
    pub gaps: u64,
}

fn modules(rank: &Rank) -> Result<BTreeSet<Name>> {
    let calls = rank.steps.first().map(|&step| rank.step(step)).transpose()?.unwrap_or_default().calls;
    Ok(calls.into_iter().filter(|call| call.site.kind == CallKind::Module).map(|call| call.site.name).collect())
}

fn is_whole(dump: &Dump) -> bool {
    dump.ranks.len() >= dump.ranks[0].manifest.world_size as usize
}

#[derive(Clone, Copy, Default)]
pub struct Wishes<'a> {
    /// A mapping file.
    pub given: Option<&'a Path>,
    /// Of the target; empty for all.
    pub steps: &'a [(u64, u64)],
    /// Leaves out the recipes that are only guesses.
    pub only_confirmed: bool,
}

/// Returns the two dumps to measure.
pub fn arrange(
    mut dumps: [Dump; 2],
    Wishes { given, steps, only_confirmed }: Wishes<'_>,
) -> Result<([Dump; 2], Alignment)> {
    let given_mapping = given.map(Mapping::read).transpose()?;
    let pairing = Pairing::new([Tokens::of(&dumps[0])?, Tokens::of(&dumps[1])?]);
    let mut alignment =
        Alignment { tokens: pairing.tokens[0].clone(), is_by_token: pairing.is_needed(), ..Alignment::default() };
    narrow(&mut dumps[0], steps)?;
    let [ours, theirs] = [modules(&dumps[0].ranks[0])?, modules(&dumps[1].ranks[0])?];
    let is_resharded = dumps[0].ranks.len() != dumps[1].ranks.len() && dumps.iter().all(is_whole);
    let is_rebuilt = !ours.is_subset(&theirs) && !theirs.is_subset(&ours);
    if !(alignment.is_by_token || is_resharded || is_rebuilt || given.is_some()) || ours.is_empty() || theirs.is_empty()
    {
        return Ok((dumps, Alignment { is_by_token: false, ..alignment }));
    }
    let runs = Arc::new(Runs::new(dumps.clone(), alignment.is_by_token.then_some(pairing))?);
    let inferred = infer(&runs)?;
    alignment.is_unrelated = !inferred.has_agreeing_floats;
    let is_pipeline =
        is_resharded && (runs.stages.len() > 1 || modules(&dumps[1].ranks[dumps[1].ranks.len() - 1])? != theirs);
    let is_reshaped = inferred.is_needed || is_pipeline || given.is_some();
    if !(alignment.is_by_token || is_reshaped) {
        return Ok((dumps, alignment));
    }
    let mappings = Arc::new(Mappings {
        given: given_mapping.unwrap_or_default(),
        inferred: if only_confirmed { inferred.confirmed } else { inferred.mapping },
    });
    if let Some(file) = given {
        check_names(&runs, &mappings.given, file)?;
    }
    let has_rows = |step: &u64| match &runs.pairing {
        Some(pairing) => pairing.tokens[0]
            .steps
            .get(step)
            .is_some_and(|rows| rows.rows(Unit::Token).iter().flatten().any(|&token| pairing.golden(token).is_some())),
        None => runs.dumps[1].ranks[0].has_step(*step),
    };
    let has_twins = !is_reshaped && dumps[0].ranks.len() == dumps[1].ranks.len();
    let mut ranks = Vec::new();
    for (index, rank) in dumps[0].ranks.iter_mut().enumerate() {
        let steps: Vec<u64> = rank.steps.iter().copied().filter(has_rows).collect();
        // A step whose tokens are known and have no partner is accounted for below.
        rank.steps.retain(|step| {
            steps.binary_search(step).is_ok() || !(alignment.is_by_token && alignment.tokens.steps.contains_key(step))
        });
        ranks.push(mirror(&runs, &mappings, index, has_twins.then_some(index), steps)?);
    }
    alignment.doubts = losses::of(&dumps[1], SIDES[1]);
    alignment.gaps = dumps[1].ranks.iter().fold(0, |sum, rank| sum.saturating_add(rank.dropped_records()));
    dumps[1].ranks = ranks;
    if let Some(pairing) = &runs.pairing {
        alignment.forks = forks::find(&runs.dumps, pairing)?;
        alignment.forks.retain(|fork| runs.dumps[0].ranks[0].has_step(fork.place.step) || steps.is_empty());
        alignment.tell_of_rows(pairing, &runs.dumps[0].ranks[0].steps);
    }
    let mut mapping = mappings.inferred.clone();
    mapping.0.extend(mappings.given.0.clone());
    Ok((dumps, Alignment { mapping: Some(mapping), ..alignment }))
}

fn narrow(dump: &mut Dump, steps: &[(u64, u64)]) -> Result<()> {
    if !steps.is_empty() {
        crate::select::Selection { steps: steps.to_vec(), ..Default::default() }.steps_of(dump)?;
        for rank in &mut dump.ranks {
            rank.steps.retain(|&step| probe_core::format::manifest::selects(steps, step));
            rank.manifest.steps = steps.to_vec();
        }
    }
    Ok(())
}

/// A line that names nothing is a mistake, and would pass for a mapping that was used.
fn check_names(runs: &Runs, given: &Mapping, file: &Path) -> Result<()> {
    let mut known = [BTreeSet::new(), BTreeSet::new()];
    for (side, dump) in runs.dumps.iter().enumerate() {
        for (index, rank) in dump.ranks.iter().enumerate() {
            for &step in rank.steps.iter().take(16) {
                for value in &runs.named(side, index, step)?.values {
                    known[side].extend(Mapping::keys(if side == 0 { runs.stage_of(index) } else { 0 }, &value.path));
                }
            }
        }
    }
    for (name, recipe) in &given.0 {
        let terms = recipe.iter().flat_map(|recipe| &recipe.terms).map(|term| (1, term.in_own_layer().to_string()));
        if let Some((side, name)) = terms.chain([(0, name.clone())]).find(|(side, name)| !known[*side].contains(name)) {
            return Err(Error::Request(format!("{}: {} has no value named {name:?}", file.display(), SIDES[side])));
        }
    }
    Ok(())
}

impl Alignment {
    fn tell_of_rows(&mut self, pairing: &Pairing, steps: &[u64]) {
        let rows = steps
            .iter()
            .filter_map(|step| pairing.tokens[0].steps.get(step))
            .flat_map(|rows| rows.rows(Unit::Token))
            .flatten();
        let (mut requests, mut paired, mut forked, mut other) = (BTreeSet::new(), 0u64, 0, 0);
        for &token in rows {
            requests.insert(token.request as usize);
            match pairing.partners[token.request as usize] {
                _ if pairing.golden(token).is_some() => paired += 1,
                Some(partner) if partner.fork.is_some_and(|fork| fork <= token.position) => forked += 1,
                _ => other += 1,
            }
        }
        let left_out = [(forked, "after a fork"), (other, "that the golden run did not compute")]
            .into_iter()
            .filter(|(count, _)| *count > 0);
        let left_out: Vec<_> = left_out.map(|(count, why)| format!("{} {why}", grouped(count))).collect();
        let left_out =
            if left_out.is_empty() { String::new() } else { format!("; left out {}", left_out.join(" and ")) };
        self.remarks.push(format!(
            "rows were paired by token: {} of {}{left_out}",
            counted(paired, "token"),
            counted(requests.len(), "request")
        ));
        let lone: Vec<_> = requests.into_iter().filter(|&request| pairing.partners[request].is_none()).collect();
        if !lone.is_empty() {
            let names = some_of(lone.iter().map(|&request| &pairing.tokens[0].requests[request].name), 3);
            self.doubts.push(format!("the golden run was not given the prompt of the target's request {names}"));
        }
    }
}
