//! The `probe` command: arguments in, terminal output and an exit status out.

mod compare;
mod demo;
mod export;
mod files;
mod selection;
mod show;
mod terminal;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

pub use compare::plain_text;

/// Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Fine = 0,
    Finding = 1,
    Unusable = 2,
    Inconclusive = 3,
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
    Demo(demo::Arguments),
    Compare(compare::Arguments),
    Show(show::Arguments),
    Export(export::Arguments),
}

/// Runs a command line, whose first word is the program's name, and returns its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let result = match Cli::try_parse_from(arguments).map(|cli| cli.command) {
        Ok(Command::Demo(arguments)) => demo::run(arguments),
        Ok(Command::Compare(arguments)) => compare::run(arguments),
        Ok(Command::Show(arguments)) => show::run(arguments),
        Ok(Command::Export(arguments)) => export::run(arguments),
        Err(usage) => {
            // A closed pipe is no error.
            let _ = usage.print();
            Ok(if usage.use_stderr() { Exit::Unusable } else { Exit::Fine })
        }
    };
    result.unwrap_or_else(|error| {
        terminal::complain(&format!("{error:#}"));
        Exit::Unusable
    }) as u8
}
