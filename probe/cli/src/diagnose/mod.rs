//! `probe diagnose`. It goes from the cheap to the costly, and stops when it knows.

mod alone;
mod answers;
mod cause;
mod cleanup;
mod disk;
mod journal;
mod live;
mod outcome;
mod pair;
mod place;
mod process;
mod recording;
mod runner;
mod secrets;
mod side;

pub(crate) use disk::size_of;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use probe_answers::prompts::{self, Group};
use probe_answers::server::Settings;
use probe_compare::base::precision::Precision;
use probe_compare::report::Divergence;
use probe_compare::report::diagnosis::Stage;
use probe_compare::{Both, Run};

use crate::{Exit, files};
use journal::Journal;
use runner::Running;
use secrets::Secrets;
use side::Side;

const LARGEST_DEFAULT_BUDGET: u64 = 100_000_000_000;
/// The target and the golden run take one share each, and a replay in float32 up to two.
const SHARES_OF_THE_BUDGET: u64 = 4;
const HOW_TO_RECORD: &str = "give the command that starts it, with precision-probe installed in its Python; or start it under \
    `probe run --off`, and name its folder with --target-dump or --golden-dump";
/// What a bug report says of each side.
const VERSIONS: [&str; 11] = [
    "engine",
    "model",
    "devices",
    "vllm",
    "vllm_ascend",
    "sglang",
    "llama.cpp",
    "ggml",
    "transformers",
    "torch",
    "torch_npu",
];

/// Go from answers that got worse to their cause, in one command
#[derive(clap::Args)]
#[command(
    after_help = "A server's key is read from PROBE_TARGET_KEY or PROBE_GOLDEN_KEY, or from its command.\n\nExamples:
  probe diagnose --target 'vllm serve M --kv-cache-dtype fp8' --golden 'vllm serve M'
  probe diagnose --target 'python port.py' --golden 'python original.py'
  probe diagnose --target 'vllm serve M'
  probe diagnose --target http://npu:8000 --golden http://gpu:8000"
)]
pub struct Arguments {
    /// What is under suspicion: a command, a server's address or a dump
    #[arg(long)]
    target: String,
    /// What is trusted, in the same forms [default: a replay on this CPU]
    #[arg(long)]
    golden: Option<String>,
    /// Send servers these prompts: one on each line, or JSON lines [default: probe's own]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// The length of the longest of probe's own prompts, if the servers take that many tokens
    #[arg(long, value_name = "TOKENS", default_value_t = 4400, conflicts_with = "prompts", value_parser = longest)]
    longest: usize,
    /// Stop after this stage: settings, answers, place or cause
    #[arg(long, value_name = "STAGE", default_value = "cause")]
    until: Stage,
    /// The folder for the dumps, the logs and the reports
    #[arg(long, value_name = "DIR", default_value = "probe-diagnosis")]
    dump_path: PathBuf,
    /// The budget of disk, as in 20GB [default: half of what is free, up to 100GB]
    #[arg(long, value_name = "SIZE", value_parser = crate::run::size)]
    max_bytes: Option<u64>,
    /// The checkpoint for a replay [default: the one that a run names, if this machine has it]
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: Option<String>,
    /// Which of a server's models or adapters is asked [default: the first that it lists]
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,
    /// The coarsest precision that either side computes in, where it does not tell: int8, fp8, int4, bf16, …
    #[arg(long)]
    precision: Option<Precision>,
    /// The commands start servers on this port. Commands of vLLM, SGLang and llama.cpp need none
    #[arg(long)]
    port: Option<u16>,
    /// The folder of a target that runs under `probe run --off` on another machine
    #[arg(long, value_name = "DIR")]
    target_dump: Option<PathBuf>,
    /// The same for the golden server
    #[arg(long, value_name = "DIR", requires = "golden")]
    golden_dump: Option<PathBuf>,
    /// How long a server may take to start or to answer, and a program may be silent [default: 1800; 600 for an answer]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    timeout: Option<u64>,
    /// The Python for a replay [default: the one that probe is installed in, or python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
    #[command(flatten)]
    reports: files::Reports,
}

fn longest(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|tokens| (200..=2_000_000).contains(tokens)).ok_or("expected a number from 200 to 2000000")
}

/// Each stage adds its methods in a file of its own.
struct Diagnosis {
    options: Arguments,
    target: Side,
    golden: Option<Side>,
    prompts: Option<Vec<Group>>,
    /// The interpreter that the command is installed in.
    python: Option<OsString>,
    folder: PathBuf,
    budget: u64,
    journal: Journal,
    running: Option<Running>,
    /// The dumps that are worth keeping.
    recorded: Vec<PathBuf>,
    /// Sentences that belong under the verdict, whatever it is.
    cautions: Vec<String>,
    /// A line for each side, for the bug report.
    versions: Vec<String>,
    failure_of_the_target: Option<String>,
    /// The operator at fault, inside the module that the verdict names.
    operator: Option<Divergence>,
}

fn words<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    words.into_iter().map(String::from).collect()
}

