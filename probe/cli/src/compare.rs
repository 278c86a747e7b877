//! `probe compare`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use probe_compare::align::mapping_file::{self, Authorship};
use probe_compare::base::precision::Precision;
use probe_compare::base::words;
use probe_compare::explain::{NoteKind, coverage_sentence};
use probe_compare::judge::{Threshold, Verdict};
use probe_compare::remote::{self, Cluster};
use probe_compare::report::{self, Report};
use probe_compare::{Both, Comparison, Options, export, import};
use probe_core::dump::Dump;
use probe_viewer::Site;

use crate::terminal::{self, BAD, GOOD, PLAIN, Page, UNSURE, header};
use crate::{Console, Exit, files, msprobe, ray};

const MOST_FAULTS: usize = 10;
const BAR_WIDTH: f64 = 20.0;

/// Name the first op where the target run diverges from the golden run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  probe compare npu gpu --html report.html")]
pub struct Arguments {
    /// The dump under suspicion, such as the NPU's
    target: Option<PathBuf>,
    /// The dump that is trusted, such as the GPU's
    golden: Option<PathBuf>,
    /// Measure on the nodes of this Ray cluster, where the ranks are: HOST:PORT, or auto
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    results: Results,
    #[command(flatten)]
    msprobe: msprobe::Flags,
}

/// The files that `compare` and `replay` can write.
#[derive(clap::Args)]
pub(crate) struct Results {
    #[command(flatten)]
    pub reports: files::Reports,
    /// Write every pair of values, with its metrics, as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write the mapping that was used, to read or to edit
    #[arg(long, value_name = "FILE")]
    write_mapping: Option<PathBuf>,
    /// Write a new folder with the faulty op's tensors, and a script that runs it
    #[arg(long, value_name = "DIR", conflicts_with = "redact")]
    reproducer: Option<PathBuf>,
}

/// The flags that `compare` and `view` share.
#[derive(clap::Args)]
pub(crate) struct Judging {
    /// The coarsest precision that either run computes in, where the dumps cannot tell:
    /// fp64, fp32, tf32, hf32, fp16, bf16, int8, fp8 or int4
    #[arg(long)]
    precision: Option<Precision>,
    /// A second healthy run, to learn how much healthy runs differ
    #[arg(long, value_name = "GOLDEN2")]
    noise: Option<PathBuf>,
    /// Judge these ops by a fixed relative L2 error instead, as in '*.mlp=2%'; 'inf' ignores them. May be repeated
    #[arg(long, value_name = "[PATTERN=]LIMIT")]
    threshold: Vec<Threshold>,
    /// Only these steps of the target, as in 0,4-6
    #[arg(long, value_delimiter = ',', value_parser = crate::selection::range)]
    pub step: Vec<(u64, u64)>,
    /// A YAML file that says which golden values a target's value is compared with. It wins over what is inferred
    #[arg(long, value_name = "FILE")]
    mapping: Option<PathBuf>,
    /// A further engine of the target that was recorded by itself, such as its decode engine. May be repeated
    #[arg(long, value_name = "DUMP")]
    engine: Vec<PathBuf>,
    /// Stop soon after the first divergence
    #[arg(long)]
    first: bool,
    /// Take the first bit that differs for a divergence. With one dump, compare its requests that have the same prompt
    #[arg(long)]
    pub exact: bool,
    /// Take a larger mean KL of the output, in nats, for a divergence
    #[arg(long, value_name = "LIMIT", value_parser = kl_limit)]
    max_kl: Option<f64>,
}

fn kl_limit(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&limit| limit >= 0.0).ok_or("expected a number from 0, such as 0.01")
}

impl Judging {
    /// As they would be typed again.
    pub fn words(&self) -> Vec<String> {
        let file =
            |flag: &str, path: &Option<PathBuf>| path.as_ref().map(|path| format!("--{flag}={}", path.display()));
        let single = [
            self.precision.map(|precision| format!("--precision={precision}")),
            file("noise", &self.noise),
            file("mapping", &self.mapping),
            self.first.then(|| "--first".into()),
            self.exact.then(|| "--exact".into()),
            self.max_kl.map(|limit| format!("--max-kl={limit}")),
        ];
        let thresholds = self.threshold.iter().map(|it| format!("--threshold={}={}", it.pattern(), it.limit));
        let steps = self.step.iter().map(|(first, last)| format!("--step={first}-{last}"));
        let engines = self.engine.iter().map(|path| format!("--engine={}", path.display()));
        single.into_iter().flatten().chain(thresholds).chain(steps).chain(engines).collect()
    }

