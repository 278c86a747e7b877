//! `probe doctor`. Python checks the engines and the device, in `precision_probe._doctor`.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use probe_compare::base::words::some_of;
use serde::Deserialize;

use crate::terminal::{BAD, GOOD, PLAIN, Page, QUIET, UNSURE};
use crate::{Exit, demo};

/// Say whether recording will work on this machine
#[derive(clap::Args)]
#[command(
    after_help = "What it prints is fit for a bug report.\n\nExamples:\n  probe doctor\n  probe doctor --python /opt/venv/bin/python"
)]
pub struct Arguments {
    /// The Python that runs your model [default: the one that probe is installed in, or python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
    /// How long the check of an engine or of the device may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    Failed,
    Absent,
}

#[derive(Deserialize)]
struct Line {
    subject: String,
    state: State,
    text: String,
}

impl Line {
    fn new(subject: &str, state: State, text: String) -> Self {
        Self { subject: subject.into(), state, text }
    }
}

pub fn run(arguments: Arguments, own_python: Option<OsString>) -> Result<Exit> {
    let scratch = tempfile::Builder::new().prefix("probe-doctor-").tempdir().context("no temporary folder")?;
    let mut lines = vec![check_the_command(scratch.path())];
    lines.extend(check_python(arguments.python.or(own_python).as_deref(), scratch.path(), arguments.timeout)?);

    let mut page = Page::default();
    let exit = conclude(&mut page, &lines);
    page.gap();
    page.table(lines.into_iter().map(|Line { subject, state, text }| {
        let (style, word) = match state {
            State::Ok => (PLAIN, "ok"),
            State::Failed => (BAD, "FAILED"),
            State::Absent => (QUIET, "-"),
        };
        (style, vec![word.into(), subject, text])
    }));
    page.print()?;
    Ok(exit)
}

fn conclude(page: &mut Page, lines: &[Line]) -> Exit {
    let subjects = |state: State| lines.iter().filter(move |line| line.state == state).map(|line| &line.subject);
    let has_passed = |subject: &str| subjects(State::Ok).any(|passed| passed == subject);
    let failed = some_of(subjects(State::Failed), 4);
    if !failed.is_empty() {
        page.verdict(BAD, &format!("failed: recording cannot be trusted here; see the line for {failed}."));
        return Exit::Finding;
    }
    if !has_passed("eager") {
        page.verdict(UNSURE, "untried: dumps can be read here, but there is no torch to try recording with.");
        return Exit::Fine;
    }
    let place = match (has_passed("device"), has_passed("graph")) {
        (true, true) => "on the device, eagerly and in a graph",
        (true, false) => "on the device, which has no graphs",
        (false, _) => "on the CPU; no device was found",
    };
    page.verdict(GOOD, &format!("ready: recording works here {place}."));
    Exit::Fine
}

fn check_the_command(folder: &Path) -> Line {
    let build = format!("{} for {}", env!("CARGO_PKG_VERSION"), env::consts::ARCH);
    match demo::compare_runs(folder).map(|comparison| demo::has_named_the_fault(&comparison.report)) {
        Ok(true) => Line::new("probe", State::Ok, format!("{build}; it names the demo's fault")),
        Ok(false) => Line::new("probe", State::Failed, format!("{build}; it misses the demo's fault")),
        Err(error) => Line::new("probe", State::Failed, format!("{build}; {error:#}")),
    }
}

/// Only a machine for which no Python is `named` may lack one.
fn check_python(named: Option<&OsStr>, folder: &Path, timeout: u32) -> Result<Vec<Line>> {
    let python = named.unwrap_or("python3".as_ref());
    let answer = folder.join("answer.json");
    let mut command = Command::new(python);
    command.args(["-m", "precision_probe._doctor"]).arg(&answer).arg(timeout.to_string()).stdin(Stdio::null());
    // The options of the user's own recording would change what the checks record.
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PROBE_")) {
        command.env_remove(name);
    }
    let line = |state: State, text: &str| Ok(vec![Line::new("Python", state, format!("{}: {text}", python.display()))]);
    let output = match command.output() {
        Ok(output) => output,
        Err(cause) if named.is_none() => return line(State::Absent, &cause.to_string()),
        Err(cause) => bail!("cannot run {}: {cause}", python.display()),
    };
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(serde_json::from_slice(&fs::read(answer)?)?)
    } else if errors.contains("No module named 'precision_probe'") {
        line(State::Failed, "it lacks the package precision-probe; install the wheel there")
    } else {
        line(State::Failed, errors.lines().last().unwrap_or("it gave no answer"))
    }
}
