//! One folder, one run: finds the folder that a process may write to.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::create_private;
use crate::error::{Error, Result};

pub const RUN_FILE: &str = "run.json";

/// Who else belongs in this process's folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Peers {
    #[default]
    Nobody,
    /// Processes that run at the same time and give the same key, such as their rendezvous address.
    Concurrent(String),
    /// Any process that was given this run id.
    Named(String),
    /// The same, where processes may know no rank: one whose number is taken gets the next that is free.
    Launched(String),
}

#[derive(Serialize, Deserialize)]
struct RunFile {
    run: String,
    peers: Peers,
    /// Seconds since 1970.
    created: f64,
}

pub struct Claim {
    pub root: PathBuf,
    /// This process's own folder inside the root.
    pub folder: PathBuf,
    pub run: String,
    pub rank: u32,
    /// Locked for as long as the process records, which tells a late rank that the run goes on.
    _presence: File,
}

/// Takes `wanted`, or else the first of `wanted-2`, `wanted-3`, … that is free or belongs to this run.
pub fn claim(wanted: &Path, rank: u32, peers: &Peers) -> Result<Claim> {
    private_folder().recursive(true).create(wanted).map_err(Error::io(wanted))?;
    // `.` and `..` have no name to add a number to.
    let named = match wanted.file_name() {
        Some(_) => wanted.components().collect(),
        None => wanted.canonicalize().map_err(Error::io(wanted))?,
    };
    let mut root = named.clone();
    for number in 2u64.. {
        if let Some(claim) = try_claim(&root, rank, peers)? {
            return Ok(claim);
        }
        let mut sibling = named.clone().into_os_string();
        sibling.push(format!("-{number}"));
        root = sibling.into();
    }
    unreachable!("a file system runs out of room before the numbers do")
}

fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

fn try_claim(root: &Path, rank: u32, peers: &Peers) -> Result<Option<Claim>> {
    if root.exists() && !root.is_dir() {
        return Ok(None);
    }
    private_folder().recursive(true).create(root).map_err(Error::io(root))?;
    let path = root.join(RUN_FILE);
    // In this order: a peer makes the run file before its folder, so a folder without the file is not a peer's.
    if holds_recordings(root)? && !path.exists() {
        return Ok(None);
    }
    let (presence, run) = match create_private(&path) {
        Ok(file) => found_run(file, &path, peers)?,
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => match join_run(&path, peers) {
            Some(joined) => joined,
            None => return Ok(None),
        },
        Err(error) => return Err(error),
    };
    for rank in rank..=if matches!(peers, Peers::Launched(_)) { u32::MAX } else { rank } {
        let folder = root.join(format!("rank{rank}"));
        match private_folder().create(&folder) {
            Ok(()) => return Ok(Some(Claim { root: root.to_owned(), folder, run, rank, _presence: presence })),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(Error::io(&folder)(cause)),
        }
    }
    Ok(None)
}

/// Sets a folder aside for the processes that will be given `id`, and returns it.
pub fn reserve(wanted: &Path, id: &str) -> Result<PathBuf> {
    let claim = claim(wanted, 0, &Peers::Launched(id.into()))?;
    fs::remove_dir(&claim.folder).map_err(Error::io(&claim.folder))?;
    Ok(claim.root)
}

/// `step<N>` folders are msprobe's.
fn holds_recordings(root: &Path) -> Result<bool> {
    let numbered = |name: &str, prefix| name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u64>().is_ok());
    let mut names = fs::read_dir(root).map_err(Error::io(root))?.flatten().map(|entry| entry.file_name());
    Ok(names.any(|name| name.to_str().is_some_and(|name| numbered(name, "rank") || numbered(name, "step"))))
}

fn found_run(mut file: File, path: &Path, peers: &Peers) -> Result<(File, String)> {
    lock(&file, libc::LOCK_SH);
    let run = format!("{:016x}", RandomState::new().hash_one((std::process::id(), SystemTime::now())));
    let text = serde_json::json!(RunFile { run: run.clone(), peers: peers.clone(), created: now() }).to_string();
    file.write_all(text.as_bytes()).map_err(Error::io(path))?;
    Ok((file, run))
}

fn join_run(path: &Path, peers: &Peers) -> Option<(File, String)> {
    if *peers == Peers::Nobody {
        return None;
    }
    // The founder may be between making the file and filling it.
    let read = || serde_json::from_slice::<RunFile>(&fs::read(path).ok()?).ok();
    let theirs = (0..100).find_map(|_| {
        read().or_else(|| {
            std::thread::sleep(Duration::from_millis(10));
            None
        })
    })?;
    let file = File::open(path).ok()?;
    let concurrent = || process_start().is_some_and(|start| start <= theirs.created) || is_held(&file);
    let belongs = theirs.peers == *peers && (matches!(peers, Peers::Named(_) | Peers::Launched(_)) || concurrent());
    belongs.then(|| {
        lock(&file, libc::LOCK_SH);
        (file, theirs.run)
    })
}

pub fn is_in_use(root: &Path) -> bool {
    root.join(RUN_FILE).is_file() && File::open(root.join(RUN_FILE)).is_ok_and(|file| is_held(&file))
}

fn is_held(file: &File) -> bool {
    !lock(file, libc::LOCK_EX | libc::LOCK_NB) && std::io::Error::last_os_error().kind() == ErrorKind::WouldBlock
}

fn lock(file: &File, operation: libc::c_int) -> bool {
    // SAFETY: flock takes no pointers, and the descriptor is open for as long as `file` lives.
    unsafe { libc::flock(file.as_raw_fd(), operation) == 0 }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Known on Linux only, which counts it in hundredths of a second since boot.
fn process_start() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let ticks: f64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
    Some(now() - uptime + ticks / 100.0)
}
