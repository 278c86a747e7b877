//! Dumps whose ranks lie on the nodes of a cluster. They are read like any other, but the work that touches all of a
//! rank is sent to a node that holds it.

pub mod node;
mod open;

use std::any::Any;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use probe_core::dump::{Bytes, Call, Dump, Rank, Source, Step};
use probe_core::error::{Error, Result};
use probe_core::value::Blob;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use open::Header;
pub use open::open;

use crate::align::StepTokens;
use crate::base::Both;
use crate::semantics::borrowed::Borrowed;
use crate::semantics::listing::{self, Lister, Listing, Sampled};

/// Carries bytes to [`node::answer`] on other machines.
pub trait Cluster: Send + Sync {
    fn node_names(&self) -> &[String];
    /// Has each job answered by one of its nodes. Gives the answers in order, and counts them as they come.
    fn run(&self, jobs: &[Job], answered: &dyn Fn(usize)) -> std::io::Result<Vec<Vec<u8>>>;
}

pub struct Job {
    pub label: &'static str,
    pub nodes: Vec<usize>,
    pub message: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Ranks(PathBuf),
    Step(u64),
    /// With the step that lists it, if the dump is another tool's. A node finds such bytes only once it has read that.
    Bytes(Blob, Option<u64>),
    Listings,
    Samples(Vec<u64>),
    /// This and the next are about a rank of each side.
    MeasureWeights(Box<Both<Borrowed>>, Vec<Both<u64>>),
    MeasureSteps(Box<Both<Borrowed>>, Vec<(u64, StepTokens)>),
}

/// What to open for a rank, and its number. Another tool may spread a rank over the folders of its steps.
pub(crate) type Whereabouts = (PathBuf, u32);
/// The ranks that it is about, and the question.
pub(crate) type Message = (Vec<Whereabouts>, Question);
/// The encoded value, and each rank's files that have turned out short; or what went wrong.
pub(crate) type Answer = std::result::Result<(Vec<u8>, Vec<Vec<PathBuf>>), String>;

struct Remote {
    cluster: Arc<dyn Cluster>,
    whereabouts: Whereabouts,
    nodes: Vec<usize>,
    /// Of another tool's dump: for each tensor of the steps that were fetched, its step.
    steps_of_blobs: Option<Mutex<FxHashMap<u64, u64>>>,
    short_files: Mutex<BTreeSet<PathBuf>>,
}

/// Ranks, and the nodes that hold them all.
#[derive(Clone)]
pub(crate) struct Holders<'a> {
    ranks: Vec<&'a Remote>,
    nodes: Vec<usize>,
}

impl<'a> Holders<'a> {
    /// `None` for ranks on this machine, ranks that were renamed, and ranks that share no node.
    pub fn of(ranks: &[&'a Rank]) -> Option<Self> {
        let ranks = ranks.iter().map(|rank| (&*rank.source as &dyn Any).downcast_ref::<Remote>());
        let ranks: Vec<_> = ranks.collect::<Option<_>>()?;
        let mut nodes = ranks[0].nodes.clone();
        nodes.retain(|node| ranks.iter().all(|rank| rank.nodes.contains(node)));
        (!nodes.is_empty()).then_some(Self { ranks, nodes })
    }

    pub fn of_both(ranks: Both<&'a Rank>) -> Option<Self> {
        Self::of(&[ranks.target, ranks.golden])
    }

    pub fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T> {
        Ok(ask_all(vec![(self.clone(), question)], &|_| ())?.remove(0))
    }
}

fn job(nodes: Vec<usize>, message: &Message) -> Result<Job> {
    let label = if matches!(message.1, Question::MeasureSteps(..)) { "measure" } else { "read" };
    let path = if let Question::Ranks(path) = &message.1 { path } else { &message.0[0].0 };
    Ok(Job { label, nodes, message: postcard::to_stdvec(message).map_err(|cause| Error::refused(path, cause))? })
}

fn decode<T: DeserializeOwned>(answer: &[u8]) -> Result<(T, Vec<Vec<PathBuf>>)> {
    let garbled = |cause| Error::Remote(format!("a node's answer cannot be read: {cause}"));
    let (value, short_files) = postcard::from_bytes::<Answer>(answer).map_err(garbled)?.map_err(Error::Remote)?;
    Ok((postcard::from_bytes(&value).map_err(garbled)?, short_files))
}

fn run(cluster: &dyn Cluster, jobs: &[Job], answered: &dyn Fn(usize)) -> Result<Vec<Vec<u8>>> {
    cluster.run(jobs, answered).map_err(|cause| Error::Remote(cause.to_string()))
}

/// The nodes work at the same time.
pub(crate) fn ask_all<T: DeserializeOwned>(
    questions: Vec<(Holders<'_>, Question)>,
    answered: &dyn Fn(usize),
) -> Result<Vec<T>> {
    let (mut subjects, mut jobs) = (Vec::new(), Vec::new());
    for (Holders { ranks, nodes }, question) in questions {
        jobs.push(job(nodes, &(ranks.iter().map(|rank| rank.whereabouts.clone()).collect(), question))?);
        subjects.push(ranks);
    }
    let Some(first) = subjects.first() else { return Ok(Vec::new()) };
    let read = |(answer, ranks): (Vec<u8>, &Vec<&Remote>)| {
        let (value, short_files) = decode(&answer)?;
        for (rank, files) in ranks.iter().zip(short_files) {
            rank.short_files.lock().unwrap_or_else(PoisonError::into_inner).extend(files);
        }
        Ok(value)
    };
    run(&*first[0].cluster, &jobs, answered)?.into_iter().zip(&subjects).map(read).collect()
}

impl Remote {
    fn holders(&self) -> Holders<'_> {
        Holders { ranks: vec![self], nodes: self.nodes.clone() }
    }
}

impl Source for Remote {
    fn step(&self, number: u64) -> Result<Step> {
        let step: Step = self.holders().ask(Question::Step(number))?;
        if let Some(known) = &self.steps_of_blobs {
            let slots = step.calls.iter().flat_map(Call::all_slots);
            let blobs = slots.filter_map(|slot| Some((slot.value.tensor()?.content.blob()?.hash, number)));
            known.lock().unwrap_or_else(PoisonError::into_inner).extend(blobs);
        }
        Ok(step)
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        let known = self.steps_of_blobs.as_ref().map(|known| known.lock().unwrap_or_else(PoisonError::into_inner));
        let step = known.and_then(|known| known.get(&blob.hash).copied());
        self.holders().ask(Question::Bytes(*blob, step)).map(Bytes::Owned)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.short_files.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }
}

/// The target's ranks whose tensors would have to be brought here, since no node also holds their golden partner.
pub fn ranks_apart(dumps: Both<&Dump>) -> Vec<u64> {
    let apart = crate::base::ranks::pairs(dumps).into_iter().filter(|&ranks| Holders::of_both(ranks).is_none());
    apart.map(|ranks| ranks.target.number().into()).collect()
}

/// Reads each rank's steps where that rank lies.
pub(crate) struct OnTheirNodes;

impl Lister for OnTheirNodes {
    fn listings(&self, rank: &Rank) -> Result<Vec<(u64, Listing)>> {
        Holders::of(&[rank]).map_or_else(|| listing::listings(rank), |holders| holders.ask(Question::Listings))
    }

    fn samples(&self, rank: &Rank, steps: Vec<u64>) -> Result<Vec<Sampled>> {
        match Holders::of(&[rank]) {
            Some(holders) if !steps.is_empty() => holders.ask(Question::Samples(steps)),
            _ => listing::samples(rank, steps),
        }
    }
}
