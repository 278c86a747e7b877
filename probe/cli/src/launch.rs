//! Runs the program of `probe run`, passes signals on to it, and learns what became of it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use probe_core::recorder::say;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

pub struct Launched {
    /// As a shell gives it.
    pub status: u8,
    /// A Python that has our package was started.
    pub has_attached: bool,
}

impl Launched {
    pub fn has_left_processes(&self) -> bool {
        while let Reaped::Ended(..) = reap() {}
        matches!(reap(), Reaped::AllRunning)
    }
}

enum Reaped {
    Ended(libc::pid_t, ExitStatus),
    AllRunning,
    NoChildren,
}

fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: the pointer is to a local integer.
    match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
        0 => Reaped::AllRunning,
        ..0 => Reaped::NoChildren,
        id => Reaped::Ended(id, ExitStatus::from_raw(status)),
    }
}

pub fn run(words: &[OsString], variables: Vec<(String, OsString)>) -> Result<Launched> {
    let notes = tempfile::NamedTempFile::with_prefix("probe-notes-").context("cannot make a temporary file")?;
    let mut signals = SignalsInfo::<WithOrigin>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    // A daemon that the program leaves behind then becomes our child, and so can be seen.
    // SAFETY: this option takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
    let spawned = Command::new(&words[0]).args(&words[1..]).envs(variables).env("_PROBE_NOTES", notes.path()).spawn();
    let child = spawned.with_context(|| format!("cannot run {}", words[0].display()))?.id() as libc::pid_t;
    let status = loop {
        match reap() {
            Reaped::Ended(id, status) if id == child => break status,
            Reaped::Ended(..) => continue,
            Reaped::NoChildren => break ExitStatus::default(),
            Reaped::AllRunning => {}
        }
        // What the terminal sends has reached the program too, and a second Ctrl-C often means "do not clean up".
        for origin in signals.wait().filter(|origin| origin.signal != SIGCHLD && origin.cause != Cause::Kernel) {
            // SAFETY: kill takes no pointers, and the id is the child's until it is waited for.
            unsafe { libc::kill(child, origin.signal) };
        }
    };
    let lines: Vec<String> = BufReader::new(notes.as_file()).lines().map_while(Result::ok).collect();
    lines.iter().filter_map(|line| line.strip_prefix("said ")).for_each(say);
    let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
    Ok(Launched { status, has_attached: !lines.is_empty() })
}

/// The executable file that a shell would run for this word.
pub fn program_named(word: &OsStr) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0);
    match word.as_encoded_bytes().contains(&b'/') {
        true => Some(word.into()).filter(is_executable),
        false => std::env::split_paths(&folders).map(|folder| folder.join(word)).find(is_executable),
    }
}

/// Python itself, or a script that names it in its first line.
pub fn is_python(program: &OsStr) -> bool {
    let file = program_named(program).and_then(|path| File::open(path).ok());
    let mut start = Vec::new();
    let _ = file.map(|file| file.take(256).read_to_end(&mut start));
    let first_line = start.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("python") || first_line.is_some_and(|line| String::from_utf8_lossy(line).contains("python"))
}