    pub fn inputs(&self) -> Vec<&Path> {
        [&self.noise, &self.mapping].into_iter().flatten().chain(&self.engine).map(PathBuf::as_path).collect()
    }

    pub fn compare(self, mut dumps: Both<Dump>, options: Options) -> Result<Comparison> {
        // The comparison redacts all of the target's ranks itself.
        probe_compare::add_engines(&mut dumps.target, &self.engine, false)?;
        let options = Options {
            precision: self.precision,
            thresholds: self.threshold,
            noise: self.noise,
            steps: self.step,
            stops_at_first: self.first,
            is_exact: self.exact,
            max_kl: self.max_kl,
            mapping: self.mapping.or(options.mapping),
            ..options
        };
        Ok(terminal::with_progress("comparing", |progress| probe_compare::compare(dumps, &options, progress))?)
    }
}

pub fn run(
    Arguments { target, golden, ray, judging, results, msprobe }: Arguments,
    python: Option<OsString>,
    console: Console<'_>,
) -> Result<Exit> {
    let golden = if judging.exact { golden.or(target.clone()) } else { golden };
    let paths = msprobe.paths(target, golden)?;
    results.check(&[vec![paths.target.as_path(), &paths.golden], judging.inputs(), msprobe.inputs()].concat())?;
    let mut options = Options { renames: msprobe.mappings.renames()?, ..results.options() };
    options.keeps_every_step |= msprobe.has_output();
    let dumps = open(&paths, ray.as_deref(), python)?;
    let flags = [judging.words(), msprobe.mappings.words(), ray.iter().map(|it| format!("--ray={it}")).collect()];
    let comparison = judging.compare(dumps, options)?;
    console.show(&page(&comparison.report), &comparison.report)?;
    msprobe.write_results(&comparison)?;
    results.write(comparison, None, Some(flags.concat()))
}

impl Arguments {
    /// It keeps all that an HTML report needs, and prints nothing.
    pub(crate) fn comparison_for_a_report(self) -> Result<Comparison> {
        let dumps = open(&self.msprobe.paths(self.target, self.golden)?, None, None)?;
        self.judging.compare(dumps, Options { keeps_every_step: true, ..self.results.options() })
    }
}

/// `ray` is the address of a cluster whose nodes hold them.
pub fn open(paths: &Both<PathBuf>, ray: Option<&str>, python: Option<OsString>) -> Result<Both<Dump>> {
    match ray {
        Some(address) => open_on_cluster(&ray::connect(address, &python.unwrap_or("python3".into()))?, paths),
        None => Ok(paths.as_ref().map(|path| import::open(path)).transpose()?),
    }
}

fn open_on_cluster(cluster: &Arc<dyn Cluster>, paths: &Both<PathBuf>) -> Result<Both<Dump>> {
    let dumps = paths.as_ref().map(|path| remote::open(cluster, path)).transpose()?;
    let apart = remote::ranks_apart(dumps.as_ref());
    if !apart.is_empty() {
        let ranks = words::numbered("rank", &apart);
        probe_core::recorder::say(&format!(
            "no node has both sides of {ranks}, so those tensors are fetched, which is slow"
        ));
    }
    Ok(dumps)
}

impl Results {
    pub fn options(&self) -> Options {
        let keeps_every_step = self.csv.is_some() || self.reports.html.is_some();
        Options { redact: self.reports.redact, keeps_every_step, ..Options::default() }
    }

    pub fn check(&self, inputs: &[&Path]) -> Result<()> {
        files::check(&[&self.reports.json, &self.reports.html, &self.csv, &self.write_mapping], inputs)?;
        // A mapping that a user wrote from scratch lacks our first line.
        if let Some(path) = &self.write_mapping
            && path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && mapping_file::authorship(path) != Authorship::Written
        {
            bail!("{}: it may be a mapping that was edited, and will not be overwritten", path.display());
        }
        Ok(())
    }

