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

/// What to do with a folder that holds another run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfExists {
    #[default]
    Sibling,
    Error,
    /// Only a dump of ours, and only one that nobody is writing.
    Replace,
}

impl IfExists {
    /// By the option's word, which its parser has checked.
    pub fn named(word: &str) -> Self {
        match word {
            "error" => Self::Error,
            "replace" => Self::Replace,
            _ => Self::Sibling,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct RunFile {
    run: String,
    peers: Peers,
    /// Seconds since 1970.
    created: f64,
    /// The folder has the name that was asked for, and is no sibling of that.
    #[serde(default)]
    asked_for: bool,
}

impl RunFile {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_reader(std::io::BufReader::new(crate::dump::open_regular(path).ok()?)).ok()
    }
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

/// Takes `wanted` if that is free or belongs to this run.
pub fn claim(wanted: &Path, rank: u32, peers: &Peers, if_exists: IfExists) -> Result<Claim> {
    private_folder().recursive(true).create(wanted).map_err(Error::io(wanted))?;
    if if_exists == IfExists::Sibling {
        return claim_first_free(wanted, rank, peers);
    }
    // Otherwise a second rank could remove what the first has just begun.
    let folder = File::open(wanted).map_err(Error::io(wanted))?;
    lock(&folder, libc::LOCK_EX);
    if let Some(claim) = try_claim(wanted, true, rank, peers)? {
        return Ok(claim);
    }
    if is_in_use(wanted) {
        return Err(taken(wanted, "another run is being recorded there"));
    }
    check_free(wanted, if_exists)?;
    remove_run(wanted)?;
    try_claim(wanted, true, rank, peers)?
        .ok_or_else(|| taken(wanted, "it holds another tool's dump, which is never replaced"))
}

/// Fails where [`claim`] is sure to. A run that is still going may be this process's own.
pub fn check_free(wanted: &Path, if_exists: IfExists) -> Result<()> {
    let is_ours = wanted.join(RUN_FILE).exists();
    if !wanted.is_dir() || is_in_use(wanted) || !(is_ours || holds_recordings(wanted)?) {
        return Ok(());
    }
    match if_exists {
        IfExists::Error => Err(taken(wanted, "it holds another run, and if_exists is \"error\"")),
        IfExists::Replace if !is_ours => Err(taken(wanted, "it holds a dump that is not ours to replace")),
        _ => Ok(()),
    }
}

fn taken(path: &Path, why: &str) -> Error {
    Error::io(path)(std::io::Error::new(ErrorKind::AlreadyExists, why))
}

/// Whatever else the user keeps in the folder stays.
fn remove_run(root: &Path) -> Result<()> {
    for entry in fs::read_dir(root).map_err(Error::io(root))?.flatten() {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if is_numbered(&name, "rank") {
            fs::remove_dir_all(&path).map_err(Error::io(&path))?;
        } else if name == "control.json" || (name.starts_with("control-") && name.ends_with(".step")) {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
    }
    fs::remove_file(root.join(RUN_FILE)).map_err(Error::io(root))
}

/// The first of `wanted`, `wanted-2`, `wanted-3`, … that can be had.
fn claim_first_free(wanted: &Path, rank: u32, peers: &Peers) -> Result<Claim> {
    // `.` and `..` have no name to add a number to.
    let named = match wanted.file_name() {
        Some(_) => wanted.components().collect(),
        None => wanted.canonicalize().map_err(Error::io(wanted))?,
    };
    let mut root = named.clone();
    for number in 2u64.. {
        if let Some(claim) = try_claim(&root, root == named, rank, peers)? {
            return Ok(claim);
        }
        let mut sibling = named.clone().into_os_string();
        sibling.push(format!("-{number}"));
        root = sibling.into();
    }
    unreachable!("a file system runs out of room before the numbers do")
}

/// All runs that were meant for the same folder as this one, itself among them. The latest comes last.
pub fn runs_of_one_name(root: &Path) -> Vec<PathBuf> {
    let meant_for = |root: &Path| {
        let (run, name) = (RunFile::read(&root.join(RUN_FILE))?, root.file_name()?.to_string_lossy());
        let numbered = name.rsplit_once('-').filter(|(_, number)| !run.asked_for && number.parse::<u64>().is_ok());
        Some((numbered.map_or(&name[..], |(first, _)| first).to_owned(), run.created))
    };
    let (Some((name, _)), Some(parent)) = (meant_for(root), root.parent()) else { return Vec::new() };
    let entries = fs::read_dir(parent.join(".")).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let beside = entries.filter(|entry| entry.to_string_lossy().starts_with(&name)).map(|entry| parent.join(entry));
    let mut runs: Vec<(f64, PathBuf)> = beside
        .filter_map(|path| meant_for(&path).filter(|(other, _)| *other == name).map(|(_, created)| (created, path)))
        .collect();
    runs.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    runs.into_iter().map(|(_, path)| path).collect()
}

fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

fn try_claim(root: &Path, asked_for: bool, rank: u32, peers: &Peers) -> Result<Option<Claim>> {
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
        Ok(file) => found_run(file, &path, asked_for, peers)?,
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
pub fn reserve(wanted: &Path, id: &str, if_exists: IfExists) -> Result<PathBuf> {
    let claim = claim(wanted, 0, &Peers::Launched(id.into()), if_exists)?;
    fs::remove_dir(&claim.folder).map_err(Error::io(&claim.folder))?;
    Ok(claim.root)
}

fn is_numbered(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u64>().is_ok())
}

/// `step<N>` folders are msprobe's.
fn holds_recordings(root: &Path) -> Result<bool> {
    let mut names = fs::read_dir(root).map_err(Error::io(root))?.flatten().map(|entry| entry.file_name());
    Ok(names.any(|name| name.to_str().is_some_and(|name| is_numbered(name, "rank") || is_numbered(name, "step"))))
}

fn found_run(mut file: File, path: &Path, asked_for: bool, peers: &Peers) -> Result<(File, String)> {
    lock(&file, libc::LOCK_SH);
    let run = format!("{:016x}", RandomState::new().hash_one((std::process::id(), SystemTime::now())));
    let text =
        serde_json::json!(RunFile { run: run.clone(), peers: peers.clone(), created: now(), asked_for }).to_string();
    file.write_all(text.as_bytes()).map_err(Error::io(path))?;
    Ok((file, run))
}

fn join_run(path: &Path, peers: &Peers) -> Option<(File, String)> {
    if *peers == Peers::Nobody {
        return None;
    }
    // The founder may be between making the file and filling it.
    let theirs = (0..100).find_map(|_| {
        RunFile::read(path).or_else(|| {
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
