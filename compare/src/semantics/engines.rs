//! Several engines for one request: a prefill engine and a decode engine, or ranks that each take a part of the context.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use probe_core::dump::{Bytes, Call, Coordinate, Dump, Mesh, Rank, Source, Step, Unverified, WeightUpdate};
use probe_core::error::Result;
use probe_core::format::alarm::{Cause, Found, Objection};
use probe_core::format::record::{CallKind, Table, Weight};
use probe_core::value::{Blob, Name};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::tokens::{StepId, Tokens, UNKNOWN};

/// The setting of a rank that stands for a further model of one process, which holds that model's name.
pub const SECOND_ENGINE: &str = "second engine";

/// `probe run` calls a script's further models `Class#1`, `Class#2` and so on. The first has no name.
fn model_and_path(module: &Name) -> (&str, &str) {
    let (head, rest) = module.as_str().split_once('.').unwrap_or((module.as_str(), ""));
    if head.contains('#') { (head, rest) } else { ("", module.as_str()) }
}

fn models(rank: &Rank) -> BTreeSet<&str> {
    rank.weights.iter().map(|weight| model_and_path(&weight.module).0).collect()
}

/// Whether a model has the first one's weights. A fault may have spoilt a few.
fn is_twin(rank: &Rank, model: &str) -> bool {
    let of_model = |model: &str| -> FxHashMap<_, _> {
        let weights = rank.weights.iter().filter(|weight| model_and_path(&weight.module).0 == model);
        weights.map(|it| ((model_and_path(&it.module).1, &it.name), it.tensor.stats)).collect()
    };
    let (first, own) = (of_model(""), of_model(model));
    let equal = own.iter().filter(|(key, stats)| first.get(key) == Some(stats)).count();
    first.len() == own.len() && 2 * equal > own.len()
}

/// Shows the calls of one model of a process, under the first model's names.
struct OneEngine {
    whole: Arc<dyn Source>,
    /// Empty for the first model, which keeps all that is not a twin's.
    model: String,
    twins: Vec<String>,
}

impl OneEngine {
    fn owns(&self, module: &Name) -> bool {
        let model = model_and_path(module).0;
        model == self.model || (self.model.is_empty() && !self.twins.iter().any(|twin| twin == model))
    }

    fn renamed(&self, module: &Name) -> Name {
        if self.model.is_empty() { module.clone() } else { model_and_path(module).1.into() }
    }

    fn weights(&self, all: &[Weight]) -> Vec<Weight> {
        let own = all.iter().filter(|weight| self.owns(&weight.module));
        own.map(|weight| Weight { module: self.renamed(&weight.module), ..weight.clone() }).collect()
    }
}

impl Source for OneEngine {
    fn step(&self, number: u64) -> Result<Step> {
        let whole = self.whole.step(number)?;
        let (mut calls, mut places, mut is_own) = (Vec::new(), vec![None; whole.calls.len()], self.model.is_empty());
        for (index, mut call) in whole.calls.into_iter().enumerate() {
            // What runs outside the models, such as a sampler, belongs to the one that ran last.
            if call.site.kind == CallKind::Module && call.parent.is_none() {
                is_own = self.owns(&call.site.name);
            }
            if is_own {
                if call.site.kind == CallKind::Module {
                    call.site.name = self.renamed(&call.site.name);
                }
                places[index] = Some(calls.len());
                calls.push(Call { parent: call.parent.and_then(|parent| places[parent]), stated: None, ..call });
            }
        }
        let timeline = whole.timeline.iter().filter_map(|&(call, side)| Some((places[call]?, side))).collect();
        Ok(Step { calls, timeline, ..whole })
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        self.whole.bytes(blob)
    }

    fn unverified_bytes(&self, blob: &Blob) -> Result<Unverified<'_>> {
        self.whole.unverified_bytes(blob)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.whole.short_files()
    }
}

