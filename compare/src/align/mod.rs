//! Which values of the golden run go with each value of the target. The answer for one step is a [`Plan`].

mod by_sample;
mod cache;
mod candidates;
mod columns;
mod gather;
mod gathering;
mod infer;
pub mod mapping_file;
mod ops;
mod plan;
mod rearrange;
pub mod recipe;
pub(crate) mod requests;
mod rotation;
mod rules;
mod samples;
mod skip;
pub(crate) mod slots;
mod step_tokens;
mod view;
pub(crate) mod weights;
mod whole_rows;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use probe_core::dump::{Dump, Rank};
use probe_core::format::manifest::selects;
use probe_core::format::record::CallKind;
use probe_core::value::Name;

pub(crate) use plan::Counterpart;
pub use plan::Plan;
pub use skip::Skip;
pub(crate) use step_tokens::{RowToken, StepTokens};
pub use view::{View, Views};
pub(crate) use whole_rows::SketchedRows;

use crate::base::select::Selection;
use crate::base::{Both, Result, Run, ranks};
use crate::semantics::borrowed::Borrowed;
use crate::semantics::callee::{Address, Block};
use crate::semantics::listing::Lister;
use crate::semantics::model::Model;
use crate::semantics::tokens::{StepRows, Tokens, Unit};
use crate::semantics::{engines, history, runs};
use gather::Runs;
use rearrange::Recipes;
use recipe::Mapping;
use requests::Pairing;

#[derive(Clone, Copy, Default)]
pub(crate) struct Options<'a> {
    /// A file of recipes, which win over those that are inferred.
    pub mapping: Option<&'a Path>,
    /// Of the target; empty for all.
    pub steps: &'a [(u64, u64)],
    /// Leaves out the recipes that are only guesses.
    pub only_confirmed: bool,
    /// Both dumps are the same, and each request is held against the first that has its prompt.
    pub within_one_run: bool,
    /// What the user's mapping says of the golden run's modules.
    pub golden_names: Option<&'a Borrowed>,
}

/// How two runs line up. It holds both dumps as they were recorded.
pub struct Alignment {
    runs: Runs,
    /// `None` where steps, ranks and names all pair as they are.
    recipes: Option<Recipes>,
    pub(crate) ranks: Vec<RankPair>,
    /// A mapping was looked for, and no float of the target was found in the golden run.
    pub(crate) is_unrelated: bool,
    /// Layers of the golden run that no value of the target is compared with.
    pub(crate) unused_layers: Vec<Block>,
}

/// A rank of the target, and its steps that the golden run has something for.
pub(crate) struct RankPair {
    /// These two are indexes into the dumps' ranks. A golden rank is named only if it is laid out as the target's is.
    pub target: usize,
    pub golden: Option<usize>,
    pub steps: Vec<u64>,
}

/// Each module of a rank's first step, with its class.
fn modules(rank: &Rank, model: &Model) -> Result<BTreeSet<(Address, Name)>> {
    let calls = rank.steps.first().map(|&step| rank.step(step)).transpose()?.unwrap_or_default().calls;
    let sites = calls.into_iter().map(|call| call.site).filter(|site| site.kind == CallKind::Module);
    Ok(sites.map(|site| (model.address_of(&site.name), site.class)).collect())
}

fn paths(modules: &BTreeSet<(Address, Name)>) -> BTreeSet<&Address> {
    modules.iter().map(|(path, _)| path).collect()
}

/// Whether each run has modules that the other lacks, or a module is of another class. Another implementation of a
/// module may order its result in another way.
fn is_rebuilt(modules: &Both<BTreeSet<(Address, Name)>>) -> bool {
    let Both { target, golden } = modules.as_ref().map(paths);
    let has_another_class = |(path, class): &(Address, Name)| {
        let found = modules.golden.range((path.clone(), Name::default())..).next();
        found.is_some_and(|(other_path, other)| {
            other_path == path && other != class && !other.is_empty() && !class.is_empty()
        })
    };
    (!target.is_subset(&golden) && !golden.is_subset(&target)) || modules.target.iter().any(has_another_class)
}

/// Whether its first and its last rank run other modules.
fn has_stages(dump: &Dump, model: &Model) -> Result<bool> {
    let (first, last) = (modules(&dump.ranks[0], model)?, modules(&dump.ranks[dump.ranks.len() - 1], model)?);
    Ok(paths(&first) != paths(&last))
}

fn has_all_ranks(dump: &Dump) -> bool {
    dump.ranks.len() >= dump.ranks[0].manifest.world_size as usize
}

fn narrow(dump: &mut Dump, steps: &[(u64, u64)]) -> Result<()> {
    if !steps.is_empty() {
        Selection { steps: steps.to_vec(), ..Selection::default() }.steps_of(dump)?;
        for rank in &mut dump.ranks {
            rank.steps.retain(|&step| selects(steps, step));
            rank.manifest.steps = steps.to_vec();
        }
    }
    Ok(())
}

