//! `probe view`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use probe_compare::diagnose::check::check;
use probe_compare::{Both, Options};
use probe_viewer::{Server, Site, Study};

use crate::Exit;
use crate::compare::{self, Judging};
use crate::msprobe::Mappings;
use crate::terminal::{self, Page, QUIET};

/// Browse a dump, or a comparison of two, from a server on this machine
#[derive(clap::Args)]
#[command(after_help = "It runs until Ctrl-C.\n\nExample:\n  probe view npu gpu")]
pub struct Arguments {
    /// The dump under suspicion, such as the NPU's
    target: PathBuf,
    /// The dump that is trusted; without it, the target is checked by itself
    golden: Option<PathBuf>,
    #[command(flatten)]
    judging: Judging,
    #[command(flatten)]
    mappings: Mappings,
    /// Measure on the nodes of this Ray cluster, where the ranks are: HOST:PORT, or auto
    #[arg(long, value_name = "ADDRESS", requires = "golden")]
    ray: Option<String>,
    /// The port on 127.0.0.1 [default: 7707, or any free one]
    #[arg(long)]
    port: Option<u16>,
    /// Leave out tensor values, prompts and token ids
    #[arg(long)]
    redact: bool,
}

pub fn run(
    Arguments { target, golden, judging, mappings, ray, port, redact }: Arguments,
    python: Option<OsString>,
) -> Result<Exit> {
    // Before the work, so that a long comparison does not end on a port that is taken.
    let server = Server::bind(port).with_context(|| format!("cannot listen on 127.0.0.1:{}", port.unwrap_or(0)))?;
    let mut page = Page::default();
    let site = match golden.or(judging.exact.then(|| target.clone())) {
        Some(golden) => {
            let options =
                Options { redact, renames: mappings.renames()?, keeps_every_step: true, ..Options::default() };
            let comparison =
                judging.compare(compare::open(&Both { target, golden }, ray.as_deref(), python)?, options)?;
            page.line(&comparison.report.summary);
            Site::of_comparison(comparison, redact)
        }
        None => {
            let target = probe_compare::open(&target, redact)?;
            let checkup = terminal::with_progress("checking", |progress| check(&target, redact, progress))?;
            page.line(&checkup.summary);
            Site::new(vec![target], Study::Check(checkup), redact)
        }
    };
    page.gap();
    let tunnel = format!("ssh -N -L {0}:127.0.0.1:{0} {1}", server.port, ssh_destination());
    page.labelled(&[("open", server.url()), ("from another machine, first run", tunnel)]);
    page.gap();
    page.styled(QUIET, "Ctrl-C stops the server.");
    server.run(site, || drop(page.print()))?.context("the server stopped")?;
    Ok(Exit::Fine)
}

/// The address that this shell's own ssh connection came in by, or else the host's name.
fn ssh_destination() -> String {
    let user = env::var("USER").map(|user| format!("{user}@")).unwrap_or_default();
    let connection = env::var("SSH_CONNECTION").unwrap_or_default();
    match connection.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, host, "22"] => format!("{user}{host}"),
        [_, _, host, port] => format!("-p {port} {user}{host}"),
        _ => format!("{user}{}", fs::read_to_string("/proc/sys/kernel/hostname").as_deref().unwrap_or("HOST").trim()),
    }
}
