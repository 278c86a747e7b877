//! Says whose keys and values a cache holds, where attention has read others than its own.

use std::ops::Range;

use super::case::Case;
use super::symptom::{Kind, Symptom};
use crate::base::damaged_cache::{DamagedCache, Source};
use crate::base::words::counted;
use crate::base::{Both, Result};
use crate::measure::attention::{ForeignKeys, Recomputer, Sites};

fn positions(range: Range<usize>) -> String {
    match range.len() {
        1 => format!("position {}", range.start),
        _ => format!("positions {}-{}", range.start, range.end - 1),
    }
}

impl Case<'_> {
    pub(super) fn foreign_keys(&self) -> Result<Option<(Symptom, DamagedCache)>> {
        let (alignment, result) = (self.alignment, self.finding.pair.and_then(|pair| self.step.attention_at(pair)));
        let pair = alignment.pair_numbered(self.step.rank);
        let (Some(result), Some(token), Some(pair)) = (result, self.token(), pair) else { return Ok(None) };
        let ranks = alignment.dumps().map(|dump| &dump.ranks[..]);
        let indexes = Both::new(pair.target, pair.golden.unwrap_or(0));
        let Recomputer::Ready(mut sites) = Sites::learn(ranks, alignment.models(), indexes, alignment.pairing())?
        else {
            return Ok(None);
        };
        let found = sites.foreign_keys(&alignment.pairing().tokens.target, self.step, result, token)?;
        Ok(found.map(|ForeignKeys { overwrite, source, layers, layers_checked }| {
            let owner = match source == token.request {
                true => "its own".into(),
                false => format!("request {}'s", alignment.request_name(source)),
            };
            let from = overwrite.of_source();
            let widened = |range: &Range<usize>| range.start as u64..range.end as u64;
            let cache = DamagedCache {
                request: Some(alignment.request_name(token.request).clone()),
                positions: vec![widened(&overwrite.positions)],
                wrong_layers: layers as u64,
                checked_layers: layers_checked as u64,
                source: Some(Source { request: alignment.request_name(source).clone(), positions: widened(&from) }),
            };
            let from = if from == overwrite.positions { String::new() } else { format!(" of {}", positions(from)) };
            let (at, checked) = (positions(overwrite.positions), counted(layers_checked, "layer"));
            let text =
                format!("at {at} of its KV cache it reads {owner} keys and values{from}, in {layers} of {checked}");
            (Symptom { kind: Kind::ForeignKeys, text }, cache)
        }))
    }
}
