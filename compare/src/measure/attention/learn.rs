//! Learns each site's form from the golden run, and how the target's own values are wired to it.

use std::cmp::Reverse;
use std::sync::Arc;

use probe_core::dump::Rank;
use probe_core::error::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::kernel::Form;
use super::noise::Roundings;
use super::proposals::Sources;
use super::run::RunAttention;
use super::search::{Sample, Search};
use super::stored::{batch_of, dtype_of_parts};
use super::wiring::{Source, Wiring};
use crate::base::Both;
use crate::base::precision::Precision;
use crate::semantics::attention::{Purpose, Site, SiteValue};
use crate::semantics::axes::Batch;
use crate::semantics::callee::Key;
use crate::semantics::context::{Contexts, PrefixCopy};
use crate::semantics::graph::Graph;
use crate::semantics::model::Model;
use crate::semantics::tokens::Tokens;

/// Layers that are built alike mostly fail alike, and a search takes long.
const MOST_FAILURES: usize = 2;

/// How one run computes attention at one site.
#[derive(Clone)]
pub struct Kernel {
    pub site: Key,
    pub wiring: Wiring,
    pub form: Form,
}

/// A run's longest request, which shows the most of a window, and the sites of its first step.
pub struct Survey {
    pub sample: Sample,
    pub sites: Vec<Surveyed>,
}

pub struct Surveyed {
    pub site: Site,
    /// `None` unless the dump has the elements of its result.
    sources: Option<Sources>,
    all_sources: Vec<Source>,
    /// The coarsest of its values'.
    pub precision: Precision,
}

impl Survey {
    pub fn of(
        rank: &Rank,
        model: &Arc<Model>,
        replica: usize,
        tokens: &Tokens,
        contexts: &Contexts,
    ) -> Result<Option<Self>> {
        let mut requests: Vec<u32> = (0..tokens.requests.len() as u32).collect();
        requests.sort_by_key(|&request| Reverse(tokens.requests[request as usize].fed));
        let context_of = |request: u32| {
            let last = contexts.last_step(request).filter(|step| step.replica == replica)?;
            contexts.rows(tokens, request, last, PrefixCopy::Earliest)
        };
        let Some(context) = requests.into_iter().find_map(context_of) else { return Ok(None) };
        // Another engine may have computed the first rows.
        let Some(first) = context.iter().map(|row| row.step).find(|step| step.replica == replica) else {
            return Ok(None);
        };
        let graph = Graph::new(rank.step(first.number)?, model.clone());
        let batch = batch_of(&graph, tokens, first);
        let sites =
            graph.attention().iter().filter_map(|site| Some(Surveyed::of(site.clone(), &graph, batch?))).collect();
        Ok(Some(Self { sample: Sample::of(context), sites }))
    }
}

impl Surveyed {
    fn of(site: Site, graph: &Graph, batch: Batch) -> Self {
        let source = |value: &SiteValue| {
            let tensor = graph.tensor(value.node).filter(|tensor| tensor.content.has_whole_rows())?;
            let elements = tensor.layout.bytes() / dtype_of_parts(tensor).size();
            let width = batch.width_in(batch.arrangement_of(&tensor.layout), elements)?;
            Some((Source { value: value.id, width }, !tensor.layout.dtype.is_float()))
        };
        let with = |purpose| site.values.iter().filter(move |value| value.purpose == purpose).filter_map(source);
        let sources = with(Purpose::Result).next().map(|(result, _)| Sources {
            operands: with(Purpose::Operand).map(|(source, _)| source).collect(),
            tables: with(Purpose::Table).collect(),
            result,
        });
        let precisions =
            site.values.iter().filter_map(|value| Precision::of_float(&graph.tensor(value.node)?.layout.dtype));
        let precision = precisions.max().unwrap_or_default();
        let all_sources = site.values.iter().filter_map(source).map(|(source, _)| source).collect();
        Self { site, sources, all_sources, precision }
    }

    fn has_values_for(&self, wiring: &Wiring) -> bool {
        self.sources.as_ref().is_some_and(|sources| sources.result == wiring.result.source)
            && wiring.sources().all(|source| self.all_sources.contains(&source))
    }
}

