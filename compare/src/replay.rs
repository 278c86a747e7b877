//! What a replay needs of the dumps: before it runs, and before it is trusted.

use std::path::{Path, PathBuf};

use probe_core::dump::Dump;
use probe_core::format::manifest::{REPLAY_OF, selects};

use crate::align::tokens::{Tokens, UNKNOWN, Unit};
use crate::align::{Wishes, arrange};
use crate::judge::weights::{Standing, standing};
use crate::judge::{Kind, Settings};
use crate::report::first_finding;
use crate::{Error, JudgedRank, Result};

/// In a replay of operators, the setting that says which were not run again for lack of their inputs.
pub const NOT_REPLAYED: &str = "not replayed";
const MAPPING_FILE: &str = "mapping.yaml";

fn replayed_run(dump: &Dump) -> Option<&String> {
    dump.ranks[0].manifest.settings.get(REPLAY_OF)
}

pub fn is_replay(dump: &Dump) -> bool {
    replayed_run(dump).is_some()
}

pub fn is_of_operators(dump: &Dump) -> bool {
    is_replay(dump) && dump.ranks[0].manifest.level == "debug"
}

pub fn mapping_file(dump: &Dump) -> Option<PathBuf> {
    Some(dump.path.join(MAPPING_FILE)).filter(|file| is_replay(dump) && file.is_file())
}

pub fn check_pair(target: &Dump, golden: &Dump) -> Result<()> {
    let (ours, theirs) = (target.path.display(), golden.path.display());
    match replayed_run(golden) {
        None if is_replay(target) => {
            Err(Error::Request(format!("{ours}: it is a replay, which goes second: probe compare TARGET REPLAY")))
        }
        Some(run) if *run != target.ranks[0].manifest.run => {
            Err(Error::Request(format!("{theirs}: it replays another run than {ours}")))
        }
        _ => Ok(()),
    }
}

pub fn check_model_and_inputs([target, golden]: &[Dump; 2], ranks: &[JudgedRank], settings: &Settings) -> Result<()> {
    if !is_replay(golden) {
        return Ok(());
    }
    let standings = ranks
        .iter()
        .flat_map(|rank| &rank.measured.weights)
        .filter(|weight| !weight.buffer)
        .map(|weight| standing(weight, settings));
    let (same, other): (Vec<_>, Vec<_>) =
        standings.filter(|&standing| standing != Standing::Unknown).partition(|&standing| standing == Standing::Same);
    if other.len() > same.len().max(1) {
        let (other, all) = (other.len(), other.len() + same.len());
        return Err(Error::Request(format!(
            "{}: it was replayed with another model: {other} of {all} weights differ",
            target.path.display()
        )));
    }
    match first_finding(ranks).filter(|(_, finding)| finding.kind == Kind::Input && finding.call == 0) {
        Some((view, finding)) if !view.rank.measured.filtered => {
            let slot = finding.pair.map(|pair| view.measured.pairs[pair].slot.clone()).unwrap_or_default();
            Err(Error::Request(format!(
                "{}: its replay was given other inputs: {slot} differs in step {}",
                target.path.display(),
                view.measured.step
            )))
        }
        _ => Ok(()),
    }
}

/// The tokens that each request in these steps was fed.
pub fn sequences(dump: &Dump, steps: &[(u64, u64)]) -> Result<Vec<Vec<i64>>> {
    let tokens = Tokens::of(dump)?;
    let rows =
        tokens.steps.iter().filter(|(step, _)| selects(steps, **step)).flat_map(|(_, rows)| rows.rows(Unit::Request));
    let mut ends = std::collections::BTreeMap::new();
    rows.flatten().for_each(|token| _ = ends.insert(token.request, token.position as usize));
    let fed = ends.into_iter().filter_map(|(request, last)| tokens.requests[request as usize].tokens.get(..=last));
    let sequences: Vec<_> = fed.filter(|ids| !ids.contains(&UNKNOWN)).map(<[_]>::to_vec).collect();
    if sequences.is_empty() {
        let advice = "replay it from your own program, with replay=";
        return Err(Error::Request(format!(
            "{}: it does not hold the token ids of any request from its start; {advice}",
            dump.path.display()
        )));
    }
    Ok(sequences)
}

/// The target in the terms of a plain run of the reference, for that to replay; and how the target's values map to
/// the reference's. That is settled here, since a replay also holds copies of the target's own values.
pub fn prepare(mut target: Dump, plain: Dump, steps: &[(u64, u64)]) -> Result<(Dump, Option<String>)> {
    let (_, alignment) = arrange([target.clone(), plain.clone()], Wishes { steps, only_confirmed: true, given: None })?;
    if alignment.is_unrelated {
        return Err(Error::Request(format!(
            "{}: it is of another model: none of its tensors is like one of the reference's",
            target.path.display()
        )));
    }
    target.ranks.iter_mut().for_each(|rank| rank.steps.retain(|&step| selects(steps, step)));
    let ([_, arranged], _) = arrange([plain, target], Wishes { only_confirmed: true, ..Wishes::default() })?;
    let mapping = alignment.mapping.map(|mut mapping| {
        mapping.0.retain(|_, recipe| recipe.is_some());
        mapping.to_yaml()
    });
    Ok((arranged, mapping))
}

pub fn keep_mapping(replay: &Path, mapping: &str) -> std::io::Result<()> {
    std::fs::write(replay.join(MAPPING_FILE), mapping)
}
