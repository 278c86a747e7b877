//! Takes two dumps through every stage of a comparison.

mod golden;
mod schedule;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use probe_core::dump::{Dump, Rank};
use rayon::prelude::*;

use crate::align::{self, Alignment, RankPair};
use crate::base::precision::Precision;
use crate::base::{Both, Error, Progress, Result, Run};
use crate::explain::Note;
use crate::import::Renames;
use crate::judge::{self, Archive, JudgedRank, Noise, RankJudge, Settings, Shown, Threshold};
use crate::measure::step::MeasuredStep;
use crate::measure::{forks, sampler};
use crate::remote::OnTheirNodes;
use crate::report::{Comparison, Report};
use crate::semantics::borrowed::Borrowed;
use crate::semantics::listing::Lister;
use crate::semantics::{alarms, engines, findings, keys, runs};
use crate::{import, replay};
pub use golden::Golden;
use schedule::Schedule;

/// With `--first`, this many steps are measured before the first look at them, and then twice as many each time.
const FIRST_STRETCH: usize = 4;
/// The nodes of a cluster send back this many steps at a time, over all ranks.
const STEPS_FROM_NODES: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub precision: Option<Precision>,
    pub thresholds: Vec<Threshold>,
    /// A second healthy run.
    pub noise: Option<PathBuf>,
    /// Leaves tensor values, prompts and token ids out of the report.
    pub redact: bool,
    pub renames: Renames,
    /// A file of recipes, which win over those that are inferred.
    pub mapping: Option<PathBuf>,
    /// Inclusive ranges of the target's steps; empty for all.
    pub steps: Vec<(u64, u64)>,
    /// Measures no further than it takes to be sure of the first divergence.
    pub stops_at_first: bool,
    /// The first bit that differs is a divergence. With one dump on both sides, its requests are compared.
    pub is_exact: bool,
    /// A larger mean KL is a divergence.
    pub max_kl: Option<f64>,
    /// For the outputs that show every pair. Otherwise most steps are let go once they are judged.
    pub keeps_every_step: bool,
}

/// Lines the runs up, measures how they differ, judges that, and puts it into words.
pub fn compare(dumps: Both<Dump>, options: &Options, progress: Progress<'_>) -> Result<Comparison> {
    compare_with(dumps, options, progress, &OnTheirNodes)
}

fn compare_with(
    mut dumps: Both<Dump>,
    options: &Options,
    progress: Progress<'_>,
    lister: &dyn Lister,
) -> Result<Comparison> {
    import::meet_checkpoint(&mut dumps)?;
    let idle_lines = options.renames.idle_lines(dumps.as_ref())?;
    let golden_names = Borrowed { paths: options.renames.apply(&mut dumps)?, ..Borrowed::default() };
    if options.redact {
        Run::BOTH.into_iter().for_each(|run| keys::hide(&mut dumps[run]));
    }
    replay::check_pair(dumps.as_ref())?;
    if options.max_kl.is_some() && runs::is_replay(&dumps.golden) {
        return Err(Error::Request("--max-kl needs a golden run; a replay goes on from the target's values".into()));
    }
    let settings = Settings {
        precision: options.precision,
        thresholds: options.thresholds.clone(),
        noise: options.noise.as_ref().map(|path| learn_noise(path, &dumps, options.redact, progress)).transpose()?,
        quantisation: findings::quantisation(&dumps.golden)?,
        attention: findings::Findings::beside(&dumps.golden)?.roundings_of_attention(),
        is_exact: options.is_exact,
        max_kl: options.max_kl,
    };
    let mapping = options.mapping.clone().or_else(|| replay::mapping_file(&dumps.golden));
    let how = align::Options {
        mapping: mapping.as_deref(),
        steps: &options.steps,
        only_confirmed: false,
        golden_names: (!options.renames.is_empty()).then_some(&golden_names),
        within_one_run: options.is_exact && dumps.target.path == dumps.golden.path,
    };
    let alignment = Alignment::new(dumps, how, lister)?;

    let ranks = judge_ranks(&alignment, &settings, options, progress)?;
    replay::check_model_and_inputs(alignment.dumps(), &ranks, &settings)?;
    let last_step = judge::last_step(&ranks);
    let sampler = sampler::first_fault(&alignment, last_step)?;
    let objections = alarms::objections(alignment.dumps(), &alignment.pairing().tokens)?;
    let ruling = judge::rule(&alignment, &ranks, forks::find(&alignment)?, sampler, &objections, &settings);
    if options.max_kl.is_some()
        && ruling.cause.is_none()
        && ruling.impact.as_ref().is_none_or(|it| it.kl_mean.is_none())
    {
        let Both { target, golden } = alignment.dumps().map(|dump| dump.path.display());
        return Err(Error::Request(format!(
            "--max-kl needs logits, and {target} and {golden} hold none for the same tokens"
        )));
    }
    let mut report = Report::new(&alignment, &ranks, ruling, &settings, options.redact)?;
    report.notes.splice(..0, Note::of_idle_mapping_lines(&idle_lines));
    Ok(Comparison { alignment, ranks, report })
}

