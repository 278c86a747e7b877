//! The options of `probe run`, as its variables give them to an engine that has no Python.

use std::str::FromStr;

use super::switch::Command;
use crate::format::folder::{IfExists, Peers};
use crate::format::manifest::{Rows, Task, selects};
use crate::pattern::Pattern;
use crate::recorder::{self, OnFull, say};

/// An engine taps the points that it chooses, so whatever else the other run has is not missing in its dump.
pub const ANY_MODULE: &str = "*";
/// These need the Python package.
const NOT_READ: [&str; 10] = [
    "CONFIG",
    "FOLLOW",
    "GOLDEN",
    "REPLAY",
    "WATCH",
    "BACKWARD",
    "KEEP_WEIGHTS",
    "KV_CACHE",
    "SYNCHRONOUS",
    "ARENA_BYTES",
];

pub struct Options {
    pub recorder: recorder::Options,
    pub filter: Filter,
    pub command: Command,
}

#[derive(Default)]
pub struct Filter {
    pub steps: Vec<(u64, u64)>,
    modules: Vec<Pattern>,
    pub layers_only: bool,
}

impl Filter {
    /// The root is always recorded, since it holds the step's tokens.
    #[inline]
    pub fn admits(&self, path: &str) -> bool {
        let is_inside_a_layer = || path.split('.').rev().skip(1).any(|part| part.parse::<u64>().is_ok());
        let is_selected = self.modules.is_empty() || path.is_empty() || self.modules.iter().any(|it| it.covers(path));
        is_selected && !(self.layers_only && is_inside_a_layer())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// `read` gives `None` for text that is not what is `expected`.
fn option<T>(name: &str, expected: &str, read: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
    let name = format!("PROBE_{name}");
    variable(&name).map(|text| read(&text).ok_or(format!("{name} cannot be {text:?}: give {expected}"))).transpose()
}

fn number<T: FromStr>(name: &str) -> Result<Option<T>, String> {
    option(name, "a number", |text| text.parse().ok())
}

fn flag(name: &str) -> Result<Option<bool>, String> {
    option(name, "true or false", |text| match text {
        "0" | "1" => Some(text == "1"),
        _ => text.to_lowercase().parse().ok(),
    })
}

fn choice<T: Copy>(name: &str, choices: [(&str, T); 2]) -> Result<Option<T>, String> {
    let expected = format!("{} or {}", choices[0].0, choices[1].0);
    option(name, &expected, |text| choices.iter().find(|(word, _)| *word == text).map(|&(_, chosen)| chosen))
}

/// A list is JSON, or separated by commas.
fn items(text: &str) -> Vec<String> {
    match serde_json::from_str::<Vec<serde_json::Value>>(text) {
        Ok(items) => items.iter().map(|item| item.as_str().map_or(item.to_string(), String::from)).collect(),
        Err(_) => text.split(',').map(|item| item.trim().into()).collect(),
    }
}

fn ranges(name: &str) -> Result<Vec<(u64, u64)>, String> {
    let range = |text: &String| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last)
    };
    Ok(option(name, "numbers and ranges, as in 0,4-6", |text| items(text).iter().map(range).collect())?
        .unwrap_or_default())
}

impl Options {
    pub fn plain(mut recorder: recorder::Options) -> Self {
        recorder.manifest.modules = vec![ANY_MODULE.into()];
        Self { recorder, filter: Filter::default(), command: Command::ON }
    }

    /// `None` if this process is not to record.
    pub fn from_env() -> Result<Option<Self>, String> {
        let Some(path) = std::env::var_os("PROBE_DUMP_PATH").filter(|path| !path.is_empty()) else { return Ok(None) };
        let task = choice("TASK", [("tensor", Task::Tensor), ("statistics", Task::Statistics)])?;
        let Self { mut recorder, mut filter, mut command } =
            Self::plain(recorder::Options::new(path, task.unwrap_or_default()));
        let manifest = &mut recorder.manifest;
        let place = ["RANK", "WORLD_SIZE"].map(|name| variable(name)?.parse::<u32>().ok());
        if let [Some(rank), Some(world_size)] = place
            && rank < world_size
        {
            (manifest.rank, manifest.world_size) = (rank, world_size);
        }
        (manifest.steps, manifest.ranks, manifest.keep_last) = (ranges("STEP")?, ranges("RANK")?, number("KEEP_LAST")?);
        if !selects(&manifest.ranks, manifest.rank.into()) {
            return Ok(None);
        }
        if let Some(patterns) = variable("PROBE_MODULES").map(|text| items(&text)) {
            filter.modules = patterns.iter().map(|text| Pattern::new(text)).collect();
            manifest.modules = patterns;
        }
        let usual_rows = if filter.modules.is_empty() { Rows::Some } else { Rows::All };
        manifest.rows = choice("ROWS", [("all", Rows::All), ("some", Rows::Some)])?.unwrap_or(usual_rows);
        (filter.steps, filter.layers_only) = (manifest.steps.clone(), flag("LAYERS_ONLY")?.unwrap_or(false));
        recorder.max_bytes = number::<u64>("MAX_BYTES")?.map(|bytes| bytes / u64::from(manifest.world_size));
        recorder.queue_bytes = number("QUEUE_BYTES")?.unwrap_or(recorder.queue_bytes);
        recorder.on_full =
            choice("ON_FULL", [("drop", OnFull::Drop), ("block", OnFull::Block)])?.unwrap_or(OnFull::Drop);
        recorder.if_exists = IfExists::named(&variable("PROBE_IF_EXISTS").unwrap_or_default());
        recorder.peers = variable("PROBE_LAUNCH")
            .map(Peers::Launched)
            .or(variable("PROBE_RUN_ID").map(Peers::Named))
            .unwrap_or(Peers::Nobody);
        (command.on, command.request) =
            (flag("DUMP_ENABLE")?.unwrap_or(true), variable("PROBE_REQUEST").map(Into::into));
        for name in NOT_READ.into_iter().filter(|name| variable(&format!("PROBE_{name}")).is_some()) {
            say(&format!("--{} has no effect on an engine that runs no Python", name.to_lowercase().replace('_', "-")));
        }
        Ok(Some(Self { recorder, filter, command }))
    }
}
