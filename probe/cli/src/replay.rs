//! `probe replay`. Python runs the reference, and the rest is a comparison.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use probe_compare::{Both, import};

use crate::compare::{Judging, Results, page};
use crate::{Console, Exit};

/// Judge each op of one dump on its own, against a run on this CPU in higher precision
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  probe replay npu --model HuggingFaceTB/SmolLM2-135M-Instruct\n  probe replay npu-operators"
)]
pub struct Arguments {
    /// A dump of tensors
    dump: PathBuf,
    /// A Transformers model. Without it, the dump's operators are run again one by one
    #[arg(long, value_name = "NAME_OR_DIR")]
    model: Option<String>,
    /// The LoRA adapter that the target ran with, as PEFT saves it; or `none`
    #[arg(long, requires = "model", value_name = "NAME_OR_DIR")]
    adapter: Option<String>,
    /// Only these layers of the model, as in 3,10-12
    #[arg(long, requires = "model", value_delimiter = ',', value_parser = crate::selection::range)]
    layers: Vec<(u64, u64)>,
    /// Only this request, by the name that a verdict gives it. May be repeated
    #[arg(long, requires = "model", value_name = "NAME")]
    request: Vec<String>,
    /// Run the model on this device of PyTorch's, such as cuda:1
    #[arg(long, requires = "model", default_value = "cpu")]
    device: String,
    /// Rank the modules by how far their own error moves the output [default: if the target is quantised]
    #[arg(long, requires = "model", conflicts_with = "layers")]
    harm: bool,
    /// Keep the replay's own dump in this folder
    #[arg(long, value_name = "DIR")]
    dump_path: Option<PathBuf>,
    /// The Python that has precision-probe and torch [default: the one that probe is installed in, or python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    results: Results,
}

pub fn run(
    Arguments { dump, model, adapter, layers, request, device, harm, dump_path, python, judging, results }: Arguments,
    own_python: Option<OsString>,
    console: Console<'_>,
) -> Result<Exit> {
    results.check(&[vec![dump.as_path()], judging.inputs()].concat())?;
    let (target, scratch) = (import::open(&dump)?, tempfile::Builder::new().prefix("probe-replay-").tempdir()?);
    let python = python.or(own_python).unwrap_or_else(|| "python3".into());
    let flags = dump_path.is_some().then(|| judging.words());
    let (wanted, answer) = (dump_path.unwrap_or(scratch.path().join("replay")), scratch.path().join("answer"));
    let job = serde_json::json!({
        "steps": judging.step, "layers": layers, "requests": request, "device": device, "harm": harm, "adapter": adapter
    });
    let mut command = Command::new(&python);
    command
        .args(["-m", "precision_probe._replay"])
        .args([&dump, &wanted, scratch.path()])
        .arg(job.to_string())
        .args(&model);
    let status = command
        .env_remove("PROBE_DUMP_PATH")
        .stdout(Stdio::null())
        .status()
        .with_context(|| format!("cannot run {}", python.display()))?;
    let answer = std::fs::read_to_string(answer).unwrap_or(format!("{} could not run the replay", python.display()));
    if !status.success() {
        bail!(answer);
    }
    let comparison = judging.compare(Both::new(target, import::open(answer.as_ref())?), results.options())?;
    console.show(&page(&comparison.report), &comparison.report)?;
    results.write(comparison, model.as_deref(), flags)
}
