//! `probe completions`.

use anyhow::Result;
use clap_complete::Shell;

use crate::{Exit, terminal};

/// Print a script that completes probe's commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  probe completions bash >> ~/.bashrc")]
pub struct Arguments {
    shell: Shell,
}

pub fn run(Arguments { shell }: Arguments, mut command: clap::Command) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "probe", &mut script);
    terminal::print(String::from_utf8_lossy(&script).trim_end()).map(|()| Exit::Fine)
}
