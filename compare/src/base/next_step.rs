//! What the user can do next. Each is a value that a program can act on, and prints as advice.

use std::fmt;
use std::path::PathBuf;

use probe_core::value::Name;
use serde::{Serialize, Serializer};

use super::words::shell_word;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum NextStep {
    /// Run a program again under the recorder.
    Record {
        runs: Runs,
        #[serde(flatten)]
        with: Recording,
    },
    Replay(Replay),
    /// Compare again, in another way.
    Compare(Comparing),
    Check {
        dump: PathBuf,
    },
    /// Only the user can do it, by changing a program or moving files.
    ByHand {
        advice: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Runs {
    Target,
    Golden,
    Both,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "with", rename_all = "snake_case")]
pub enum Recording {
    /// The engine waits for the writer, so nothing is dropped.
    NoLoss,
    Tensors,
    /// Of a long prompt too.
    AllRows,
    /// Without `--inside-fusions`.
    Fusions,
    Backward,
    Weights,
    /// From the first step on.
    AllSteps,
    /// The target takes the golden run's tokens.
    Follow {
        golden: PathBuf,
    },
    /// The operators inside one module, in an inclusive range of steps. The root's path is empty.
    Operators {
        module: Name,
        steps: (u64, u64),
        keep_weights: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Replay {
    pub dump: PathBuf,
    /// The checkpoint, if either run names it.
    pub model: Option<String>,
    pub layer: Option<u32>,
    pub request: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "with", rename_all = "snake_case")]
pub enum Comparing {
    /// A later run of the same name takes the place of one of the dumps.
    LaterRun {
        dump: PathBuf,
    },
    /// The inferred recipes are written out, corrected and passed back.
    Mapping,
    /// Without `--first`.
    AllSteps,
    Tf32,
}

/// A next step, with the words that are printed for it. Those may say more, such as another way to the same end.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Advice {
    #[serde(flatten)]
    pub step: NextStep,
    pub text: String,
}

impl NextStep {
    pub fn by_hand(advice: impl Into<String>) -> Self {
        Self::ByHand { advice: advice.into() }
    }

    /// `words` is given the step as it prints.
    pub fn worded(self, words: impl FnOnce(&Self) -> String) -> Advice {
        Advice { text: words(&self), step: self }
    }
}

impl From<NextStep> for Advice {
    fn from(step: NextStep) -> Self {
        step.worded(NextStep::to_string)
    }
}

impl Advice {
    pub fn serialize_text<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl fmt::Display for NextStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Record { runs, with } => write_recording(f, *runs, with),
            Self::Replay(replay) => replay.fmt(f),
            Self::Compare(Comparing::LaterRun { dump }) => {
                write!(f, "name {} in its place, or move that run away", dump.display())
            }
            Self::Compare(Comparing::Mapping) => {
                f.write_str("compare with `--write-mapping map.yaml`, correct that file, and pass it as `--mapping`")
            }
            Self::Compare(Comparing::AllSteps) => f.write_str("compare without `--first`"),
            Self::Compare(Comparing::Tf32) => f.write_str("compare with `--precision tf32`"),
            Self::Check { dump } => write!(f, "probe check {}", shell_word(&dump.to_string_lossy())),
            Self::ByHand { advice } => f.write_str(advice),
        }
    }
}

fn write_recording(f: &mut fmt::Formatter<'_>, runs: Runs, with: &Recording) -> fmt::Result {
    let runs = match runs {
        Runs::Target => "the target",
        Runs::Golden => "the golden run",
        Runs::Both => "both runs",
    };
    match with {
        Recording::NoLoss => f.write_str("record again with `probe run --on-full block`, or on_full=\"block\""),
        Recording::Tensors => write!(f, "record {runs} with task=\"tensor\""),
        Recording::AllRows => write!(f, "record {runs} with `--rows all`"),
        Recording::Fusions => f.write_str("record it without that option"),
        Recording::Backward => f.write_str("run a backward pass in both, and record it with backward=True"),
        Recording::Weights => f.write_str("record with `--keep-weights`"),
        Recording::AllSteps => f.write_str("record from the first step on"),
        Recording::Follow { golden } => {
            write!(f, "record {runs} again with `--follow {}`", shell_word(&golden.to_string_lossy()))
        }
        Recording::Operators { module, steps: (first, last), keep_weights } => {
            let module = module.to_string();
            let modules = if module.is_empty() { module } else { format!(" --modules {}", shell_word(&module)) };
            let steps = if first == last { last.to_string() } else { format!("{first}-{last}") };
            let weights = if *keep_weights { " --keep-weights" } else { "" };
            write!(f, "record {runs} with `probe run --level mix{modules} --step {steps}{weights} -- COMMAND`")
        }
    }
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model = self.model.as_deref().unwrap_or("NAME_OR_DIR");
        write!(f, "probe replay {} --model {}", shell_word(&self.dump.to_string_lossy()), shell_word(model))?;
        if let Some(layer) = self.layer {
            write!(f, " --layers {layer}")?;
        }
        match &self.request {
            Some(request) => write!(f, " --request {}", shell_word(&request.to_string())),
            None => Ok(()),
        }
    }
}

impl From<super::Run> for Runs {
    fn from(run: super::Run) -> Self {
        match run {
            super::Run::Target => Self::Target,
            super::Run::Golden => Self::Golden,
        }
    }
}
