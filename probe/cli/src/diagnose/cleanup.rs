//! Leaves no process behind and no server recording, however a diagnosis ends.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::pid_t;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::{control, terminal};

pub const POLL: Duration = Duration::from_millis(50);
/// An engine needs time to close its dump and to give its card back.
const GRACE: Duration = Duration::from_secs(40);
const GRACE_AFTER_A_SIGNAL: Duration = Duration::from_secs(5);
const KILL_WAIT: Duration = Duration::from_secs(10);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// A shell that became this process may have left it children, and those are the user's.
static INHERITED: OnceLock<BTreeSet<pid_t>> = OnceLock::new();
/// The dump of a server that has been switched on. The lock is also held while a command is started.
static SWITCHED_ON: Mutex<Option<PathBuf>> = Mutex::new(None);

fn switched_on() -> MutexGuard<'static, Option<PathBuf>> {
    SWITCHED_ON.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn watch_for_signals() -> Result<()> {
    INHERITED.get_or_init(|| descendants(&BTreeSet::new()));
    // A daemon that a command leaves behind then becomes our child, and so can be found.
    // SAFETY: this option takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    std::thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        IS_INTERRUPTED.store(true, Ordering::SeqCst);
        let dump = switched_on();
        terminal::complain("interrupted; stopping what was started");
        if let Some(dump) = &*dump {
            let _ = control::leave_command(dump, &control::Switch::OFF);
        }
        end_descendants(GRACE_AFTER_A_SIGNAL);
        std::process::exit(128 + signal);
    });
    Ok(())
}

/// After a signal, what fails has failed because of it, and the signal's thread ends the process.
pub fn give_way_to_a_signal() {
    while IS_INTERRUPTED.load(Ordering::SeqCst) {
        std::thread::park();
    }
}

pub fn note_switched_on(dump: Option<&Path>) {
    *switched_on() = dump.map(Path::to_owned);
}

pub fn spawn(command: &mut Command) -> std::io::Result<Child> {
    let _no_signal_meanwhile = switched_on();
    // SIGKILL leaves us no time to clean up, so the kernel is asked to tell the command.
    // SAFETY: prctl is safe to call between fork and exec, and this option takes no pointers.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, SIGTERM);
            Ok(())
        })
    };
    command.spawn()
}

/// Commands run one at a time, so all of our descendants are of the one that is to end.
pub fn end_commands() {
    end_descendants(GRACE);
}

fn ours() -> BTreeSet<pid_t> {
    descendants(INHERITED.get_or_init(BTreeSet::new))
}

pub fn has_descendants() -> bool {
    !ours().is_empty()
}

fn end_descendants(grace: Duration) {
    // SAFETY: kill takes no pointers.
    let send = |signal| ours().into_iter().for_each(|id| _ = unsafe { libc::kill(id, signal) });
    // SIGINT is what a terminal would send, and a shell has its background jobs ignore it.
    for (signal, wait) in [(SIGINT, grace / 2), (SIGTERM, grace / 2), (SIGKILL, KILL_WAIT)] {
        send(signal);
        let sent = Instant::now();
        while sent.elapsed() < wait && has_descendants() {
            std::thread::sleep(POLL);
        }
    }
    // SAFETY: waitpid may be given a null pointer.
    while unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) } > 0 {}
}

/// Each living process, with its parent.
pub fn parents() -> BTreeMap<pid_t, pid_t> {
    let of_process = |entry: std::fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = std::fs::read(entry.path().join("stat")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let fields: Vec<&str> = status.rsplit_once(')')?.1.split_whitespace().collect();
        // A process whose first thread has ended looks like a zombie, and holds its card until the others have.
        let (state, parent, threads) = (*fields.first()?, fields.get(1)?.parse().ok()?, *fields.get(17)?);
        (state != "Z" || threads != "1").then_some((id, parent))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(of_process).collect()
}

fn descendants(spared: &BTreeSet<pid_t>) -> BTreeSet<pid_t> {
    let (parents, own) = (parents(), std::process::id() as pid_t);
    let is_ours = |&id: &pid_t| {
        let line = std::iter::successors(Some(id), |id| parents.get(id).copied()).take(parents.len());
        id != own && line.take_while(|id| !spared.contains(id)).any(|id| id == own)
    };
    parents.keys().copied().filter(is_ours).collect()
}