fn judge_ranks(
    alignment: &Alignment,
    settings: &Settings,
    options: &Options,
    progress: Progress<'_>,
) -> Result<Vec<JudgedRank>> {
    let schedule = Schedule::new(alignment, progress);
    let is_replay = runs::is_replay(alignment.dumps().golden);
    let archive = options.keeps_every_step.then(Archive::new).transpose()?.map(Arc::new);
    let begin = |pair: &RankPair| {
        let ranks = alignment.ranks_of(pair);
        // In a pipeline only the first stage has the embedding.
        let is_later_stage = ranks.target.tables.is_empty() && !alignment.dumps().target.ranks[0].tables.is_empty();
        let mut rank = JudgedRank::new(ranks.target.number(), schedule.measure_weights(pair)?, archive.clone());
        rank.starts_unseen = is_later_stage || ranks.any(|rank| rank.manifest.leaves_modules_out());
        rank.is_replay = is_replay;
        Ok(RankJudge::new(ranks, rank, settings))
    };

    // A rank that is being judged holds a few steps, so ranks take turns unless all must go on side by side.
    let (steps, is_remote) = (schedule.steps(), schedule.is_remote());
    let at_once = if options.stops_at_first || is_remote { usize::MAX } else { rayon::current_num_threads() };
    let (mut judged, mut shown) = (Vec::new(), Shown::default());
    for pairs in alignment.ranks.chunks(at_once) {
        let mut judges = pairs.par_iter().map(begin).collect::<Result<Vec<_>>>()?;
        let mut done = 0;
        while done < steps.len() && !(options.stops_at_first && judges.iter().any(RankJudge::has_finding)) {
            let mut stretch = if is_remote { STEPS_FROM_NODES.div_ceil(pairs.len()) } else { steps.len() };
            if options.stops_at_first {
                stretch = stretch.min(done.max(FIRST_STRETCH));
            }
            let end = (done + stretch).min(steps.len());
            schedule.measure_steps(pairs, &steps[done..end], &mut judges, RankJudge::add)?;
            done = end;
        }
        for mut rank in judges.into_par_iter().map(RankJudge::finish).collect::<Result<Vec<_>>>()? {
            rank.forget_repeats(&mut shown);
            judged.push(rank);
        }
    }
    Ok(judged)
}

/// For one dump that is read by itself. `compare` redacts its own.
pub fn open(path: &Path, redact: bool) -> Result<Dump> {
    let mut dump = import::open(path)?;
    if redact {
        keys::hide(&mut dump);
    }
    Ok(dump)
}

/// Adds the dumps of further engines that served the same requests, such as a decode engine's to a prefill engine's.
pub fn add_engines(dump: &mut Dump, paths: &[PathBuf], redact: bool) -> Result<()> {
    for path in paths {
        let other = open(path, redact)?;
        let is_known = |rank: &Rank| rank.manifest.run == other.ranks[0].manifest.run;
        if dump.ranks.iter().any(is_known) {
            return Err(Error::Request(format!("{}: it is a part of {} already", path.display(), dump.path.display())));
        }
        if let Some(rank) = other.missing_ranks().first() {
            return Err(Error::Request(format!("{}: it lacks rank {rank}", path.display())));
        }
        engines::join(dump, other);
    }
    Ok(())
}

/// How a second healthy run differs from the golden one.
fn learn_noise(path: &Path, dumps: &Both<Dump>, redact: bool, progress: Progress<'_>) -> Result<Noise> {
    let second = open(path, redact)?;
    if second.is_same_run(&dumps.target) {
        return Err(Error::Request(format!(
            "{}: it is the target's own run, and would excuse anything",
            path.display()
        )));
    }
    let alignment = Alignment::new(Both::new(second, dumps.golden.clone()), align::Options::default(), &OnTheirNodes)?;
    let schedule = Schedule::new(&alignment, progress);
    let (mut noise, steps) = (Noise::of_run(path.to_owned()), schedule.steps());
    for pair in alignment.ranks.chunks(1) {
        let mut learning = [(&mut noise, true)];
        schedule.measure_steps(pair, &steps, &mut learning, |(noise, is_alike), step: MeasuredStep| {
            *is_alike = *is_alike && noise.add(&step);
            Ok(())
        })?;
    }
    if noise.is_empty() {
        let (noise, golden) = (path.display(), dumps.golden.path.display());
        return Err(Error::Request(format!("{noise}: it shares no tensor with {golden} to tell the noise by")));
    }
    Ok(noise)
}
