//! The `probe` command: arguments in, terminal output and an exit status out.

mod allocator;
mod check;
mod compare;
mod completions;
mod console;
mod control;
mod demo;
mod diagnose;
mod doctor;
mod export;
mod files;
mod launch;
mod llama_cpp;
mod msprobe;
mod preflight;
mod ray;
mod replay;
mod run;
mod selection;
mod show;
mod terminal;
mod trace;
mod view;

use std::ffi::OsString;
use std::panic::{self, UnwindSafe};

use clap::{CommandFactory, Parser, Subcommand};
use probe_compare::judge::Verdict;

pub use console::Answer;
use console::Console;

/// Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Fine = 0,
    Finding = 1,
    Unusable = 2,
    Inconclusive = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Match => Self::Fine,
            Verdict::Diverged => Self::Finding,
            Verdict::Inconclusive => Self::Inconclusive,
        }
    }
}

/// Finds the first op where a model goes wrong on new hardware.
#[derive(Parser)]
#[command(name = "probe", bin_name = "probe", version)]
#[command(after_help = "Exit status: 0 nothing wrong, 1 a finding, 2 unusable input, 3 inconclusive.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Diagnose(Box<diagnose::Arguments>),
    Demo(demo::Arguments),
    Doctor(doctor::Arguments),
    Run(Box<run::Arguments>),
    Control(control::Arguments),
    Compare(Box<compare::Arguments>),
    Replay(Box<replay::Arguments>),
    Check(check::Arguments),
    Trace(trace::Arguments),
    Show(show::Arguments),
    View(Box<view::Arguments>),
    Export(export::Arguments),
    Preflight(preflight::Arguments),
    Completions(completions::Arguments),
}

/// Runs a command line, whose first word is the program's name, and returns its exit status.
/// `python` is the interpreter that the command is installed in, if any.
pub fn run(arguments: impl IntoIterator<Item = OsString>, python: Option<OsString>) -> u8 {
    allocator::use_mimalloc();
    let arguments = msprobe::respell(arguments.into_iter().collect());
    let status = without_panics(|| run_command(&arguments, python));
    // The status of `probe run` is its program's, and so are the flags after its own.
    if status == Exit::Unusable as u8 && arguments.get(1).is_some_and(|command| command != "run") {
        files::retract_json(&arguments);
    }
    status
}

/// Runs `compare`, `replay`, `check` or `trace`, and prints nothing.
pub fn answer(arguments: Vec<OsString>, python: Option<OsString>) -> anyhow::Result<Answer> {
    let mut answer = Answer::default();
    let console = Console::Caller(&mut answer);
    let first_line = |usage: clap::Error| {
        anyhow::anyhow!("{}", usage.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    };
    match Cli::try_parse_from(arguments).map_err(first_line)?.command {
        Command::Compare(arguments) => compare::run(*arguments, python, console)?,
        Command::Replay(arguments) => replay::run(*arguments, python, console)?,
        Command::Check(arguments) => check::run(arguments, console)?,
        Command::Trace(arguments) => trace::run(arguments, console)?,
        _ => anyhow::bail!("this command gives no report"),
    };
    Ok(answer)
}

/// `probe diagnose` runs each stage from the words that it prints, so that the two cannot differ.
fn parsed(words: &[String]) -> anyhow::Result<Command> {
    Ok(Cli::try_parse_from(["probe"].into_iter().chain(words.iter().map(String::as_str)))?.command)
}

/// A panic has printed its message. Its status must not be one that a script would take for a verdict.
fn without_panics(command: impl FnOnce() -> u8 + UnwindSafe) -> u8 {
    panic::catch_unwind(command).unwrap_or_else(|_| {
        terminal::complain("this is a fault in probe itself, and says nothing about the dumps");
        Exit::Unusable as u8
    })
}

fn run_command(arguments: &[OsString], python: Option<OsString>) -> u8 {
    let result = match Cli::try_parse_from(arguments).map(|cli| cli.command) {
        Ok(Command::Diagnose(arguments)) => diagnose::run(*arguments, python),
        Ok(Command::Demo(arguments)) => demo::run(arguments),
        Ok(Command::Doctor(arguments)) => doctor::run(arguments, python),
        Ok(Command::Compare(arguments)) => compare::run(*arguments, python, Console::Terminal),
        Ok(Command::Run(arguments)) => match run::run(*arguments, python) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Ok(Command::Control(arguments)) => control::run(arguments),
        Ok(Command::Replay(arguments)) => replay::run(*arguments, python, Console::Terminal),
        Ok(Command::Check(arguments)) => check::run(arguments, Console::Terminal),
        Ok(Command::Trace(arguments)) => trace::run(arguments, Console::Terminal),
        Ok(Command::Preflight(arguments)) => preflight::run(arguments, python),
        Ok(Command::Show(arguments)) => show::run(arguments),
        Ok(Command::View(arguments)) => view::run(*arguments, python),
        Ok(Command::Export(arguments)) => export::run(arguments),
        Ok(Command::Completions(arguments)) => completions::run(arguments, Cli::command()),
        Err(usage) => {
            // A closed pipe is no error.
            let _ = usage.print();
            Ok(if usage.use_stderr() { Exit::Unusable } else { Exit::Fine })
        }
    };
    result.unwrap_or_else(|error| {
        terminal::complain_of(&error);
        Exit::Unusable
    }) as u8
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_is_no_verdict() {
        assert_eq!(super::without_panics(|| panic!("on purpose")), 2);
    }
}
