//! `probe control`. It leaves a command in the dump's folder, which each recording process watches.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use probe_core::format::folder;

use crate::Exit;
use crate::terminal::{Page, UNSURE};

const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// Time for the other ranks to read the answer too.
const SPREAD: Duration = Duration::from_millis(300);

/// Turn recording on or off in a program that is running
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  probe control npu on --steps 20\n  probe control npu on --request my42\n  probe control npu off"
)]
pub struct Arguments {
    /// The dump's folder
    dump: PathBuf,
    #[arg(value_parser = ["on", "off"])]
    state: String,
    /// Turn off again after this many recorded steps
    #[arg(long, value_name = "N")]
    steps: Option<std::num::NonZeroU64>,
    /// Only the steps that serve a request whose id holds this text
    #[arg(long, value_name = "ID")]
    request: Option<String>,
}

pub(crate) struct Switch {
    pub on: bool,
    pub steps: Option<std::num::NonZeroU64>,
    pub request: Option<String>,
}

impl Switch {
    pub const OFF: Self = Self { on: false, steps: None, request: None };
}

/// Returns the file in which the answer will be.
pub(crate) fn leave_command(dump: &Path, Switch { on, steps, request }: &Switch) -> Result<PathBuf> {
    if !dump.join(folder::RUN_FILE).is_file() {
        bail!("{}: no run records here", dump.display());
    }
    let id = jiff::Timestamp::now().as_nanosecond().to_string();
    let command = serde_json::json!({"id": id, "on": on, "steps": steps, "request": request});
    let (draft, path) = (dump.join(format!("control-{id}.part")), dump.join("control.json"));
    fs::write(&draft, command.to_string())
        .and_then(|()| fs::rename(&draft, &path))
        .with_context(|| path.display().to_string())?;
    Ok(dump.join(format!("control-{id}.step")))
}

/// Returns the step at which all ranks switch, or `None` if no process answers.
pub(crate) fn send(dump: &Path, switch: &Switch) -> Result<Option<u64>> {
    let (answer, asked) = (leave_command(dump, switch)?, Instant::now());
    while asked.elapsed() < ANSWER_WAIT {
        if let Some(step) = fs::read_to_string(&answer).ok().and_then(|text| text.parse::<u64>().ok()) {
            std::thread::sleep(SPREAD);
            return Ok(Some(step));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(None)
}

pub fn run(Arguments { dump, state, steps, request }: Arguments) -> Result<Exit> {
    if state == "off" && (steps.is_some() || request.is_some()) {
        bail!("--steps and --request go with `on`");
    }
    let mut page = Page::default();
    if let Some(step) = send(&dump, &Switch { on: state == "on", steps, request })? {
        page.line(&format!("Recording is {state} from step {step}, on all ranks."));
        return page.print().map(|()| Exit::Fine);
    }
    page.styled(UNSURE, "No process has answered: the run has ended, or has yet to load its model and will then obey.");
    page.print().map(|()| Exit::Inconclusive)
}
