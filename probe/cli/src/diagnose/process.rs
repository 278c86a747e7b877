//! A command that was started for a diagnosis, with its log.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use probe_compare::Run;

use super::cleanup;
use super::secrets::{Secrets, key_variable};
use crate::terminal::WithLog;

const LINES_KEPT: usize = 12;
const LONGEST_LINE_BYTES: u64 = 1 << 20;
const LONGEST_LINE_SHOWN: usize = 240;
const LOG_WAIT: Duration = Duration::from_secs(1);

/// Dropping it ends the command and all that it has started.
pub struct Process {
    child: Child,
    log: PathBuf,
    last_lines: Arc<Mutex<VecDeque<String>>>,
    logger: JoinHandle<()>,
    _library: Option<tempfile::NamedTempFile>,
}

impl Process {
    /// `line` is for a shell.
    pub fn start(line: &str, mut variables: Vec<(String, OsString)>, log: PathBuf, secrets: Secrets) -> Result<Self> {
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&log)
            .with_context(|| log.display().to_string())?;
        let library = crate::llama_cpp::preload(&[line.into()], &mut variables)?;
        let (reader, writer) = std::io::pipe()?;
        // Users write `source`, which Debian's sh lacks.
        let mut command = Command::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "sh" });
        command.args(["-c", line]).envs(variables).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // Ctrl-C then reaches us alone, and the command is stopped in order.
        command.process_group(0).env("PYTHONUNBUFFERED", "1").env("VLLM_NO_USAGE_STATS", "1");
        Run::BOTH.into_iter().for_each(|run| _ = command.env_remove(key_variable(run)));
        let child = cleanup::spawn(&mut command).context("no shell can be started")?;
        let last_lines = Arc::new(Mutex::default());
        let shared = Arc::clone(&last_lines);
        let logger = std::thread::spawn(move || copy_to_log(reader, file, &secrets, &shared));
        Ok(Self { child, log, last_lines, logger, _library: library })
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn last_line(&self) -> String {
        self.last_lines.lock().unwrap_or_else(PoisonError::into_inner).back().cloned().unwrap_or_default()
    }

    pub fn log(&self) -> &Path {
        &self.log
    }

    /// An error that ends with the end of the log.
    pub fn failure(&self, message: impl Into<String>) -> anyhow::Error {
        let asked = Instant::now();
        while !self.logger.is_finished() && asked.elapsed() < LOG_WAIT {
            std::thread::sleep(cleanup::POLL);
        }
        let lines = self.last_lines.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect();
        WithLog { message: message.into(), log: self.log.clone(), lines }.into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        cleanup::end_commands();
    }
}

fn copy_to_log(output: PipeReader, mut log: File, secrets: &Secrets, last_lines: &Mutex<VecDeque<String>>) {
    let (mut output, mut bytes) = (BufReader::new(output), Vec::new());
    while output.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
        let line = secrets.hide(&anstream::adapter::strip_str(&String::from_utf8_lossy(&bytes)).to_string());
        bytes.clear();
        // The output is read on even if the disk is full, or the command would hang.
        let _ = log.write_all(line.as_bytes());
        // A progress bar draws itself anew after each carriage return.
        if let Some(shown) = line.trim_end().rsplit('\r').next().filter(|shown| !shown.is_empty()) {
            let mut lines = last_lines.lock().unwrap_or_else(PoisonError::into_inner);
            lines.push_back(shown.chars().take(LONGEST_LINE_SHOWN).collect());
            if lines.len() > LINES_KEPT {
                lines.pop_front();
            }
        }
    }
}