/// Of a run that was compared while it ran, the steps that agreed hold only their tokens.
fn leave_out_screened_steps(dump: &mut Dump) -> Result<()> {
    if let Some(clause) = runs::kept_no_step(dump) {
        return Err(crate::base::Error::Request(format!(
            "{}: it was compared while it ran, and kept no step since nothing diverged: {clause}",
            dump.path.display()
        )));
    }
    for rank in dump.ranks.iter_mut().filter(|rank| runs::was_screened(rank)) {
        let kept = Vec::from_iter(runs::kept_steps(rank));
        rank.steps.retain(|&step| !kept.is_empty() && selects(&kept, step));
        rank.manifest.steps = kept;
    }
    Ok(())
}

impl Alignment {
    pub(crate) fn new(mut dumps: Both<Dump>, options: Options<'_>, lister: &dyn Lister) -> Result<Self> {
        let given = options.mapping.map(Mapping::read).transpose()?;
        if !options.within_one_run {
            engines::split_twins(&mut dumps.target, Some(&dumps.golden))?;
            engines::split_twins(&mut dumps.golden, Some(&dumps.target))?;
        }
        let mut tokens = dumps.as_ref().map(|dump| history::tokens_of(dump, lister)).transpose()?;
        if tokens.as_ref().all(|tokens| tokens.steps.is_empty()) && !options.within_one_run {
            tokens = samples::as_tokens(dumps.as_ref(), &|_, _| true)?.unwrap_or(tokens);
        } else if tokens.as_ref().all(Tokens::have_sources) && !options.within_one_run {
            samples::tell_sources_apart(dumps.as_ref(), &mut tokens)?;
        }
        let pairing = Pairing::new(tokens, options.within_one_run);
        if options.within_one_run && pairing.partners.iter().all(Option::is_none) {
            return Err(crate::base::Error::Request(format!(
                "{}: no two of its requests have the same prompt; send one twice, or name a second dump",
                dumps.target.path.display()
            )));
        }
        leave_out_screened_steps(&mut dumps.target)?;
        leave_out_screened_steps(&mut dumps.golden)?;
        narrow(&mut dumps.target, options.steps)?;
        let borrowed = Both::new(Borrowed::default(), options.golden_names.cloned().unwrap_or_default());
        let models = Model::of_both(dumps.as_ref().map(|dump| &dump.ranks[..]), borrowed)?;
        let first_modules = Both::from_fn(|run| modules(&dumps[run].ranks[0], &models[run])).transpose()?;
        let has_modules = first_modules.as_ref().all(|modules| !modules.is_empty());
        let has_same_ranks = dumps.as_ref().map(|dump| dump.ranks.len()).are_equal();
        let is_resharded = !has_same_ranks && dumps.as_ref().all(has_all_ranks);
        let is_rebuilt = is_rebuilt(&first_modules);
        let is_by_token = has_modules && pairing.is_needed();

        let runs = Runs::new(dumps, models, pairing, is_by_token);
        let mut alignment =
            Self { runs, recipes: None, ranks: Vec::new(), is_unrelated: false, unused_layers: Vec::new() };
        let mut is_reshaped = false;
        if alignment.pairing().tokens.target.are_samples() && !is_rebuilt && given.is_none() {
            alignment.runs.find_layers()?;
            alignment.recipes = Some(Recipes { are_namesakes: true, ..Recipes::default() });
        } else if has_modules && (is_by_token || is_resharded || is_rebuilt || given.is_some()) {
            let runs = &mut alignment.runs;
            runs.find_layers()?;
            if is_rebuilt && options.golden_names.is_none() {
                let lending = infer::lending(runs)?;
                runs.is_port = lending.is_port;
                if !lending.is_empty() {
                    runs.borrow(lending.borrowed)?;
                }
            }
            let replica_sizes = runs.pairing.tokens.as_ref().map(|tokens| tokens.ranks_of(0).count());
            let has_same_shards = if is_by_token { replica_sizes.are_equal() } else { has_same_ranks };
            // A replay of some layers has fewer modules than its target, and is the same model all the same.
            let has_same_modules = first_modules.are_equal() || (options.only_confirmed && !is_rebuilt);
            let inferred = infer::infer(runs, has_same_shards && has_same_modules)?;
            let is_pipeline =
                is_resharded && (runs.stages.len() > 1 || has_stages(&runs.dumps.golden, &runs.models.golden)?);
            is_reshaped = inferred.is_needed || is_pipeline || given.is_some();
            alignment.is_unrelated = !inferred.has_agreeing_floats;
            if is_by_token || is_reshaped {
                let inferred = if options.only_confirmed { inferred.confirmed } else { inferred.mapping };
                let recipes = Recipes { given: given.unwrap_or_default(), inferred, are_namesakes: false };
                // A replay of some layers keeps the mapping of the whole model.
                if let Some(file) = options.mapping.filter(|file| !file.starts_with(&runs.dumps.golden.path)) {
                    recipes.check_given_names(runs, file)?;
                }
                alignment.recipes = Some(recipes);
            }
        }
        alignment.ranks = alignment.pair_ranks(has_same_ranks && !is_reshaped);
        if is_reshaped {
            alignment.unused_layers = rearrange::unused_layers(&alignment)?;
        }
        Ok(alignment)
    }