/// For each of the survey's sites. `None` where no form gives the golden run's result.
pub fn of_golden_run(
    run: &RunAttention,
    survey: &Survey,
    roundings: impl Fn(Precision) -> Roundings + Sync,
) -> Result<Vec<Option<Kernel>>> {
    let search = |surveyed: &Surveyed| Search {
        reader: run.stored.reader(surveyed.site.id),
        sample: &survey.sample,
        roundings: roundings(surveyed.precision),
    };
    let mut kernels: Vec<Option<Kernel>> = vec![None; survey.sites.len()];
    let mut failures = FxHashMap::<&Sources, usize>::default();
    for (index, surveyed) in survey.sites.iter().enumerate() {
        let (None, Some(sources)) = (&kernels[index], &surveyed.sources) else { continue };
        let failures = failures.entry(sources).or_default();
        if *failures >= MOST_FAILURES {
            continue;
        }
        let Some((wiring, form)) = search(surveyed).anew(sources)? else {
            *failures += 1;
            continue;
        };
        // Most layers have the form of an earlier one, which is quick to try.
        let others = survey.sites.par_iter().zip(&mut kernels).enumerate();
        others.filter(|(_, (other, kernel))| kernel.is_none() && other.has_values_for(&wiring)).try_for_each(
            |(place, (other, kernel))| {
                let form = if place == index { Some(form.clone()) } else { search(other).form_like(&wiring, &form)? };
                *kernel = form.map(|form| Kernel { site: other.site.id, wiring: wiring.clone(), form });
                Result::Ok(())
            },
        )?;
    }
    Ok(kernels)
}

/// The golden site that is the same call, or else the one in the same place of the same layer.
fn partner(sites: Both<&[Surveyed]>, index: usize) -> Option<usize> {
    let own = &sites.target[index].site;
    let in_layer = |sites: &'_ [Surveyed], is_operator: bool| -> Vec<usize> {
        let is_alike =
            |&other: &usize| (sites[other].site.layer, sites[other].site.is_operator) == (own.layer, is_operator);
        (0..sites.len()).filter(is_alike).collect()
    };
    let place = in_layer(sites.target, own.is_operator).iter().position(|&other| other == index)?;
    let by_place = || {
        [own.is_operator, !own.is_operator]
            .into_iter()
            .find_map(|kind| in_layer(sites.golden, kind).get(place).copied())
    };
    sites.golden.iter().position(|other| other.site.id == own.id).or_else(by_place)
}

/// A site that has the golden site's values is held to the golden wiring, however badly that fits. Any other needs
/// a wiring that fits in some layer, and then all layers that are built alike are held to it.
pub fn of_target(
    run: &RunAttention,
    surveys: Both<&Survey>,
    golden_kernels: &[Option<Kernel>],
    roundings: impl Fn(Precision) -> Roundings,
) -> Result<Vec<(Both<Kernel>, Roundings)>> {
    let sites = surveys.map(|survey| &survey.sites[..]);
    let paired = sites.target.iter().enumerate().filter_map(|(index, surveyed)| {
        let golden = partner(sites, index)?;
        let roundings = roundings(surveyed.precision.max(sites.golden[golden].precision));
        Some((surveyed, surveyed.sources.as_ref()?, golden_kernels[golden].as_ref()?, roundings))
    });
    let search =
        |site, roundings| Search { reader: run.stored.reader(site), sample: &surveys.target.sample, roundings };

    let mut found = Vec::<(&Sources, &Wiring, Wiring)>::new();
    let own_wiring = |found: &[(&Sources, &Wiring, Wiring)], sources: &Sources, golden: &Wiring| {
        found.iter().find(|(known, like, _)| (*known, *like) == (sources, golden)).map(|(.., wiring)| wiring.clone())
    };
    for (surveyed, sources, golden, roundings) in paired.clone() {
        if !surveyed.has_values_for(&golden.wiring) && own_wiring(&found, sources, &golden.wiring).is_none() {
            let wiring = search(surveyed.site.id, roundings).wiring_like(sources, &golden.wiring, &golden.form)?;
            found.extend(wiring.map(|wiring| (sources, &golden.wiring, wiring)));
        }
    }

    let mut kernels = Vec::new();
    for (surveyed, sources, golden, roundings) in paired {
        let wiring = if surveyed.has_values_for(&golden.wiring) {
            Some(golden.wiring.clone())
        } else {
            own_wiring(&found, sources, &golden.wiring)
        };
        let (site, Some(wiring)) = (surveyed.site.id, wiring) else { continue };
        if let Some(form) = search(site, roundings).shard_of(&wiring, &golden.form)? {
            kernels.push((Both::new(Kernel { site, wiring, form }, golden.clone()), roundings));
        }
    }
    Ok(kernels)
}
