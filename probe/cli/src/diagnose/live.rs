//! Finds the dump of a server on this machine that runs under `probe run --off`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libc::pid_t;

use super::cleanup;

const LISTENING: &str = "0A";

pub fn dump_behind(url: &str) -> Option<PathBuf> {
    let (host, port) = url.split('/').nth(2)?.rsplit_once(':')?;
    if !["127.0.0.1", "localhost", "[::1]", "0.0.0.0"].contains(&host) {
        return None;
    }
    let (sockets, parents) = (sockets_on(port.parse().ok()?), cleanup::parents());
    let listener = parents.keys().copied().find(|&id| holds_any(id, &sockets))?;
    // A process that renames itself may write over its environment, and a shell above it still has that.
    std::iter::successors(Some(listener), |id| parents.get(id).copied()).take(parents.len()).find_map(dump_that_is_off)
}

/// As the links in `/proc/PID/fd` name them.
fn sockets_on(port: u16) -> Vec<PathBuf> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, LISTENING, _, _, _, _, _, inode, ..] if address.ends_with(&format!(":{port:04X}")) => {
            Some(format!("socket:[{inode}]").into())
        }
        _ => None,
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect()
}

fn holds_any(process: pid_t, sockets: &[PathBuf]) -> bool {
    let mut files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    files.any(|file| fs::read_link(file.path()).is_ok_and(|link| sockets.contains(&link)))
}

fn dump_that_is_off(process: pid_t) -> Option<PathBuf> {
    let environment = fs::read(format!("/proc/{process}/environ")).ok()?;
    let value = |name: &[u8]| environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(name));
    let is_off = value(b"PROBE_DUMP_ENABLE=")?.eq_ignore_ascii_case(b"false");
    value(b"PROBE_DUMP_PATH=").filter(|_| is_off).map(|path| OsStr::from_bytes(path).into())
}
