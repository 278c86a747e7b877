//! Records one side, whichever kind it is.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use probe_answers::asking::{self, ID_PREFIX};
use probe_answers::completion::{Label, Request};
use probe_answers::prompts::Input;
use probe_answers::server::Server;
use probe_compare::base::words::{counted, shell_word};
use probe_compare::replay::follow;
use probe_compare::semantics::runs;
use probe_compare::{Run, import};
use probe_core::dump::{Dump, Ending};

use super::cleanup::{self, POLL};
use super::journal::typed;
use super::side::Side;
use super::{Diagnosis, disk, words};
use crate::control::{self, Switch};
use crate::files;
use crate::terminal::Spinner;

/// For a dump that has stopped growing, and does not say that its engine is idle.
const WRITER_WAIT: Duration = Duration::from_secs(10);
const REQUESTS_SHOWN: usize = 2;

/// What a server is sent while it records.
#[derive(Clone, Default)]
pub struct Work {
    pub batches: Vec<Batch>,
    /// Of the prompts.
    pub names: Vec<String>,
}

/// Requests that share a prefix cache.
#[derive(Clone)]
pub struct Batch {
    pub requests: Vec<Request>,
    pub is_at_once: bool,
    /// These go one after another.
    pub afterwards: Vec<Request>,
}

impl Work {
    /// The requests that a dump has served.
    pub fn of_dump(path: &Path) -> Result<Self> {
        let request = |(length, tokens): (usize, Vec<i64>)| Request {
            input: Input::Tokens(tokens[..length].to_vec()),
            new_tokens: (tokens.len() - length).max(1),
            reuses_cache: true,
        };
        let requests = follow::texts(&import::open(path)?)?.into_iter().map(request).collect();
        Ok(Self { batches: vec![Batch { requests, is_at_once: false, afterwards: Vec::new() }], names: Vec::new() })
    }
}

#[derive(Clone)]
pub struct Recorded {
    pub path: PathBuf,
    /// Of a server that had recorded other steps before: those that are ours.
    pub steps: Option<(u64, u64)>,
    /// It outgrew its share of the disk.
    pub is_cut_short: bool,
}

impl Diagnosis {
    /// `flags` are further options of `probe run`. The side takes the tokens of `leader`, where it can.
    pub(super) fn record(
        &mut self,
        run: Run,
        flags: &[String],
        work: &Work,
        leader: Option<&Path>,
    ) -> Result<Recorded> {
        let can_be_followed = |dump: &&Path| import::open(dump).is_ok_and(|dump| follow::texts(&dump).is_ok());
        let following =
            leader.filter(can_be_followed).map(|dump| [flags, &words(["--follow", &dump.to_string_lossy()])].concat());
        let (path, steps) = match self.side(run).clone() {
            Side::Dump(path) => return Ok(Recorded { path, steps: None, is_cut_short: false }),
            Side::Program(line) => (self.record_program(run, &line, flags, following)?, None),
            Side::Address { .. } | Side::Server(_) => {
                let work = leader.map_or_else(|| Ok(work.clone()), Work::of_dump)?;
                return self.record_server(run, following.as_deref().unwrap_or(flags), &work);
            }
        };
        Ok(self.note_recorded(Recorded { is_cut_short: disk::has_overflowed(&path), path, steps }))
    }

    fn note_recorded(&mut self, recorded: Recorded) -> Recorded {
        let size = indicatif::DecimalBytes(disk::size_of(&recorded.path));
        let (path, ending) =
            (recorded.path.display(), if recorded.is_cut_short { ", and had no room for the rest" } else { "" });
        self.journal.say(&format!("{path} holds {size}{ending}."));
        self.recorded.push(recorded.path.clone());
        recorded
    }

    fn record_program(
        &mut self,
        run: Run,
        line: &str,
        flags: &[String],
        following: Option<Vec<String>>,
    ) -> Result<PathBuf> {
        let mut ran = self.run_program(run, line, following.as_deref().unwrap_or(flags));
        let refuses_to_follow = |error: &anyhow::Error| {
            let lines = error.downcast_ref::<crate::terminal::WithLog>().map_or(&[][..], |it| &it.lines);
            lines.iter().any(|line| line.contains("ConfigError") && line.contains("follow"))
        };
        if let Ok((_, Some(error))) | Err(error) = &ran
            && following.is_some()
            && refuses_to_follow(error)
        {
            self.journal.say("It cannot take the other run's tokens, so it takes its own.");
            ran.iter().for_each(|(dump, _)| disk::remove(dump));
            ran = self.run_program(run, line, flags);
        }
        match (ran?, run) {
            ((_, Some(failure)), Run::Golden) => Err(failure),
            ((dump, failure), _) => {
                self.failure_of_the_target = failure.map(|failure| failure.to_string());
                Ok(dump)
            }
        }
    }