    /// `model` is where a reproducer can load its module from. `flags` make `probe view` give the same verdict;
    /// there are none if the golden run is not kept.
    pub fn write(&self, comparison: Comparison, model: Option<&str>, flags: Option<Vec<String>>) -> Result<Exit> {
        files::write_json(self.reports.json.as_ref(), &comparison.report)?;
        files::write(self.csv.as_ref(), |out| Ok(report::csv::write(&comparison, out)??))?;
        let mapping = comparison.alignment.mapping().unwrap_or_default();
        files::write(self.write_mapping.as_ref(), |out| Ok(out.write_all(mapping.to_yaml().as_bytes())?))?;
        let exit = Exit::from(comparison.report.verdict);
        let reproduced = match (&self.reproducer, exit) {
            (Some(folder), Exit::Finding) => export::reproducer(&comparison, model, folder),
            _ => Ok(()),
        };
        if let Some(path) = &self.reports.html {
            files::write_html(path, &Site::of_comparison(comparison, self.reports.redact).with_view_flags(flags))?;
        }
        Ok(reproduced.map(|()| exit)?)
    }
}

pub(crate) fn style_of(verdict: Verdict) -> anstyle::Style {
    match verdict {
        Verdict::Match => GOOD,
        Verdict::Diverged => BAD,
        Verdict::Inconclusive => UNSURE,
    }
}

pub(crate) fn page(report: &Report) -> Page {
    let mut page = Page::default();
    page.verdict(style_of(report.verdict), &report.summary);
    let notes = |kinds: &'static [NoteKind]| report.notes.iter().filter(|note| kinds.contains(&note.kind));
    notes(&[NoteKind::Caution]).for_each(|note| page.line(&note.text));
    page.gap();
    if let Some(divergence) = report.first_divergence.as_ref().filter(|divergence| !divergence.context.is_empty()) {
        page.labelled(&divergence.evidence);
        page.gap();
        let rows = divergence.context.iter().map(|line| {
            let (style, mark) = if line.is_culprit { (BAD, '>') } else { (PLAIN, ' ') };
            let cells = [
                format!("{mark} {}", line.op),
                line.slot.to_string(),
                line.error.clone(),
                line.explained.clone(),
                line.status.clone(),
            ];
            (style, cells.into())
        });
        page.table([header(&["  op", "slot", "error", "explained", "status"])].into_iter().chain(rows));
        page.gap();
    }
    if report.faults.len() > 1 {
        page.line(&format!("There are {} independent faults, the worst first:", report.faults.len()));
        report.faults.iter().take(MOST_FAULTS).for_each(|fault| page.line(&format!("  {}", fault.line())));
        page.gap();
    }
    harm(&mut page, report);
    if !report.doubts.is_empty() {
        notes(&[NoteKind::Doubt]).for_each(|note| page.line(&note.text));
        page.labelled(
            &report.ways_to_settle_doubts().into_iter().map(|next| ("to settle it", next.text)).collect::<Vec<_>>(),
        );
        page.gap();
    }
    page.line(&coverage_sentence(&report.coverage));
    notes(&[NoteKind::Remark]).for_each(|note| page.line(&note.text));
    if notes(&[NoteKind::LiningUp]).next().is_some() {
        page.line("The runs' values were paired by a mapping; --html shows it, and what has no counterpart.");
    } else {
        notes(&[NoteKind::NotComparable]).for_each(|note| page.line(&note.text));
    }
    report::settings_sentence(&report.differing_settings).iter().for_each(|sentence| page.line(sentence));
    page
}

fn harm(page: &mut Page, report: &Report) {
    let Some(sentence) = report.harm_sentence(MOST_FAULTS) else { return };
    page.line(&sentence);
    let rows = report.harm.iter().take(MOST_FAULTS).map(|harm| {
        let bar = "#".repeat((BAR_WIDTH * (harm.kl / report.harm[0].kl).min(1.0)).ceil() as usize);
        (PLAIN, vec![harm.module.clone(), words::share(harm.error), words::rounded(harm.kl), bar])
    });
    page.table([header(&["module", "own error", "KL", ""])].into_iter().chain(rows));
    page.gap();
}