/// Gives a rank of its own to each copy of the model in a lone process, unless the other run has that copy too.
pub fn split_twins(dump: &mut Dump, other: Option<&Dump>) -> Result<()> {
    let [whole] = &dump.ranks[..] else { return Ok(()) };
    let of_other = other.map(|other| models(&other.ranks[0])).unwrap_or_default();
    let is_split_off = |model: &&str| !model.is_empty() && !of_other.contains(model) && is_twin(whole, model);
    let twins: Vec<String> = models(whole).into_iter().filter(is_split_off).map(str::to_owned).collect();
    if twins.is_empty() {
        return Ok(());
    }
    let size = twins.len() as u32 + 1;
    let rank_of = |(model, index): (String, u32)| {
        let engine = OneEngine { whole: whole.source.clone(), model, twins: twins.clone() };
        let has_calls = |&number: &u64| Ok((!engine.step(number)?.calls.is_empty()).then_some(number));
        let update = |it: &WeightUpdate| WeightUpdate { step: it.step, weights: engine.weights(&it.weights) };
        let tables = whole.tables.iter().filter(|table| engine.owns(&table.module));
        let mut rank = Rank {
            steps: whole.steps.par_iter().map(has_calls).filter_map(Result::transpose).collect::<Result<_>>()?,
            weights: engine.weights(&whole.weights),
            updates: whole.updates.iter().map(update).collect(),
            tables: tables.map(|table| Table { module: engine.renamed(&table.module), ..table.clone() }).collect(),
            mesh: Some(Mesh { data: Coordinate { index, size }, ..Mesh::default() }),
            ..whole.without_weights()
        };
        if index == 0 {
            rank.watch = whole.watch.clone();
        } else {
            rank.manifest.rank += index;
            rank.manifest.settings.insert(SECOND_ENGINE.into(), engine.model.clone());
        }
        Ok(Rank { source: Arc::new(engine), ..rank })
    };
    dump.ranks = [String::new()].into_iter().chain(twins.clone()).zip(0..).map(rank_of).collect::<Result<_>>()?;
    Ok(())
}

/// Adds the ranks of an engine that was recorded by itself. They are numbered on from the dump's own.
pub fn join(dump: &mut Dump, other: Dump) {
    let first = dump.ranks.iter().map(|rank| rank.number().saturating_add(1).max(rank.manifest.world_size)).max();
    let renumber = |rank: &mut u32| *rank = rank.saturating_add(first.unwrap_or(0));
    for mut rank in other.ranks {
        renumber(&mut rank.manifest.rank);
        for alarm in &mut rank.watch.alarms {
            let Cause::State(Objection { expected, found, .. }) = &mut alarm.cause else { continue };
            expected.iter_mut().for_each(|origin| renumber(&mut origin.rank));
            if let Found::Foreign { origin, .. } = found {
                renumber(&mut origin.rank);
            }
        }
        dump.ranks.push(rank);
    }
}

/// Where a request's rows begin or end.
#[derive(Clone, Copy)]
struct Edge {
    step: StepId,
    /// Among the requests of that step.
    place: usize,
    position: usize,
}

/// A request that begins in the middle of a text takes the earlier tokens from the one that computed them elsewhere.
pub(super) fn hand_over(tokens: &mut Tokens) {
    let mut edges: Vec<Option<(Edge, Edge)>> = vec![None; tokens.requests.len()];
    for (&step, rows) in &tokens.steps {
        for (place, (request, own)) in rows.by_request().into_iter().enumerate() {
            let position = rows.tokens[own.start].map_or(0, |token| token.position as usize);
            let (start, end) = (Edge { step, place, position }, Edge { step, place, position: position + own.len() });
            edges[request as usize].get_or_insert((start, end)).1 = end;
        }
    }
    let mut by_end = FxHashMap::<usize, Vec<(usize, Edge)>>::default();
    let mut receivers = Vec::new();
    for (request, (start, end)) in edges.into_iter().enumerate().filter_map(|(index, it)| Some((index, it?))) {
        by_end.entry(end.position).or_default().push((request, end));
        if start.position > 0 && tokens.requests[request].tokens.first() == Some(&UNKNOWN) {
            receivers.push((request, start));
        }
    }
    // A sender may itself have received the start of its text.
    receivers.sort_by_key(|(_, start)| start.position);
    for (receiver, start) in receivers {
        let (requests, first) = (&tokens.requests, start.position);
        let goes_on = |(sender, end): &&(usize, Edge)| {
            let next = requests[*sender].tokens.get(first);
            end.step.replica != start.step.replica && next.is_none_or(|_| next == requests[receiver].tokens.get(first))
        };
        let senders: Vec<_> = by_end.get(&first).into_iter().flatten().filter(goes_on).collect();
        let text = |sender: usize| requests[sender].tokens.get(..first);
        // Context-parallel ranks take their parts of a text in the same step and the same row, and sample nothing.
        let is_alongside = |(sender, end): &&(usize, Edge)| {
            (end.step.number, end.place) == (start.step.number, start.place) && requests[*sender].tokens.len() == first
        };
        let sender = match senders[..] {
            [one, ..] if senders.iter().all(|other| text(other.0) == text(one.0)) => Some(one),
            _ => senders.into_iter().find(is_alongside),
        };
        if let Some((name, text)) = sender.and_then(|&(it, _)| Some((requests[it].name.clone(), text(it)?.to_vec()))) {
            let receiver = &mut tokens.requests[receiver];
            receiver.tokens[..first].copy_from_slice(&text);
            if receiver.name.as_str().parse::<usize>().is_ok() {
                receiver.name = name;
            }
        }
    }
}
