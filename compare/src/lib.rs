//! Reads dumps and says what is wrong: align, measure, judge, and explain as a report of plain data.
//!
//! These modules serve the other crates of this workspace and are not a stable interface.

pub mod align;
pub mod check;
pub mod export;
pub mod import;
pub mod inspect;
pub mod judge;
pub mod measure;
pub mod node;
mod operators;
pub mod pattern;
pub mod place;
pub mod precision;
pub mod preflight;
pub mod remote;
pub mod replay;
pub mod report;
mod saturation;
pub mod select;
mod symptom;
pub mod text_file;
pub mod trace;
pub mod words;

use std::path::PathBuf;

use probe_core::dump::Dump;
use rayon::prelude::*;

use judge::{JudgedStep, Noise, Settings, Threshold};
use measure::{MeasuredRank, Progress};
use precision::Precision;
use report::Report;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Dump(#[from] probe_core::error::Error),
    /// The dumps are sound, but cannot answer what was asked.
    #[error("{0}")]
    Request(String),
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub precision: Option<Precision>,
    pub thresholds: Vec<Threshold>,
    /// A second healthy run.
    pub noise: Option<PathBuf>,
    /// Leaves tensor values, prompts and token ids out of the report.
    pub redact: bool,
    pub renames: align::renames::Renames,
    /// A file of recipes, which win over those that are inferred.
    pub mapping: Option<PathBuf>,
    /// Inclusive ranges of the target's steps; empty for all.
    pub steps: Vec<(u64, u64)>,
    /// Measures no further than it takes to be sure of the first divergence.
    pub stops_at_first: bool,
}

/// A report, and every measurement and assessment behind it.
pub struct Comparison {
    /// The target, and the golden run as it was arranged to line up with it.
    pub dumps: [Dump; 2],
    pub alignment: align::Alignment,
    pub report: Report,
    pub ranks: Vec<JudgedRank>,
}

pub struct JudgedRank {
    pub measured: MeasuredRank,
    /// One for each measured step.
    pub judged: Vec<JudgedStep>,
}

pub fn compare([target, golden]: [Dump; 2], options: &Options, progress: Progress<'_>) -> Result<Comparison> {
    let golden = align::rename(&target, golden, &options.renames)?;
    let mut settings = Settings { precision: options.precision, thresholds: options.thresholds.clone(), noise: None };
    if let Some(path) = &options.noise {
        let second = import::open(path)?;
        if second.is_same_run(&target) {
            return Err(Error::Request(format!(
                "{}: it is the target's own run, and would excuse anything",
                path.display()
            )));
        }
        let ([second, arranged], _) = align::arrange([second, golden.clone()], align::Wishes::default())?;
        let noise = Noise::new(&measure::measure([&second, &arranged], progress, None)?);
        if noise.is_empty() {
            let (noise, golden) = (path.display(), golden.path.display());
            return Err(Error::Request(format!("{noise}: it shares no tensor with {golden} to tell the noise by")));
        }
        settings.noise = Some(noise);
    }
    let mapping = options.mapping.clone().or_else(|| replay::mapping_file(&golden));
    replay::check_pair(&target, &golden)?;
    let wishes = align::Wishes { given: mapping.as_deref(), steps: &options.steps, only_confirmed: false };
    let (dumps, mut alignment) = align::arrange([target, golden], wishes)?;
    let [target, golden] = &dumps;
    let suffices = |ranks: &[MeasuredRank]| ranks.iter().any(|rank| judge::has_sure_finding(rank, &settings));
    let measured = measure::measure([target, golden], progress, options.stops_at_first.then_some(&suffices))?;
    if measured.iter().any(|rank| rank.steps.len() < rank.step_count) {
        let last = measured.iter().filter_map(|rank| rank.steps.last()).map(|step| step.step).max().unwrap_or(0);
        alignment.doubts.push(format!("the steps after {last} were not compared, as --first asks"));
    }
    let judge_rank = |measured| JudgedRank { judged: judge::judge(&measured, &settings), measured };
    let ranks: Vec<_> = measured.into_par_iter().map(judge_rank).collect();
    replay::check_model_and_inputs(&dumps, &ranks, &settings)?;
    Ok(Comparison {
        report: report::build([target, golden], &ranks, &alignment, &settings, options.redact)?,
        ranks,
        alignment,
        dumps,
    })
}
