//! YAML and JSON files that people write, in whichever encoding their editor chose.

use std::path::Path;

use probe_core::dump::open_regular;
use probe_core::error::Error as FileError;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// `expected` says what the file should look like.
pub fn read<T: DeserializeOwned>(path: &Path, expected: &str) -> Result<T> {
    if !path.exists() {
        return Err(FileError::Missing { path: path.to_owned() }.into());
    }
    serde_saphyr::from_reader(open_regular(path)?).map_err(|cause| {
        let cause = cause.without_snippet().to_string();
        Error::Request(format!("{}: {}; expected {expected}", path.display(), cause.lines().next().unwrap_or_default()))
    })
}
