//! `probe replay`. Python runs the reference, and the rest is a comparison.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use probe_compare::{Both, Comparison, Options, import};
use probe_core::dump::Dump;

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

impl Arguments {
    /// Returns the target and its replay. Without `--dump-path`, that lies in `scratch`.
    fn replay(&self, own_python: Option<OsString>, scratch: &Path, may_download: bool) -> Result<Both<Dump>> {
        let Self { dump, model, adapter, layers, request, device, harm, judging, .. } = self;
        let target = import::open(dump)?;
        let python = self.python.clone().or(own_python).unwrap_or_else(|| "python3".into());
        let wanted = self.dump_path.clone().unwrap_or(scratch.join("replay"));
        let job = serde_json::json!({
            "steps": judging.step, "layers": layers, "requests": request, "device": device, "harm": harm, "adapter": adapter
        });
        let mut command = Command::new(&python);
        command.args(["-m", "precision_probe._replay"]).args([dump, &wanted, scratch]).arg(job.to_string()).args(model);
        if !may_download {
            command.env("HF_HUB_OFFLINE", "1");
        }
        let status = command
            .env_remove("PROBE_DUMP_PATH")
            .stdout(Stdio::null())
            .status()
            .with_context(|| format!("cannot run {}", python.display()))?;
        let answer = std::fs::read_to_string(scratch.join("answer"));
        let answer = answer.unwrap_or(format!("{} could not run the replay", python.display()));
        if !status.success() {
            bail!(answer);
        }
        Ok(Both::new(target, import::open(answer.as_ref())?))
    }

    /// It keeps all that an HTML report needs, and prints nothing. It needs `--dump-path`.
    pub(crate) fn comparison_for_a_report(
        self,
        own_python: Option<OsString>,
        may_download: bool,
    ) -> Result<Comparison> {
        let dumps = self.replay(own_python, new_scratch()?.path(), may_download)?;
        self.judging.compare(dumps, Options { keeps_every_step: true, ..self.results.options() })
    }
}

fn new_scratch() -> std::io::Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix("probe-replay-").tempdir()
}

pub fn run(arguments: Arguments, own_python: Option<OsString>, console: Console<'_>) -> Result<Exit> {
    arguments.results.check(&[vec![arguments.dump.as_path()], arguments.judging.inputs()].concat())?;
    let scratch = new_scratch()?;
    let dumps = arguments.replay(own_python, scratch.path(), true)?;
    let Arguments { model, dump_path, judging, results, .. } = arguments;
    let flags = dump_path.is_some().then(|| judging.words());
    let comparison = judging.compare(dumps, results.options())?;
    console.show(&page(&comparison.report), &comparison.report)?;
    results.write(comparison, model.as_deref(), flags)
}
