//! `probe run`. The options travel as environment variables, which the package reads when Python starts.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use probe_compare::base::losses;
use probe_compare::base::words::{counted, numbered, sentence, shell_word};
use probe_compare::semantics::runs;
use probe_core::dump::{Dump, Ending};
use probe_core::format::folder::{self, IfExists};
use probe_core::recorder::say;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::diagnose::size_of;
use crate::launch::{self, Launched};
use crate::llama_cpp::{self, Use};
use crate::selection::range;

/// Workers may still be writing when the program that started them has ended.
const WORKERS_WAIT: Duration = Duration::from_secs(10);
pub(crate) const SMALLEST_SIZE: u64 = 1 << 16;

/// Record an unmodified program, and its worker processes, into one dump
// Each field that is serialised becomes the variable `PROBE_<FIELD>`, so it has the name of the package's option.
#[derive(clap::Args, Serialize)]
#[command(
    after_help = "It exits as the program does.\n\nExamples:\n  probe run --dump-path npu -- python generate.py\n  probe run --dump-path npu --off -- vllm serve MODEL"
)]
pub struct Arguments {
    /// The dump's folder
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    dump_path: PathBuf,
    /// A config.json, ours or msprobe's. Flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// Keep every element, or summaries [default: tensor]
    #[arg(long, value_parser = ["tensor", "statistics"])]
    task: Option<String>,
    /// Record modules, operators or both [default: L0]
    #[arg(long, value_parser = ["L0", "L1", "mix"], ignore_case = true)]
    level: Option<String>,
    /// Of a prompt of over 1,024 tokens, keep some rows whole and sketch the others, or keep all [default: some]
    #[arg(long, value_parser = ["some", "all"])]
    rows: Option<String>,
    /// Only these steps, as in 0,4-6
    #[arg(long, value_delimiter = ',', value_parser = range_as_text)]
    step: Vec<String>,
    /// Only these ranks
    #[arg(long, value_delimiter = ',', value_parser = range_as_text)]
    rank: Vec<String>,
    /// Only these modules and what runs inside them, as in 'layers.7,*.mlp'
    #[arg(long, value_delimiter = ',', value_name = "PATTERNS")]
    modules: Vec<String>,
    /// Only the steps that serve a request whose id holds this text
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// Attach, and record nothing until `probe control DIR on`
    #[arg(long)]
    #[serde(skip)]
    off: bool,
    /// Stop recording when the dump has this size, as in 20GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_bytes: Option<u64>,
    /// The most memory for records that wait for the disk [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    queue_bytes: Option<u64>,
    /// The memory taken on each device, into which tensors are copied [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    arena_bytes: Option<u64>,
    /// Of each layer, record only its result and nothing from inside it
    #[arg(long)]
    layers_only: bool,
    /// With the queue full, keep less or wait [default: drop]
    #[arg(long, value_parser = ["drop", "block"])]
    on_full: Option<String>,
    /// Hold this many steps in memory, and write them only when something fails
    #[arg(long, value_name = "STEPS")]
    keep_last: Option<std::num::NonZeroU64>,
    /// Watch a server for damaged caches, garbage and rejected drafts, and write only the evidence of those
    #[arg(long)]
    watch: bool,
    /// Wait for the device around each call, to pin an error on its op
    #[arg(long)]
    synchronous: bool,
    /// Keep the weights that operators read, for `probe replay` without a model
    #[arg(long)]
    keep_weights: bool,
    /// With vLLM, also record slot mappings, block tables, sequence lengths and the cache blocks written
    #[arg(long)]
    kv_cache: bool,
    /// Leave compiled code and ONNX graphs as they are, and record only what goes in and comes out
    #[arg(long)]
    skip_compiled: bool,
    /// Record the values inside a compiler's fusions too. Its fused kernels then do not run
    #[arg(long, conflicts_with = "skip_compiled")]
    inside_fusions: bool,
    /// Feed each module what it was given in this dump, so that each is judged on its own
    #[arg(long, value_name = "TARGET")]
    #[serde(skip)]
    replay: Option<PathBuf>,
    /// Take this run's tokens in the place of those that the sampler chooses. It changes the program's output
    #[arg(long, value_name = "GOLDEN")]
    #[serde(skip)]
    follow: Option<PathBuf>,
    /// Compare with this dump while running, and keep only the first step that diverges
    #[arg(long, value_name = "GOLDEN", conflicts_with_all = ["replay", "watch", "keep_last"])]
    #[serde(skip)]
    golden: Option<PathBuf>,
    /// Also record the gradients of each module's arguments, results and parameters
    #[arg(long)]
    backward: bool,
    /// If the folder holds another run: go to a folder beside it, stop, or replace that run [default: sibling]
    #[arg(long, value_parser = ["sibling", "error", "replace"])]
    #[serde(skip)]
    if_exists: Option<String>,
    /// Answer the program's `import msprobe.pytorch` with probe's debugger, and attach nowhere else
    #[arg(long)]
    as_msprobe: bool,
    #[arg(required = true, last = true, value_name = "COMMAND")]
    #[serde(skip)]
    command: Vec<OsString>,
}

