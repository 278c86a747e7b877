//! What the installed Paddle has, as its own Python says.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::program::Program;

/// Ops whose kernel has another name. An in-place op's kernel lacks the trailing underscore.
const KERNEL_NAMES: [(&str, &str); 10] = [
    ("assign_out", "assign"),
    ("det", "determinant"),
    ("disable_check_model_nan_inf", "check_model_nan_inf"),
    ("enable_check_model_nan_inf", "check_model_nan_inf"),
    ("hardshrink", "hard_shrink"),
    ("print", "print_kernel"),
    ("range_v2", "range_tensor"),
    ("reindex_graph", "graph_reindex"),
    ("trans_layout", "transpose"),
    ("tensorrt_engine", ""),
];
/// The executor runs these itself.
const WITHOUT_KERNEL: [&str; 7] =
    ["if", "while", "pylayer", "select_input", "select_output", "share_var", "has_elements"];

#[derive(Deserialize)]
pub struct Paddle {
    pub version: String,
    /// Such as `cpu` or `gpu:0`.
    pub device: String,
    pub registered: BTreeSet<String>,
    /// Keys such as `(CPU, Undefined(AnyLayout), float32)`.
    kernels: BTreeMap<String, Vec<String>>,
}

impl Paddle {
    /// `Ok(None)` if that Python has no Paddle.
    pub fn ask(python: &OsStr, program: &Program, libraries: &[PathBuf]) -> Result<Option<Self>, String> {
        let folder = tempfile::tempdir().map_err(|cause| format!("no temporary folder: {cause}"))?;
        let [script, question, answer] =
            ["ask_paddle.py", "question.json", "answer.json"].map(|name| folder.path().join(name));
        let libraries: Vec<_> = libraries.iter().map(|path| path.to_string_lossy()).collect();
        let text = serde_json::json!({"header": program.header, "ops": Vec::from_iter(program.ops.keys()), "libraries": libraries});
        let written =
            fs::write(&script, include_str!("ask_paddle.py")).and_then(|()| fs::write(&question, text.to_string()));
        written.map_err(|cause| format!("{}: {cause}", folder.path().display()))?;
        let output = match Command::new(python).args([&script, &question, &answer]).stdin(Stdio::null()).output() {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            output => output.map_err(|cause| format!("{}: {cause}", python.display()))?,
        };
        let errors = String::from_utf8_lossy(&output.stderr);
        match fs::read(&answer).ok().and_then(|text| serde_json::from_slice(&text).ok()) {
            Some(paddle) => Ok(Some(paddle)),
            None if errors.contains("No module named 'paddle'") => Ok(None),
            None => {
                let reason = errors
                    .lines()
                    .rfind(|line| line.contains("Error"))
                    .or(errors.lines().last())
                    .unwrap_or("no answer");
                Err(format!("{}: Paddle could not be asked about it: {}", program.path.display(), reason.trim()))
            }
        }
    }

    /// The types for which a built-in op has a kernel that can run here; `None` if it needs no kernel.
    pub fn kernel_dtypes(&self, op: &str) -> Option<BTreeSet<&str>> {
        let plain = op.trim_end_matches('_');
        let name = KERNEL_NAMES.iter().find(|(op, _)| *op == plain).map_or(plain, |(_, kernel)| kernel);
        if name.is_empty() || WITHOUT_KERNEL.contains(&plain) || name.ends_with("_sp") {
            return None;
        }
        let keys = [op, name].into_iter().filter_map(|name| self.kernels.get(name)).flatten();
        // A device falls back on the CPU's kernels, but not the other way round.
        let can_run = |key: &&String| {
            self.device != "cpu" || ["(CPU", "(ONEDNN", "(Undefined"].iter().any(|backend| key.starts_with(backend))
        };
        Some(keys.filter(can_run).filter_map(|key| key.strip_suffix(')')?.rsplit(", ").next()).collect())
    }
}
