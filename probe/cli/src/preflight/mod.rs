//! `probe preflight`.

mod analysis;
mod paddle;
mod program;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use probe_compare::base::words::counted;

use analysis::{Kind, Preflight, preflight};

use crate::terminal::{BAD, GOOD, Page, UNSURE};
use crate::{Exit, files};

/// Say whether an exported Paddle program will load here
#[derive(clap::Args)]
#[command(after_help = "Example:\n  probe preflight model/inference.json --library custom_ops.so")]
pub struct Arguments {
    /// The program's .json file, or the folder that holds it
    model: PathBuf,
    /// A library of custom ops to load first. May be repeated
    #[arg(long, value_name = "FILE")]
    library: Vec<PathBuf>,
    /// The Python that has Paddle [default: the one that probe is installed in, or python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
    /// Write the result as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(arguments: Arguments, own_python: Option<OsString>) -> Result<Exit> {
    files::check(&[&arguments.json], &[&arguments.model])?;
    let python = arguments.python.or(own_python).unwrap_or_else(|| "python3".into());
    let result = preflight(&arguments.model, &python, &arguments.library)?;
    let exit = match (&result.paddle, result.findings.is_empty()) {
        (None, _) => Exit::Inconclusive,
        (_, true) => Exit::Fine,
        (_, false) => Exit::Finding,
    };
    page(&result, exit).print()?;
    files::write_json(arguments.json.as_ref(), &result)?;
    Ok(exit)
}

fn page(result: &Preflight, exit: Exit) -> Page {
    let mut page = Page::default();
    let style = match exit {
        Exit::Fine => GOOD,
        Exit::Finding => BAD,
        _ => UNSURE,
    };
    page.styled(style, &result.summary);
    for finding in &result.findings {
        let op = &finding.op;
        let mut lines = vec![
            ("problem", finding.message.clone()),
            ("used", format!("{}, first as op {}", counted(op.count, "time"), op.position)),
        ];
        if finding.kind == Kind::NotRegistered && op.outputs > 0 {
            lines.push((
                "seen as",
                format!("op [] kernel output args (0) defs should equal op outputs ({})", op.outputs),
            ));
        }
        lines.push(("to do", finding.advice.into()));
        page.gap();
        page.labelled(&lines);
    }
    page.gap();
    let ops: Vec<String> = result.ops.iter().map(|op| format!("{} ({})", op.op, op.count)).collect();
    page.line(&format!("Its ops: {}.", ops.join(", ")));
    page
}