pub(crate) fn size(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).ok().filter(|&bytes| bytes >= SMALLEST_SIZE);
    bytes.ok_or_else(|| "expected a size of at least 64KiB, such as 20GB".into())
}

/// A number or a range, spelt as the package reads it.
fn range_as_text(text: &str) -> Result<String, &'static str> {
    range(text).map(|(first, last)| format!("{first}-{last}"))
}

impl Arguments {
    fn variables(&self) -> Result<Vec<(String, OsString)>> {
        let mut variables = Vec::new();
        for (option, value) in serde_json::from_value::<Map<String, Value>>(serde_json::to_value(self)?)? {
            let text = match value {
                // A flag that was not given leaves the option to the config file.
                Value::Null | Value::Bool(false) => continue,
                Value::Array(items) if items.is_empty() => continue,
                Value::String(text) => text,
                other => other.to_string(),
            };
            variables.push((format!("PROBE_{}", option.to_uppercase()), text.into()));
        }
        if self.off {
            variables.push(("PROBE_DUMP_ENABLE".into(), "false".into()));
        }
        for (name, path) in self.paths() {
            variables.push((name.into(), path.canonicalize().with_context(|| path.display().to_string())?.into()));
        }
        Ok(variables)
    }

    /// Sets the dump's folder aside, and returns it with the program's variables. `python` can check the options before
    /// a long start-up meets them.
    pub(crate) fn prepare(&self, python: Option<OsString>) -> Result<(PathBuf, Vec<(String, OsString)>)> {
        let mut variables = self.variables()?;
        if let Some(python) = python.filter(|_| self.paths().next().is_some()) {
            let checked =
                Command::new(python).args(["-m", "precision_probe._engines"]).envs(variables.clone()).output()?;
            if !checked.status.success() {
                bail!("{}", String::from_utf8_lossy(&checked.stderr).lines().last().unwrap_or("the options are wrong"));
            }
        }
        let launch = format!("{}-{}", std::process::id(), jiff::Timestamp::now().as_nanosecond());
        let if_exists = IfExists::named(self.if_exists.as_deref().unwrap_or_default());
        let is_read = |path: PathBuf| variables.iter().any(|(_, read)| *read == path);
        if if_exists == IfExists::Replace && self.dump_path.canonicalize().is_ok_and(is_read) {
            bail!("{}: this run reads it, so it cannot replace it", self.dump_path.display());
        }
        let root = folder::reserve(&self.dump_path, &launch, if_exists)?;
        if root != self.dump_path && self.dump_path.file_name().is_some() {
            say(&format!("{} holds another run, so this one goes to {}", self.dump_path.display(), root.display()));
        }
        variables.push(("PROBE_DUMP_PATH".into(), std::path::absolute(&root)?.into()));
        variables.push(("PROBE_LAUNCH".into(), launch.into()));
        Ok((root, variables))
    }

    /// The files and dumps that the recorder reads, each with its variable.
    fn paths(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let paths = [
            ("PROBE_CONFIG", &self.config),
            ("PROBE_REPLAY", &self.replay),
            ("PROBE_FOLLOW", &self.follow),
            ("PROBE_GOLDEN", &self.golden),
        ];
        paths.into_iter().filter_map(|(name, path)| Some((name, path.as_ref()?)))
    }
}

/// Returns the program's exit status.
pub fn run(arguments: Arguments, python: Option<OsString>) -> Result<u8> {
    let (root, mut variables) = arguments.prepare(python)?;
    let _library = llama_cpp::preload(&arguments.command, &mut variables).inspect_err(|_| give_back(&root))?;
    let launched = launch::run(&arguments.command, variables).inspect_err(|_| give_back(&root))?;
    wait_for_the_workers(&root);
    tell(&root, &arguments, &launched);
    Ok(launched.status)
}

