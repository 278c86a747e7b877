//! Starts the two sides one at a time, since they may need the same card, and records them.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use probe_answers::asking;
use probe_answers::completion::Request;
use probe_answers::http::{Failure, Http};
use probe_answers::prompts::Input;
use probe_answers::server::Server;
use probe_compare::Run;
use probe_compare::base::words::counted;

use super::cleanup::{self, POLL};
use super::journal::typed;
use super::process::Process;
use super::secrets::key_variable;
use super::side::{ServerCommand, Side, after_the_dashes};
use super::{Diagnosis, disk, words};
use crate::terminal::Spinner;
use crate::{Command, parsed};

const START_WAIT: Duration = Duration::from_secs(1800);
const ANSWER_WAIT: Duration = Duration::from_secs(600);
const KNOCK_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Served {
    pub server: Rc<Server>,
    /// Where it records when it is switched on.
    pub dump: Option<PathBuf>,
}

/// A server that was started, and is kept until the card is needed for something else.
pub struct Running {
    run: Run,
    flags: Vec<String>,
    served: Served,
    /// It was set aside for the server, which may never have recorded there.
    dump: PathBuf,
    process: Process,
}

pub fn name_of(run: Run) -> &'static str {
    match run {
        Run::Target => "target",
        Run::Golden => "golden",
    }
}

fn holds_a_rank(dump: &Path) -> bool {
    std::fs::read_dir(dump).into_iter().flatten().flatten().any(|entry| entry.path().is_dir())
}

/// The recorder finds the model of a plain script only when that is first called.
fn attach(server: &Server, dump: &Path) -> Result<()> {
    if !holds_a_rank(dump) {
        let first_call = Request { input: Input::Text("Hello".into()), new_tokens: 1, reuses_cache: false };
        asking::send(server, &[first_call], false, &asking::new_salt(), 0)?;
    }
    Ok(())
}

impl Diagnosis {
    /// `flags` are further options of `probe run`, for a server that has to be started.
    pub(super) fn serve(&mut self, run: Run, flags: &[String]) -> Result<Served> {
        match self.side(run).clone() {
            Side::Address { url, dump } => {
                let server = Server::connect(self.http(run, &url, None), self.options.served_model.as_deref());
                let server = server.map_err(|error| about_the_key(run, error))?;
                dump.iter().try_for_each(|dump| attach(&server, dump)).map_err(|error| error.context(run))?;
                Ok(Served { server: Rc::new(server), dump })
            }
            Side::Server(command) => match self.running.as_ref().filter(|it| it.run == run && it.flags == flags) {
                Some(running) => Ok(running.served.clone()),
                None => self.start_server(run, &command, flags),
            },
            Side::Program(_) | Side::Dump(_) => bail!("{run} is no server"),
        }
    }

    pub(super) fn stop_server(&mut self) {
        let Some(Running { run, dump, process, .. }) = self.running.take() else { return };
        let _spinner = Spinner::new(&format!("stopping {run}"));
        drop(process);
        if !self.recorded.contains(&dump) {
            disk::remove(&dump);
        }
    }

    /// Adds the end of the log to an error of a server that was started here.
    pub(super) fn with_log<T>(&mut self, run: Run, result: Result<T>) -> Result<T> {
        result.map_err(|error| match self.running.as_mut().filter(|running| running.run == run) {
            Some(Running { process, .. }) => {
                let ending = process.status().map(|status| format!("; it has ended with {status}"));
                process.failure(format!("{run}: {error:#}{}", ending.unwrap_or_default()))
            }
            None => error.context(run),
        })
    }

    fn http(&self, run: Run, url: &str, own_key: Option<String>) -> Http {
        let key = std::env::var(key_variable(run)).ok().filter(|key| !key.is_empty()).or(own_key);
        Http::new(url, key, self.options.timeout.map_or(ANSWER_WAIT, Duration::from_secs))
    }

    fn start_wait(&self) -> Duration {
        self.options.timeout.map_or(START_WAIT, Duration::from_secs)
    }