    fn pair_ranks(&self, are_laid_out_alike: bool) -> Vec<RankPair> {
        let Both { target, golden } = &self.runs.dumps;
        let steps_where = |rank: usize, is_paired: &dyn Fn(u64) -> bool| {
            target.ranks[rank].steps.iter().copied().filter(|&step| is_paired(step)).collect()
        };
        if self.recipes.is_none() {
            let pair = |indexes: Both<usize>| RankPair {
                target: indexes.target,
                golden: Some(indexes.golden),
                steps: steps_where(indexes.target, &|step| golden.ranks[indexes.golden].has_step(step)),
            };
            return ranks::indexes(self.dumps()).into_iter().map(pair).collect();
        }
        let has_rows = |rank: usize, step: u64| match self.runs.by_token() {
            Some(pairing) => pairing.tokens.target.rows(rank, step).is_some_and(|rows| {
                rows.rows(Unit::Token).iter().flatten().any(|&token| pairing.golden(token).is_some())
            }),
            None => golden.ranks[0].has_step(step),
        };
        let pair = |rank| RankPair {
            target: rank,
            golden: are_laid_out_alike.then_some(rank),
            steps: steps_where(rank, &|step| has_rows(rank, step)),
        };
        (0..target.ranks.len()).map(pair).collect()
    }

    pub fn dumps(&self) -> Both<&Dump> {
        self.runs.dumps.as_ref()
    }

    pub(crate) fn models(&self) -> &Both<Arc<Model>> {
        &self.runs.models
    }

    pub(crate) fn pairing(&self) -> &Pairing {
        &self.runs.pairing
    }

    /// Of one of the target's requests.
    pub(crate) fn request_name(&self, request: u32) -> &Name {
        &self.pairing().tokens.target.requests[request as usize].name
    }

    /// Of a step of the target's rank of this number.
    pub(crate) fn rows(&self, rank: u32, step: u64) -> Option<&StepRows> {
        self.runs.pairing.tokens.target.rows(self.pair_numbered(rank)?.target, step)
    }

    /// Whether rows pair by their tokens, and not by step and place.
    pub(crate) fn is_by_token(&self) -> bool {
        self.runs.by_token().is_some()
    }

    pub(crate) fn is_rearranged(&self) -> bool {
        self.recipes.is_some()
    }

    /// Whether the golden run is sharded, fused or named otherwise.
    pub(crate) fn is_reshaped(&self) -> bool {
        self.ranks.iter().any(|pair| pair.golden.is_none())
    }

    /// Every recipe that is in use.
    pub fn mapping(&self) -> Option<Mapping> {
        self.recipes.as_ref().map(Recipes::merged)
    }

    /// Where no golden rank is laid out as the target's, the first stands for the run.
    pub(crate) fn ranks_of(&self, pair: &RankPair) -> Both<&Rank> {
        Both::new(&self.runs.dumps.target.ranks[pair.target], &self.runs.dumps.golden.ranks[pair.golden.unwrap_or(0)])
    }

    /// For the target's rank of this number, if it was compared.
    pub fn ranks_numbered(&self, number: u32) -> Option<Both<&Rank>> {
        self.pair_numbered(number).map(|pair| self.ranks_of(pair))
    }

    pub(crate) fn pair_numbered(&self, number: u32) -> Option<&RankPair> {
        self.ranks.iter().find(|pair| self.ranks_of(pair).target.number() == number)
    }

    /// Steps that were given the same inputs pair as they are, with their operators and scalars, whatever comes later.
    pub(crate) fn stands_as_recorded(&self, pair: &RankPair, step: u64) -> bool {
        pair.golden.is_some()
            && !self.pairing().is_within_one_run
            && self.runs.by_token().is_none_or(|pairing| pairing.has_same_inputs(pair.target, step))
    }

    pub(crate) fn tokens_in(&self, pair: &RankPair, step: u64) -> StepTokens {
        let forks = self.runs.by_token().is_some_and(|pairing| pairing.forks_after(pair.target, step));
        StepTokens::new(self.pairing(), pair.target, step, forks || self.dumps().any(runs::follows))
    }

    pub(crate) fn plan_of(&self, pair: &RankPair, step: u64) -> Result<Plan> {
        match &self.recipes {
            Some(recipes) if !self.stands_as_recorded(pair, step) => rearrange::plan(self, recipes, pair, step),
            _ => Ok(Plan::as_recorded(self.ranks_of(pair), self.models(), step, self.tokens_in(pair, step))?),
        }
    }

    /// For a step of the target's rank of this number.
    pub fn plan(&self, rank: u32, step: u64) -> Result<Plan> {
        let pair = self.pair_numbered(rank).filter(|pair| pair.steps.binary_search(&step).is_ok());
        let absent =
            || crate::base::Error::Request(format!("there is no step {step} of rank {rank} in {}", Run::Target));
        self.plan_of(pair.ok_or_else(absent)?, step)
    }
}