pub(crate) fn wait_for_the_workers(root: &Path) {
    let ended = Instant::now();
    while folder::is_in_use(root) && ended.elapsed() < WORKERS_WAIT {
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Leaves no trace of a run that recorded nothing.
fn give_back(root: &Path) {
    if std::fs::read_dir(root).is_ok_and(|entries| entries.count() == 1) {
        let _ = std::fs::remove_file(root.join(folder::RUN_FILE)).and_then(|()| std::fs::remove_dir(root));
    }
}

fn why_nothing(root: &Path, arguments: &Arguments, launched: &Launched) -> String {
    let program = arguments.command[0].display();
    if launched.status != 0 {
        format!("{program} failed with status {} before it ran a model", launched.status)
    } else if launched.has_left_processes() {
        format!("{program} has left a process running, which records into {} once it runs a model", root.display())
    } else if launched.has_attached && arguments.as_msprobe {
        "no process started msprobe's debugger".into()
    } else if llama_cpp::use_in(&arguments.command) == Use::Static {
        "this llama.cpp is linked statically, so probe cannot attach to it; build it with -DBUILD_SHARED_LIBS=ON".into()
    } else if llama_cpp::use_in(&arguments.command) == Use::Shared {
        "llama.cpp has decoded nothing that probe could see".into()
    } else if launched.has_attached {
        "Python ran, but no model of a runtime that probe knows: PyTorch, MindSpore, Flax, Paddle or ONNX Runtime"
            .into()
    } else if launch::is_python(&arguments.command[0]) {
        format!("the Python of {program} lacks the package; run `pip install precision-probe` there")
    } else {
        format!("{program} is no runtime that probe knows, and started no Python that has precision-probe installed")
    }
}

/// What the options and the program's end show that the user came for.
fn next_command(root: &Path, arguments: &Arguments, launched: &Launched) -> String {
    let word = |path: &Path| shell_word(&path.to_string_lossy()).into_owned();
    let own = word(root);
    if let Some(target) = &arguments.replay {
        format!("probe compare {} {own}", word(target))
    } else if let Some(golden) = arguments.golden.as_ref().or(arguments.follow.as_ref()) {
        format!("probe compare {own} {}", word(golden))
    } else if arguments.keep_last.is_some() || arguments.synchronous || !matches!(launched.status, 0 | 130 | 143) {
        format!("probe check {own}")
    } else if arguments.keep_weights {
        format!("probe replay {own}")
    } else {
        format!("`probe compare` with the other run's dump, or with no other run `probe diagnose --target {own}`")
    }
}

fn tell(root: &Path, arguments: &Arguments, launched: &Launched) {
    let dump = match Dump::open(root) {
        Ok(dump) => dump,
        Err(probe_core::error::Error::Foreign { .. } | probe_core::error::Error::FolderOfRuns { .. }) => {
            if !launched.has_left_processes() {
                give_back(root);
            }
            return say(&format!("nothing was recorded: {}", why_nothing(root, arguments, launched)));
        }
        Err(probe_core::error::Error::Empty { .. }) => {
            return say(match arguments.off {
                true => "nothing was recorded: no step ran while recording was on",
                false => "nothing was recorded: a model was loaded, but it ran no step that the filters let through",
            });
        }
        Err(error) => return say(&error.to_string()),
    };
    if dump.ranks[0].manifest.watch {
        let alarms = dump.ranks.iter().fold(0u64, |sum, rank| sum.saturating_add(rank.watch.tally.alarms));
        return say(&format!("the watch raised {}; next: probe check {}", counted(alarms, "alarm"), root.display()));
    }
    if let Some(clause) = runs::kept_no_step(&dump) {
        return say(&format!("nothing diverged, so no step was kept: {clause}"));
    }
    let kept = dump.ranks.iter().flat_map(|rank| match runs::kept_steps(rank) {
        Some((first, last)) => (first..=last).collect(),
        None if runs::was_screened(rank) => Vec::new(),
        None => rank.steps.clone(),
    });
    let steps: std::collections::BTreeSet<u64> = kept.collect();
    let is_flight_recorder = dump.ranks.iter().all(|rank| rank.manifest.keep_last.is_some());
    let steps = if !steps.is_empty() {
        numbered("step", &Vec::from_iter(steps))
    } else if is_flight_recorder && dump.ranks.iter().all(|rank| rank.ending == Ending::Closed) {
        "no failure, and so no step,".into()
    } else {
        "no step".into()
    };
    let ranks: Vec<u64> = dump.ranks.iter().map(|rank| rank.number().into()).collect();
    let (size, next) = (indicatif::DecimalBytes(size_of(root)), next_command(root, arguments, launched));
    say(&format!("recorded {steps} of {} in {} ({size}); next: {next}", numbered("rank", &ranks), root.display()));
    losses::of(&dump, "the dump").iter().for_each(|loss| say(&sentence(&loss.clause)));
}