    /// Returns the command under `probe run`, and its dump.
    fn start(&mut self, run: Run, line: &str, flags: &[String]) -> Result<(Process, PathBuf)> {
        self.stop_server();
        let dump = self.new_path(name_of(run));
        let quota = match self.bytes_for_a_dump() {
            bytes @ 100_000_000.. => format!("{}MB", bytes / 1_000_000),
            bytes => bytes.to_string(),
        };
        let mut ours =
            words(["run", "--dump-path", &dump.to_string_lossy(), "--on-full", "block", "--max-bytes", &quota]);
        ours.extend_from_slice(flags);
        self.journal.command(&format!("{} -- {}", typed(&ours), after_the_dashes(line)));
        let Command::Run(arguments) = parsed(&[&ours[..], &words(["--", "sh"])].concat())? else {
            bail!("this is no `probe run`")
        };
        let (dump, variables) = arguments.prepare(None)?;
        let log = self.folder.join(format!("{}.log", name_of(run)));
        Ok((Process::start(line, variables, log, self.journal.secrets.clone())?, dump))
    }

    fn start_server(&mut self, run: Run, command: &ServerCommand, flags: &[String]) -> Result<Served> {
        self.stop_server();
        if TcpStream::connect((command.host.as_str(), command.port)).is_ok() {
            bail!(
                "{run} cannot be started: another program listens at {}; stop it, or give that address",
                command.url()
            );
        }
        let (mut process, dump) = self.start(run, &command.line, &[&words(["--off"]), flags].concat())?;
        let (http, began) = (self.http(run, &command.url(), command.key.clone()), Instant::now());
        let spinner = Spinner::new(&format!("waiting for {run}"));
        // SGLang lists its model before it has warmed up, and only its health tells.
        while let Err(
            failure @ (Failure::Unreachable { .. } | Failure::Hung { .. } | Failure::Refused { status: 502 | 503, .. }),
        ) = http.get_text("/health")
        {
            // A script may put its server in the background and end well.
            if let Some(status) = process.status().filter(|status| !status.success() || !cleanup::has_descendants()) {
                return Err(process.failure(format!("{run} did not start: its command ended with {status}")));
            } else if began.elapsed() > self.start_wait() {
                let waited = counted(began.elapsed().as_secs(), "second");
                return Err(process
                    .failure(format!("{run} is not up after {waited}, and --timeout gives it longer: {failure}")));
            }
            spinner.show(&process.last_line());
            std::thread::sleep(KNOCK_EVERY);
        }
        drop(spinner);
        let server = Server::connect(http, self.options.served_model.as_deref());
        let server = server.map_err(|error| process.failure(format!("{:#}", about_the_key(run, error))))?;
        self.journal.say(&format!("It is up after {}.", counted(began.elapsed().as_secs(), "second")));
        attach(&server, &dump).map_err(|error| process.failure(format!("{run}: {error:#}")))?;
        let served = Served { server: Rc::new(server), dump: holds_a_rank(&dump).then(|| dump.clone()) };
        self.running = Some(Running { run, flags: flags.to_vec(), served: served.clone(), dump, process });
        Ok(served)
    }

    /// Returns the dump, and the error of a program that failed after it had recorded something.
    pub(super) fn run_program(
        &mut self,
        run: Run,
        line: &str,
        flags: &[String],
    ) -> Result<(PathBuf, Option<anyhow::Error>)> {
        let (mut process, dump) = self.start(run, line, flags)?;
        let spinner = Spinner::new(&format!("running {run}"));
        let (mut written, mut last_sign_of_life) = (0, Instant::now());
        let status = loop {
            if let Some(status) = process.status() {
                break status;
            }
            let now_written = disk::size_of(&dump) + disk::size_of(process.log());
            if now_written != written {
                (written, last_sign_of_life) = (now_written, Instant::now());
            } else if last_sign_of_life.elapsed() > self.start_wait() {
                let waited = counted(self.start_wait().as_secs(), "second");
                let advice = "if it is a server, give its --port, and otherwise a longer --timeout";
                return Err(process.failure(format!("{run} has printed and recorded nothing for {waited}; {advice}")));
            }
            spinner.show(&process.last_line());
            std::thread::sleep(4 * POLL);
        };
        crate::run::wait_for_the_workers(&dump);
        let failure = (!status.success()).then(|| process.failure(format!("{run} failed with {status}")));
        if probe_compare::import::open(&dump).is_ok_and(|dump| dump.ranks.iter().any(|rank| !rank.steps.is_empty()))
            || disk::has_overflowed(&dump)
        {
            return Ok((dump, failure));
        }
        disk::remove(&dump);
        let advice = "it ran no model of a runtime that probe knows, or its Python lacks precision-probe";
        Err(failure.unwrap_or_else(|| process.failure(format!("nothing of {run} was recorded: {advice}"))))
    }
}

fn about_the_key(run: Run, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Failure::Refused { status: 401 | 403, .. }) => {
            anyhow!("{run}: {error}; put its key in {}", key_variable(run))
        }
        _ => error.context(run),
    }
}
