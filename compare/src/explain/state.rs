//! What the ledger has objected to, as a cause or as the reason for one.

use probe_core::format::alarm::{Found, StateKind};

use super::Explanation;
use super::symptom::{self, Symptom};
use crate::align::Alignment;
use crate::base::Result;
use crate::base::damaged_cache::DamagedCache;
use crate::base::place::Place;
use crate::judge::Kind;
use crate::semantics::alarms::RankAlarm;
use crate::semantics::tokens::Unit;

pub(super) const KERNEL_OR_CACHE: &str = "its kernel or its KV cache is wrong";

fn clause(RankAlarm { rank, alarm }: &RankAlarm) -> String {
    alarm.clause(*rank)
}

/// A recurrent state has no position of its own.
fn position_that_reads_it(alignment: &Alignment, RankAlarm { rank, alarm }: &RankAlarm) -> Option<u32> {
    let rows = alignment.rows(*rank, alarm.step)?;
    let mut tokens = rows.rows(Unit::Token).iter().flatten();
    tokens.find(|token| Some(alignment.request_name(token.request)) == alarm.request.as_ref()).map(|it| it.position)
}

/// No op has shown it. It is placed at the module that reads the first of the wrong layers.
pub fn explain(alignment: &Alignment, found: &RankAlarm) -> Result<Explanation> {
    let RankAlarm { rank, alarm } = found;
    let mut place = Place::outside_the_model(alarm.step, *rank, "cache");
    let objection = found.objection();
    if let (Ok(plan), Some(layers)) = (alignment.plan(*rank, alarm.step), objection.and_then(|it| it.layers.first())) {
        place.module = plan.graphs.target.reader_of_state(layers.start).cloned();
    }
    let position = objection.and_then(|objection| match objection.kind {
        StateKind::KvCache => objection.positions.first().map(|first| first.start as u32),
        StateKind::Recurrent => position_that_reads_it(alignment, found),
    });
    let token = alarm.request.clone().map(|request| (request, position.unwrap_or(0)));
    Ok(Explanation {
        cache: DamagedCache::of_alarm(alarm),
        ..Explanation::plain(clause(found), place, Kind::State, token)
    })
}

impl Explanation {
    /// For a finding in this layer, which may only be the first to show that the layer's cache is wrong.
    pub(crate) fn with_objections(mut self, alarms: &[RankAlarm], layer: Option<u32>) -> Self {
        let is_of_it = |found: &&RankAlarm| {
            let mut layers = found.objection().into_iter().flat_map(|it| &it.layers);
            self.token.as_ref().is_none_or(|(request, _)| found.alarm.request.as_ref() == Some(request))
                && layer.is_some_and(|layer| layers.any(|wrong| wrong.contains(&layer.into())))
        };
        if let Some(found) = alarms.iter().find(is_of_it).filter(|_| self.kind != Kind::Weight) {
            // The ledger knows the positions and their owner exactly, where tensors only give the best fit.
            let guess = self.looks_like.take_if(|it| it.kind == symptom::Kind::ForeignKeys);
            self.cache = DamagedCache::of_alarm(&found.alarm);
            let guessed = format!("; {}", guess.as_ref().map_or(KERNEL_OR_CACHE, |it| &it.text));
            self.sentence = format!("{}; {}", self.sentence.trim_end_matches(&guessed), clause(found));
            self.evidence.retain(|(_, line)| guess.as_ref().is_none_or(|it| *line != it.text));
            if guess.is_some() || found.objection().is_some_and(|it| matches!(it.found, Found::Foreign { .. })) {
                self.looks_like = Some(Symptom { kind: symptom::Kind::ForeignKeys, text: clause(found) });
            }
        }
        self
    }
}
