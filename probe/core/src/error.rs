//! Why a dump could not be read or written. Each error names its file.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}{}", advice(path, cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error("{path}: no such file or folder")]
    Missing { path: PathBuf },
    #[error("{path}: the dump is empty: {reason}")]
    Empty { path: PathBuf, reason: String },
    #[error("{path}: not a probe dump: {reason}")]
    Foreign { path: PathBuf, reason: String },
    #[error("{path}: not a probe dump, but a folder of them; did you mean {first}?")]
    FolderOfRuns { path: PathBuf, first: PathBuf },
    #[error("{path}: cannot be read: {reason}")]
    Refused { path: PathBuf, reason: String },
    #[error("{path}: damaged file: {reason}")]
    Damaged { path: PathBuf, reason: String },
    #[error("{path}: there is not enough memory to read it: about {} MiB more must be free", bytes.div_ceil(1 << 20))]
    OutOfMemory { path: PathBuf, bytes: u64 },
    #[error("{path}: written in format version {found}, and this probe reads up to version {known}: upgrade probe")]
    Newer { path: PathBuf, found: u64, known: u32 },
    #[error("{path}: holds more than one run: {reason}")]
    MixedRuns { path: PathBuf, reason: String },
    /// One of the others in the words of another machine, or a failure to reach that machine.
    #[error("{0}")]
    Remote(String),
}

/// A dump may hold prompts, so only its owner can read it.
fn advice(path: &Path, cause: &io::Error) -> &'static str {
    let is_private = |path: &Path| std::fs::metadata(path).is_ok_and(|it| it.mode() & 0o044 == 0);
    if cause.kind() == io::ErrorKind::PermissionDenied && path.ancestors().any(is_private) {
        "; a dump is private to the user who recorded it, who can share it with `chmod -R a+rX DUMP`"
    } else {
        ""
    }
}

impl Error {
    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }

    pub fn refused(path: &Path, reason: impl ToString) -> Self {
        Self::Refused { path: path.to_owned(), reason: reason.to_string() }
    }

    pub fn out_of_memory(path: &Path, bytes: u64) -> Self {
        Self::OutOfMemory { path: path.to_owned(), bytes }
    }

    pub fn foreign(path: &Path, reason: impl ToString) -> Self {
        Self::Foreign { path: path.to_owned(), reason: reason.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_private_dump_that_cannot_be_read_gets_advice_on_sharing() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o700)).unwrap();
        let message =
            |cause: io::ErrorKind| Error::io(&folder.path().join("rank0/index.bin"))(cause.into()).to_string();
        assert!(message(io::ErrorKind::PermissionDenied).ends_with("share it with `chmod -R a+rX DUMP`"));
        assert!(!message(io::ErrorKind::StorageFull).contains("private"));
    }
}