    fn record_server(&mut self, run: Run, flags: &[String], work: &Work) -> Result<Recorded> {
        let served = self.serve(run, flags)?;
        let path = served.dump.with_context(|| format!("{run} cannot be recorded: {}", super::HOW_TO_RECORD))?;
        let earlier_steps = last_step(&path);
        // A server that is in use serves others too, and only some engines tell its requests apart.
        let names_requests =
            served.server.keeps_request_ids() && !Dump::open(&path).is_ok_and(|it| runs::is_plain_program(&it));
        let is_shared = !self.side(run).is_command() && names_requests;
        self.switch(&path, Switch { on: true, steps: None, request: is_shared.then(|| ID_PREFIX.into()) })?;
        self.show_requests(&served.server, work)?;
        // A server that was started elsewhere has no quota of ours.
        let room = disk::size_of(&path) + self.bytes_for_a_dump();
        let spinner = Spinner::new(&format!("recording {run}"));
        let (sent, has_overflowed) = within_room(&path, room, || send(&served.server, work));
        let has_settled = sent.is_ok() && wait_for_the_writer(&path, earlier_steps);
        drop(spinner);
        let switched_off = self.switch(&path, Switch::OFF);
        let is_cut_short = has_overflowed || disk::has_overflowed(&path);
        self.with_log(run, sent)?;
        if !is_cut_short {
            switched_off?;
        }
        let steps = earlier_steps.zip(last_step(&path)).map(|(earlier, last)| (earlier + 1, last));
        if !has_settled && !is_cut_short && last_step(&path) == earlier_steps {
            return self.with_log(
                run,
                Err(anyhow::anyhow!("{} holds no step of the requests that were sent", path.display())),
            );
        }
        let recorded = self.note_recorded(Recorded { path, steps, is_cut_short });
        self.stop_server();
        Ok(recorded)
    }

    fn switch(&mut self, dump: &Path, switch: Switch) -> Result<()> {
        let mut words = words(["control", &dump.to_string_lossy(), if switch.on { "on" } else { "off" }]);
        words.extend(switch.request.iter().map(|request| format!("--request={request}")));
        self.journal.command(&typed(&words));
        cleanup::note_switched_on(Some(dump));
        let answer = control::send(dump, &switch)?;
        if switch.on && answer.is_none() {
            control::leave_command(dump, &Switch::OFF)?;
        }
        if !switch.on || answer.is_none() {
            cleanup::note_switched_on(None);
        }
        match answer {
            Some(_) => Ok(()),
            None => bail!("{}: no process that records there has answered", dump.display()),
        }
    }

    /// Keeps each request's body in a file.
    fn show_requests(&mut self, server: &Server, work: &Work) -> Result<()> {
        let folder = disk::new_folder(&self.folder.join("requests"))?;
        let mut count = 0;
        for batch in &work.batches {
            let salt = asking::new_salt();
            for request in batch.requests.iter().chain(&batch.afterwards) {
                count += 1;
                let (id, file) = (asking::id_of(&salt, count), folder.join(format!("{count}.json")));
                let (url, body) = server.spelt_out(request, Label { salt: &salt, id: &id });
                files::write(Some(&file), |out| Ok(serde_json::to_writer(out, &body)?))?;
                if count <= REQUESTS_SHOWN {
                    let file = shell_word(&format!("@{}", file.display())).into_owned();
                    self.journal.command(&format!(
                        "curl {url} -H 'Content-Type: application/json' -H 'X-Request-Id: {id}' -d {file}"
                    ));
                }
            }
        }
        if count > REQUESTS_SHOWN {
            self.journal.say(&format!("{} has {}.", folder.display(), counted(count - REQUESTS_SHOWN, "more request")));
        }
        Ok(())
    }
}

/// Each batch has a salt of its own, so that it is computed in full whatever the cache holds.
fn send(server: &Server, work: &Work) -> Result<()> {
    for Batch { requests, is_at_once, afterwards } in &work.batches {
        let salt = asking::new_salt();
        asking::send(server, requests, *is_at_once, &salt, 0)?;
        asking::send(server, afterwards, false, &salt, requests.len())?;
    }
    Ok(())
}

/// Switches the recording off if the dump outgrows `room`, and says whether it did.
fn within_room(dump: &Path, room: u64, work: impl FnOnce() -> Result<()>) -> (Result<()>, bool) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let guard = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                if disk::size_of(dump) > room {
                    return control::leave_command(dump, &Switch::OFF).is_ok();
                }
                std::thread::sleep(POLL);
            }
            false
        });
        let result = work();
        is_done.store(true, Ordering::Relaxed);
        (result, guard.join().unwrap_or(true))
    })
}

fn last_step(dump: &Path) -> Option<u64> {
    Dump::open(dump).ok()?.ranks.iter().filter_map(|rank| rank.steps.last().copied()).max()
}

/// Returns whether the dump has new steps and is whole.
fn wait_for_the_writer(path: &Path, earlier_steps: Option<u64>) -> bool {
    let (mut size, mut last_growth) = (0, Instant::now());
    while last_growth.elapsed() < WRITER_WAIT {
        std::thread::sleep(6 * POLL);
        let has_ended = |dump: Dump| dump.ranks.iter().all(|rank| !matches!(rank.ending, Ending::Torn(_)));
        if size != disk::size_of(path) {
            (size, last_growth) = (disk::size_of(path), Instant::now());
        } else if last_step(path) > earlier_steps && Dump::open(path).is_ok_and(has_ended) {
            return true;
        }
    }
    false
}
