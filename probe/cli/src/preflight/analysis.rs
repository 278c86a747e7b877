//! Whether an exported Paddle program will load on this machine.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::paddle::Paddle;
use super::program::Uses;
use probe_compare::base::words::{counted, some_of};
use probe_compare::{Error, Result};

const DIALECTS: [(&str, &str); 5] =
    [("0", "builtin"), ("1", "pd_op"), ("2", "cf"), ("3", "custom_op"), ("4", "pd_dist")];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    NotRegistered,
    NoKernel,
}

#[derive(Clone, Debug, Serialize)]
pub struct Op {
    pub op: String,
    pub custom: bool,
    pub count: usize,
    /// Of the first use: its number in each block on the way in, as in `10/0`.
    pub position: String,
    pub outputs: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub op: Op,
    pub kind: Kind,
    pub message: String,
    pub advice: &'static str,
}

#[derive(Clone, Debug, Serialize)]
pub struct Preflight {
    pub summary: String,
    /// Its version, or `None` if there is no Paddle to ask.
    pub paddle: Option<String>,
    pub findings: Vec<Finding>,
    pub ops: Vec<Op>,
}

fn describe(stored: &str, uses: &Uses) -> Op {
    let (dialect, name) = stored.split_once('.').unwrap_or(("", stored));
    let op = DIALECTS
        .iter()
        .find(|(id, _)| *id == dialect)
        .map_or(stored.into(), |(_, dialect)| format!("{dialect}.{name}"));
    Op {
        custom: op.starts_with("custom_op."),
        op,
        count: uses.count,
        position: uses.first.clone(),
        outputs: uses.outputs,
    }
}

fn judge(paddle: &Paddle, stored: &str, uses: &Uses) -> Option<Finding> {
    let (op, version) = (describe(stored, uses), &paddle.version);
    let (kind, message, advice) = if paddle.registered.contains(stored) {
        let available = paddle.kernel_dtypes(stored.strip_prefix("1.")?)?;
        let lacking = if available.is_empty() { "".into() } else { format!("{} ", lacking_dtype(uses, &available)?) };
        let message = format!("{} has no {lacking}kernel for {} in Paddle {version}", op.op, paddle.device);
        (
            Kind::NoKernel,
            message,
            "Run it on the kind of device that it was exported for, or export the model again on this machine.",
        )
    } else if op.custom {
        let advice = "Install the package that provides it, built for this device, and load it before the predictor (check with --library). \
                      If it has no build for this device, export the model again on this machine.";
        (Kind::NotRegistered, format!("{} is not registered in Paddle {version}", op.op), advice)
    } else {
        let advice = "Install the Paddle version that exported the model, or export it again with this one.";
        (Kind::NotRegistered, format!("{} does not exist in Paddle {version}", op.op), advice)
    };
    Some(Finding { op, kind, message, advice })
}

/// Which of its values picks an op's kernel differs from op to op, so only a use whose floats are all 16-bit counts.
fn lacking_dtype(uses: &Uses, available: &BTreeSet<&str>) -> Option<&'static str> {
    let takes_any = available.iter().any(|dtype| dtype.starts_with("Undefined"));
    let is_used_alone =
        |short: &str| uses.dtypes.iter().any(|all| all.contains(short) && !all.contains("f32") && !all.contains("f64"));
    let narrow = [("f16", "float16"), ("bf16", "bfloat16")].into_iter();
    narrow
        .filter(|_| !takes_any)
        .find(|(short, long)| is_used_alone(short) && !available.contains(long))
        .map(|(_, long)| long)
}

/// `libraries` hold custom ops, and are loaded first.
pub fn preflight(model: &Path, python: &OsStr, libraries: &[PathBuf]) -> Result<Preflight> {
    let program = super::program::read(model)?;
    let locate = |path: &PathBuf| path.canonicalize().map_err(probe_core::error::Error::io(path));
    let libraries = libraries.iter().map(locate).collect::<std::result::Result<Vec<_>, _>>()?;
    let paddle = Paddle::ask(python, &program, &libraries).map_err(Error::Request)?;
    let ops: Vec<Op> = program.ops.iter().map(|(stored, uses)| describe(stored, uses)).collect();
    let findings: Vec<Finding> =
        program.ops.iter().filter_map(|(stored, uses)| judge(paddle.as_ref()?, stored, uses)).collect();
    let (path, custom) = (program.path.display(), some_of(ops.iter().filter(|op| op.custom).map(|op| &op.op), 20));
    let summary = match (&paddle, &findings[..]) {
        (None, _) => {
            let needs = if custom.is_empty() { "no custom op".into() } else { format!("these custom ops: {custom}") };
            format!("{} has no Paddle to ask, but {path} needs {needs}.", python.display())
        }
        (Some(paddle), []) => format!(
            "Paddle {} has all {} of {path}, with kernels for {}.",
            paddle.version,
            counted(ops.len(), "op"),
            paddle.device
        ),
        (_, [only]) => format!("{path} will not run here: {}.", only.message),
        (_, [first, rest @ ..]) => format!(
            "{path} will not run here: {}, and there is more wrong with {}.",
            first.message,
            counted(rest.len(), "other op")
        ),
    };
    Ok(Preflight { summary, paddle: paddle.map(|paddle| paddle.version), findings, ops })
}
