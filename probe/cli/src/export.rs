//! `probe export`.

use std::path::PathBuf;

use anyhow::Result;
use probe_compare::base::losses;
use probe_compare::base::words::{counted, sentence};
use probe_compare::export;
use probe_compare::import;

use crate::Exit;
use crate::selection::Picking;
use crate::terminal::{Page, UNSURE};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// A folder with a file for each tensor
    Npy,
    /// One file
    Safetensors,
    /// A small dump with no float tensors in it, which compares like the whole one
    Summaries,
}

/// Write tensors as .npy or safetensors, or a small dump of summaries to carry to another machine
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  probe export npu layers.7.mlp --step 0 -o mlp.safetensors\n  probe export npu --format summaries -o npu-small"
)]
pub struct Arguments {
    #[command(flatten)]
    picking: Picking,
    /// A new file or folder
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// [default: safetensors if the output's name ends so, or else npy]
    #[arg(long)]
    format: Option<Format>,
}

pub fn run(Arguments { picking, output, format }: Arguments) -> Result<Exit> {
    let is_bundle = output.extension().is_some_and(|extension| extension == "safetensors");
    let format = format.unwrap_or(if is_bundle { Format::Safetensors } else { Format::Npy });
    let (dump, selection) = (import::open(&picking.dump)?, picking.selection());
    let (exported, converted_to) = match format {
        Format::Npy => (export::npy(&dump, &selection, &output)?, "float32, which is exact, or raw bytes"),
        Format::Safetensors => (export::safetensors(&dump, &selection, &output)?, "raw bytes"),
        Format::Summaries => (export::summaries(&dump, &selection, &output)?, ""),
    };
    let mut page = Page::default();
    let what = if format == Format::Summaries { "the summaries of " } else { "" };
    page.line(&format!("Wrote {what}{} to {}.", counted(exported.tensors, "tensor"), output.display()));
    if exported.converted > 0 {
        page.line(&format!(
            "Stored {} as {converted_to}: the format lacks the dtype.",
            counted(exported.converted, "tensor")
        ));
    }
    if exported.without_elements > 0 {
        page.line(&format!(
            "Left out {} whose elements were not recorded.",
            counted(exported.without_elements, "tensor")
        ));
    }
    losses::of(&dump, "the dump").iter().for_each(|loss| page.styled(UNSURE, &sentence(&loss.clause)));
    page.print().map(|()| Exit::Fine)
}
