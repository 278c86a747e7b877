//! What a node of a cluster does with the ranks on its disk. It asks nothing back and keeps no result, so a question
//! may be asked again anywhere.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use probe_core::dump::{Dump, Rank};
use probe_core::error::{Error, Result};
use rayon::prelude::*;
use serde::Serialize;

use crate::align::requests::Pairing;
use crate::align::{self, Plan};
use crate::base::Both;
use crate::import;
use crate::measure::attention::Recomputer;
use crate::measure::step::MeasuredStep;
use crate::measure::{step, weights};
use crate::remote::{Answer, Header, Message, Question, Whereabouts};
use crate::semantics::model::Model;
use crate::semantics::{history, listing};

/// A worker process serves one comparison, so what it has opened stays good.
static OPENED: Mutex<BTreeMap<PathBuf, Dump>> = Mutex::new(BTreeMap::new());
/// What was learnt of the two ranks whose steps were measured last. The next question is mostly about the same.
static LATEST_RANKS: Mutex<Option<(Vec<Whereabouts>, Pairing, Recomputer)>> = Mutex::new(None);

pub fn answer(message: &[u8]) -> Vec<u8> {
    let answer: Answer = postcard::from_bytes(message)
        .map_err(|cause| format!("a node cannot read its question: {cause}"))
        .and_then(|message| work_on(message).map_err(|error| error.to_string()));
    postcard::to_stdvec(&answer).unwrap_or_default()
}

fn opened((path, number): &Whereabouts) -> Result<Rank> {
    let mut known = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if !known.contains_key(path) {
        known.insert(path.clone(), import::open(path)?);
    }
    known[path].rank(*number).cloned().ok_or_else(|| Error::damaged(path, format!("its rank {number} is gone")))
}

fn encoded(value: impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(&value).map_err(|cause| Error::Remote(format!("a node cannot send its answer: {cause}")))
}

fn recompute_attention(
    whereabouts: &[Whereabouts],
    ranks: Both<&Rank>,
    models: &Both<Arc<Model>>,
    steps: &mut [MeasuredStep],
) -> Result<()> {
    if steps.iter().all(|step| step.attention.is_empty()) {
        return Ok(());
    }
    let latest = || LATEST_RANKS.lock().unwrap_or_else(PoisonError::into_inner);
    let known = latest().take().filter(|(known, ..)| known == whereabouts);
    let (pairing, mut recomputer) = match known {
        Some((_, pairing, recomputer)) => (pairing, recomputer),
        None => {
            let alone = ranks.map(|rank| Dump { path: rank.folder.clone(), ranks: vec![rank.clone()] });
            let tokens = alone.as_ref().map(|dump| history::tokens_of(dump, &listing::Here)).transpose()?;
            (Pairing::new(tokens, false), Recomputer::default())
        }
    };
    recomputer.recompute(ranks.map(std::slice::from_ref), models, Both::default(), &pairing, steps)?;
    *latest() = Some((whereabouts.to_vec(), pairing, recomputer));
    Ok(())
}

fn work_on((whereabouts, question): Message) -> Result<(Vec<u8>, Vec<Vec<PathBuf>>)> {
    let ranks = whereabouts.iter().map(opened).collect::<Result<Vec<_>>>()?;
    let value = match (question, &ranks[..]) {
        (Question::Ranks(path), _) => match import::open(&path) {
            Err(Error::Missing { .. } | Error::Empty { .. }) => encoded(Vec::<Header>::new()),
            dump => encoded(dump?.ranks.into_iter().map(Header::of).collect::<Result<Vec<_>>>()?),
        },
        (Question::Step(number), [rank]) => encoded(rank.step(number)?),
        (Question::Bytes(blob, step), [rank]) => {
            let read = || rank.source.bytes(&blob);
            encoded(&*read().or_else(|error| step.map_or(Err(error), |step| rank.step(step).and_then(|_| read())))?)
        }
        (Question::Listings, [rank]) => encoded(listing::listings(rank)?),
        (Question::Samples(steps), [rank]) => encoded(listing::samples(rank, steps)?),
        (Question::MeasureWeights(borrowed, points), [target, golden]) => {
            let ranks = Both { target, golden };
            let models = Model::of_both(ranks.map(std::slice::from_ref), *borrowed)?;
            encoded(weights::measure(&models, align::weights::by_name(ranks, &models), &points)?)
        }
        (Question::MeasureSteps(borrowed, steps), [target, golden]) => {
            let ranks = Both { target, golden };
            let models = Model::of_both(ranks.map(std::slice::from_ref), *borrowed)?;
            let measure = |(number, tokens)| step::measure(&Plan::as_recorded(ranks, &models, number, tokens)?);
            let mut steps = steps.into_par_iter().map(measure).collect::<Result<Vec<_>>>()?;
            recompute_attention(&whereabouts, ranks, &models, &mut steps)?;
            encoded(steps)
        }
        _ => Err(Error::Remote("a node was asked about the wrong number of ranks".into())),
    };
    Ok((value?, ranks.iter().map(|rank| rank.source.short_files()).collect()))
}
