//! What a replay needs of the dumps: before it runs, and before it is trusted.

mod feed;
pub mod follow;

use std::path::{Path, PathBuf};

use probe_core::dump::Dump;
use probe_core::format::manifest::selects;

pub use feed::{Fed, FedCall, FedTensor, Feed};

use crate::base::{Both, Error, Result};
use crate::judge::weights::{Standing, standing};
use crate::judge::{JudgedRank, Kind, Settings, first_finding};
use crate::semantics::history;
use crate::semantics::listing::Here;
pub use crate::semantics::runs::NOT_REPLAYED;
use crate::semantics::runs::{is_replay, replayed_run};
use crate::semantics::tokens::{UNKNOWN, Unit};

const MAPPING_FILE: &str = "mapping.yaml";

pub(crate) fn mapping_file(dump: &Dump) -> Option<PathBuf> {
    Some(dump.path.join(MAPPING_FILE)).filter(|file| is_replay(dump) && file.is_file())
}

pub(crate) fn check_pair(Both { target, golden }: Both<&Dump>) -> Result<()> {
    let (ours, theirs) = (target.path.display(), golden.path.display());
    match replayed_run(golden) {
        None if is_replay(target) => {
            Err(Error::Request(format!("{ours}: it is a replay, which goes second: probe compare TARGET REPLAY")))
        }
        Some(run) if run != target.ranks[0].manifest.run => {
            Err(Error::Request(format!("{theirs}: it replays another run than {ours}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_model_and_inputs(
    Both { target, golden }: Both<&Dump>,
    ranks: &[JudgedRank],
    settings: &Settings,
) -> Result<()> {
    if !is_replay(golden) {
        return Ok(());
    }
    let standings = ranks
        .iter()
        .flat_map(|rank| &rank.weights)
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
        Some((view, finding)) if !view.rank.starts_unseen => {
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
    let tokens = history::tokens_of(dump, &Here)?;
    let rows = tokens
        .steps
        .iter()
        .filter(|(step, _)| selects(steps, step.number))
        .flat_map(|(_, rows)| rows.rows(Unit::Token));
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

pub fn keep_mapping(replay: &Path, mapping: &str) -> std::io::Result<()> {
    std::fs::write(replay.join(MAPPING_FILE), mapping)
}
