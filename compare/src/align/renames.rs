//! msprobe's mapping files, applied by giving the golden run's calls the target's names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use probe_core::dump::{Bytes, Call, Dump, Rank, Side, Source, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Blob, Name};
use rustc_hash::FxHashMap;

use super::ranks;
use crate::base::select::Selection;
use crate::base::{Both, Error, Result, text_file};
use crate::import::{self, row_name};

type Pairs = BTreeMap<String, String>;

/// In each, the target's name comes first.
#[derive(Clone, Debug, Default)]
pub struct Renames {
    /// Rows, by their full names.
    data: Pairs,
    /// `<path>.<Class>`, or a part of it.
    cells: Pairs,
    /// For each class, its children.
    layers: BTreeMap<String, Pairs>,
    files: Vec<PathBuf>,
}

impl Renames {
    pub fn read(data: Option<&Path>, cells: Option<&Path>, layers: Option<&Path>) -> Result<Self> {
        let flat = |path: Option<&Path>| {
            path.map(|path| text_file::read(path, "lines of `target name: golden name`")).transpose()
        };
        let nested =
            layers.map(|path| text_file::read(path, "`Class:`, and under it lines of `target child: golden child`"));
        Ok(Self {
            data: flat(data)?.unwrap_or_default(),
            cells: flat(cells)?.unwrap_or_default(),
            layers: nested.transpose()?.unwrap_or_default(),
            files: [data, cells, layers].into_iter().flatten().map(Path::to_owned).collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    fn by_cells(&self, path: &str, class: &str) -> String {
        let text = format!("{path}.{class}");
        let part =
            || self.cells.iter().find(|(from, _)| text.contains(*from)).map(|(from, to)| text.replacen(from, to, 1));
        let mapped = self.cells.get(&text).cloned().or_else(part).unwrap_or(text);
        mapped.rsplit_once('.').map_or("", |(path, _)| path).into()
    }

    fn by_layers(&self, path: &str, classes: &FxHashMap<Name, Name>) -> String {
        let (parts, mut mapped, mut done): (Vec<&str>, Vec<&str>, _) = (path.split('.').collect(), Vec::new(), 0);
        while done < parts.len() {
            let class =
                if done == 0 { Some("TopLayer") } else { classes.get(&parts[..done].join(".")[..]).map(Name::as_str) };
            let children = class.and_then(|class| self.layers.get(class));
            // A child may be dotted, and the longest wins.
            let child = |end: usize| Some((end, children?.get(&parts[done..end].join("."))?.as_str()));
            let (end, name) = (done + 1..=parts.len()).rev().find_map(child).unwrap_or((done + 1, parts[done]));
            mapped.push(name);
            done = end;
        }
        mapped.join(".")
    }

    /// From each golden path to the target's, where they differ.
    fn paths(&self, target: &Rank) -> Result<FxHashMap<Name, Name>> {
        let mut classes = FxHashMap::default();
        for &number in target.steps.first().into_iter().chain(target.steps.last()) {
            let modules = target.step(number)?.calls.into_iter().filter(|call| call.site.kind == CallKind::Module);
            classes.extend(modules.map(|call| (call.site.name, call.site.class)));
        }
        let golden = |path: &Name, class: &Name| self.by_cells(&self.by_layers(path, &classes), class).into();
        Ok(classes
            .iter()
            .map(|(path, class)| (golden(path, class), path.clone()))
            .filter(|(from, to)| from != to)
            .collect())
    }

    /// Gives the golden run the target's names. Two step folders of another tool's pair whatever their numbers.
    pub(crate) fn apply(&self, dumps: &mut Both<Dump>) -> Result<()> {
        let lone_step = |dump: &Dump| match dump.ranks[0].manifest.steps[..] {
            [(first, last)] if first == last && import::origin(dump).is_some() => Some(first),
            _ => None,
        };
        let steps = dumps.as_ref().map(lone_step).complete().filter(|steps| !steps.are_equal());
        if steps.is_some() || !self.is_empty() {
            for pair in ranks::indexes(dumps.as_ref()) {
                dumps.golden.ranks[pair.golden] =
                    self.renamed(Both::from_fn(|run| &dumps[run].ranks[pair[run]]), steps)?;
            }
        }
        Ok(())
    }

    /// `steps` are two that pair although their numbers differ.
    fn renamed(&self, Both { target, golden }: Both<&Rank>, steps: Option<Both<u64>>) -> Result<Rank> {
        let renamed = Renamed {
            ranks: Both::new(target.clone(), golden.clone()),
            paths: self.paths(target)?,
            rows: self.data.clone(),
            steps,
        };
        let mut rank = golden.clone();
        rank.weights.iter_mut().for_each(|weight| renamed.rename(&mut weight.module));
        if let Some(Both { target: step, .. }) = steps {
            (rank.steps, rank.manifest.steps) = (vec![step], vec![(step, step)]);
        }
        // A file that names nothing is a mistake, and would pass for a comparison without it.
        let mut is_used = self.is_empty();
        for &number in rank.steps.iter().filter(|&&step| target.has_step(step)) {
            is_used = is_used || renamed.changed_step(number)?.1;
        }
        if !is_used {
            let files: Vec<_> = self.files.iter().map(|file| file.display().to_string()).collect();
            return Err(Error::Request(format!(
                "{}: no line pairs a name of the target's with another of the golden run's",
                files.join(", ")
            )));
        }
        Ok(Rank { source: Arc::new(renamed), ..rank })
    }
}

struct Renamed {
    ranks: Both<Rank>,
    paths: FxHashMap<Name, Name>,
    rows: Pairs,
    steps: Option<Both<u64>>,
}

/// Each row's call, side and slot.
fn rows_of(step: &Step) -> FxHashMap<String, (usize, Side, usize)> {
    let mut rows = FxHashMap::default();
    for picked in Selection::default().calls_in(step) {
        let call: &Call = &step.calls[picked.call];
        for side in [Side::Inputs, Side::Outputs] {
            let slots = call.slots(side).iter().enumerate();
            rows.extend(slots.map(|(index, slot)| (row_name(call, picked.repeat, slot), (picked.call, side, index))));
        }
    }
    rows
}

impl Renamed {
    fn rename(&self, path: &mut Name) {
        if let Some(ours) = self.paths.get(path) {
            *path = ours.clone();
        }
    }

    /// The step, and whether a mapping applied to it.
    fn changed_step(&self, number: u64) -> probe_core::error::Result<(Step, bool)> {
        let mut step = Step { number, ..self.ranks.golden.step(self.steps.map_or(number, |steps| steps.golden))? };
        let mut is_changed = step.calls.iter().any(|call| self.paths.contains_key(&call.site.name));
        let golden_rows = if self.rows.is_empty() { FxHashMap::default() } else { rows_of(&step) };
        step.calls.iter_mut().for_each(|call| self.rename(&mut call.site.name));
        if !self.rows.is_empty() {
            let target = self.ranks.target.step(number)?;
            let target_rows = rows_of(&target);
            let mut told = FxHashMap::default();
            for (ours, theirs) in
                self.rows.iter().filter_map(|(ours, theirs)| target_rows.get(ours).zip(golden_rows.get(theirs)))
            {
                // A call has one partner.
                if *told.entry(ours.0).or_insert(theirs.0) != theirs.0 || ours.1 != theirs.1 {
                    continue;
                }
                let (call, name) = (&mut step.calls[theirs.0], target.calls[ours.0].slots(ours.1)[ours.2].name.clone());
                let slots = if theirs.1 == Side::Inputs { &mut call.inputs } else { &mut call.outputs };
                let old = std::mem::replace(&mut slots[theirs.2].name, name.clone());
                let mut others =
                    slots.iter_mut().enumerate().filter(|(index, slot)| *index != theirs.2 && slot.name == name);
                others.next().into_iter().for_each(|(_, slot)| slot.name = old.clone());
                (call.stands_for, is_changed) = (Some(ours.0), true);
            }
        }
        Ok((step, is_changed))
    }
}

impl Source for Renamed {
    fn step(&self, number: u64) -> probe_core::error::Result<Step> {
        Ok(self.changed_step(number)?.0)
    }

    fn bytes(&self, blob: &Blob) -> probe_core::error::Result<Bytes<'_>> {
        self.ranks.golden.source.bytes(blob)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.ranks.golden.source.short_files()
    }
}