pub fn run(arguments: Arguments, python: Option<OsString>) -> Result<Exit> {
    let diagnosis = Diagnosis::new(arguments, python)?;
    cleanup::watch_for_signals()?;
    let folder = diagnosis.folder.clone();
    let exit = diagnosis.conclude();
    cleanup::give_way_to_a_signal();
    // This removes only an empty folder, as a server that cannot be reached leaves it.
    let _ = std::fs::remove_dir(folder);
    exit
}

fn side_of(text: &str, dump: Option<&PathBuf>, port: Option<u16>) -> Result<Side> {
    match Side::parse(text, port)? {
        Side::Address { url, .. } => {
            let holds_a_run = |dump: &&PathBuf| dump.join(probe_core::format::folder::RUN_FILE).is_file();
            if let Some(dump) = dump.filter(|dump| !holds_a_run(dump)) {
                bail!("{}: no run records here", dump.display());
            }
            Ok(Side::Address { dump: dump.cloned().or_else(|| live::dump_behind(&url)), url })
        }
        _ if dump.is_some() => bail!("only an address has a dump to be named"),
        Side::Dump(path) => Ok(probe_compare::import::open(&path).map(|_| Side::Dump(path))?),
        side => Ok(side),
    }
}

impl Diagnosis {
    /// Whatever is wrong with the arguments is found here, before anything is started.
    fn new(options: Arguments, python: Option<OsString>) -> Result<Self> {
        let target = side_of(&options.target, options.target_dump.as_ref(), options.port).context("--target")?;
        let golden = options.golden.as_ref().map(|text| side_of(text, options.golden_dump.as_ref(), options.port));
        let golden = golden.transpose().context("--golden")?;
        let sides = || [Some(&target), golden.as_ref()].into_iter().flatten();
        ensure!(
            options.prompts.is_none() || sides().all(Side::is_server),
            "--prompts is for servers; a program or a dump has prompts of its own"
        );
        ensure!(
            options.until >= Stage::Place || sides().all(Side::is_server),
            "--until {} is for servers; a program shows its settings when it is recorded",
            options.until
        );
        let prompts = options.prompts.as_deref().map(prompts::file::groups).transpose()?;
        let dumps = sides().filter_map(|side| if let Side::Dump(path) = side { Some(path) } else { None });
        let inputs: Vec<&Path> = dumps.chain(&options.prompts).map(PathBuf::as_path).collect();
        files::check(&[&options.reports.json, &options.reports.html], &inputs)?;
        // A signal leaves no time for this, and an earlier verdict must not be taken for this one.
        options.reports.json.iter().for_each(|path| files::retract(path));

        let folder = disk::new_folder(&options.dump_path)?;
        let free = disk::free_bytes(&folder)?;
        let budget = options.max_bytes.unwrap_or((free / 2).min(LARGEST_DEFAULT_BUDGET)).min(free);
        let journal = Journal::new(Secrets::gather(
            [Some(&options.target), options.golden.as_ref()].into_iter().flatten().map(String::as_str),
        ));
        let (running, failure_of_the_target, operator) = (None, None, None);
        let (recorded, cautions, versions) = Default::default();
        Ok(Self {
            options,
            target,
            golden,
            prompts,
            python,
            folder,
            budget,
            journal,
            running,
            recorded,
            cautions,
            versions,
            failure_of_the_target,
            operator,
        })
    }

    fn conclude(mut self) -> Result<Exit> {
        let (mut outcome, answers) = match self.golden.is_some() {
            true => self.with_a_golden_side()?,
            false => (self.alone()?, None),
        };
        if let Some(failure) = self.failure_of_the_target.take() {
            let report = outcome.report();
            if report.verdict == probe_compare::judge::Verdict::Match {
                report.verdict = probe_compare::judge::Verdict::Inconclusive;
                report.summary = format!("inconclusive because {failure}; what was compared agrees.");
            } else {
                self.cautions.push(probe_compare::base::words::sentence(&failure));
            }
        }
        self.finish(outcome, answers)
    }

    /// The golden side is asked for only where there is one.
    fn side(&self, run: Run) -> &Side {
        Both::new(&self.target, self.golden.as_ref().unwrap_or(&self.target))[run]
    }

    fn new_path(&self, name: &str) -> PathBuf {
        disk::numbered(&self.folder.join(name)).find(|path| !path.exists()).unwrap_or_default()
    }

    fn bytes_for_a_dump(&self) -> u64 {
        let left = self.budget.saturating_sub(disk::size_of(&self.folder));
        (self.budget / SHARES_OF_THE_BUDGET).min(left).max(crate::run::SMALLEST_SIZE)
    }

    fn note_versions(&mut self, run: Run, settings: &Settings) {
        let listed: Vec<String> =
            VERSIONS.iter().filter_map(|&name| Some(format!("{name} {}", settings.get(name)?))).collect();
        let start = format!("{} has ", runner::name_of(run));
        self.versions.retain(|line| !line.starts_with(&start));
        self.versions.extend((!listed.is_empty()).then(|| start + &listed.join(", ")));
    }
}
