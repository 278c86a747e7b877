//! Finds a checkpoint on this machine. Nothing is downloaded.

use std::env;
use std::path::{Path, PathBuf};

/// `name` is a folder, or a model's name in Hugging Face's cache.
pub fn folder_of(name: &str) -> Option<PathBuf> {
    if Path::new(name).is_dir() {
        return Some(name.into());
    }
    let model = cache()?.join(format!("models--{}", name.replace('/', "--")));
    let revision = std::fs::read_to_string(model.join("refs/main")).ok()?;
    Some(model.join("snapshots").join(revision.trim())).filter(|folder| folder.is_dir())
}

fn cache() -> Option<PathBuf> {
    let under = |variable: &str, rest: &str| Some(Path::new(&env::var_os(variable)?).join(rest));
    under("HF_HUB_CACHE", "")
        .or_else(|| under("HF_HOME", "hub"))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| under("HOME", ".cache/huggingface/hub"))
}
