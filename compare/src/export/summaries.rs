//! A dump as task `statistics` would have recorded it: small enough to carry to the other machine.

use std::path::Path;

use probe_core::dump::{Dump, Ending, Rank, Side, Step};
use probe_core::format::manifest::{Manifest, Task, selects};
use probe_core::format::record::{RunRecord, StepRecord, Weight};
use probe_core::format::sink::Sink;
use probe_core::format::writer::Writer;
use probe_core::pixels::LayerWidths;
use probe_core::recorder::Keep;
use probe_core::value::{Content, Name, Slot, Tensor, content_hash};
use probe_core::{logits, summary};

use super::{Exported, in_new_folder};
use crate::base::select::Selection;
use crate::{Error, Result};

pub fn summaries(dump: &Dump, selection: &Selection, out: &Path) -> Result<Exported> {
    if selection.op.is_some() {
        return Err(Error::Request("a dump of summaries keeps every op; choose by --step and --rank only".into()));
    }
    let steps = selection.steps_of(dump)?;
    in_new_folder(out, || {
        let mut tensors = 0;
        for steps in steps.chunk_by(|a, b| a.0.number() == b.0.number()) {
            let rank = steps[0].0;
            let narrowed = |asked: &Vec<_>, recorded: &Vec<_>| if asked.is_empty() { recorded } else { asked }.clone();
            let manifest = Manifest {
                task: Task::Statistics,
                steps: narrowed(&selection.steps, &rank.manifest.steps),
                ranks: narrowed(&selection.ranks, &rank.manifest.ranks),
                ..rank.manifest.clone()
            };
            let folder = out.join(format!("rank{}", rank.number()));
            let writer = in_new_folder(&folder, || Ok(Writer::create(&folder, &manifest)?))?;
            let mut layer_widths = LayerWidths::default();
            let of_layers = rank.weights.iter().filter(|weight| weight.name == Name::from("weight"));
            of_layers.for_each(|weight| layer_widths.add_weight(&weight.tensor.layout.shape));
            let mut copy = Copy { rank, writer, layer_widths, tensors: 0 };
            for &(_, number) in steps {
                copy.step(rank.step(number)?)?;
            }
            tensors += copy.finish(&selection.steps)?;
        }
        Ok(Exported { tensors, ..Exported::default() })
    })
}

struct Copy<'a> {
    rank: &'a Rank,
    writer: Writer,
    layer_widths: LayerWidths,
    tensors: usize,
}

impl Copy<'_> {
    fn step(&mut self, step: Step) -> Result<()> {
        if !step.rows.is_empty() {
            self.writer.step_record(step.number, StepRecord::Rows(step.rows))?;
        }
        for record in step.key.map(StepRecord::Key).into_iter().chain(step.states.into_iter().map(StepRecord::State)) {
            self.writer.step_record(step.number, record)?;
        }
        for (index, side) in step.timeline {
            let (id, call) = (index as u64, &step.calls[index]);
            let slots = self.slots(call.slots(side), side)?;
            let record = match (side, call.outcome.clone()) {
                (Side::Outputs, Some(outcome)) => {
                    StepRecord::Exit { call: id, outcome, outputs: slots, dropped: call.dropped }
                }
                _ => {
                    let parent = call.parent.map(|parent| parent as u64);
                    StepRecord::Enter { call: id, parent, thread: call.thread, site: call.site.clone(), inputs: slots }
                }
            };
            self.writer.step_record(step.number, record)?;
            if let (Side::Inputs, Some(stated)) = (side, &call.stated) {
                self.writer.step_record(step.number, StepRecord::Stated { call: id, stated: stated.clone() })?;
            }
        }
        Ok(())
    }

    fn slots(&mut self, slots: &[Slot], side: Side) -> Result<Vec<Slot>> {
        let mut copies = Vec::new();
        for Slot { name, value } in slots {
            copies.push(Slot { name: name.clone(), value: value.clone().try_map(|tensor| self.tensor(tensor))? });
            if let Some(tensor) = value.tensor().filter(|_| side == Side::Outputs) {
                copies.extend(self.likeliest(&name.to_string(), tensor)?);
            }
        }
        Ok(copies)
    }

    fn likeliest(&mut self, slot: &str, tensor: &Tensor) -> Result<Option<Slot>> {
        if !logits::are_logits(slot, &tensor.layout, self.rank.vocabulary()) {
            return Ok(None);
        }
        let bytes = match (&tensor.likeliest, self.rank.elements(tensor)?) {
            (Some(blob), _) => self.rank.source.bytes(blob)?.to_vec(),
            (None, Some(elements)) => logits::likeliest(&tensor.layout, &elements),
            (None, None) => return Ok(None),
        };
        Ok(Some(self.writer.store_likeliest(slot, &tensor.layout, &bytes)?))
    }

    fn tensor(&mut self, mut tensor: Tensor) -> Result<Tensor> {
        self.tensors += 1;
        if tensor.is_reported_only() {
            let folder = self.rank.folder.display();
            return Err(Error::Request(format!(
                "{folder}: it holds statistics, from which no sketch can be made; carry it as it is"
            )));
        }
        // Another tool's statistics are rounded, and those of format 1 lack the significant bits.
        if let Some(bytes) = self.rank.elements(&tensor)? {
            tensor.hash = Some(content_hash(&bytes));
            tensor.stats = tensor.layout.dtype.is_numeric().then(|| summary::stats(&tensor.layout, &bytes));
        }
        let keep = Keep::for_task(Task::Statistics, &tensor.layout).among_layers(&self.layer_widths, &tensor.layout);
        tensor.content = match (tensor.content, keep) {
            (Content::Elements(blob), Keep::Elements) => {
                let bytes = self.rank.source.bytes(&blob)?;
                Content::Elements(self.writer.store(&bytes, content_hash(&bytes))?)
            }
            (Content::Elements(blob), Keep::SummaryByPixel) => {
                let summary = summary::summarize_by_pixel(&tensor.layout, &self.rank.source.bytes(&blob)?);
                self.writer.store_pixel_sketch(&summary.sketch, &summary.channels)?
            }
            (mut content @ (Content::PixelSketch { blob, .. } | Content::Thinned { blob, .. }), _) => {
                let copy = self.writer.store(&self.rank.source.bytes(&blob)?, blob.hash)?;
                content.blob_mut().into_iter().for_each(|blob| *blob = copy);
                content
            }
            _ => match self.rank.sketch(&tensor, keep.groups(&tensor.layout))? {
                Some(sketch) => self.writer.store_sketch(&sketch)?,
                None => Content::Absent,
            },
        };
        // What had been reduced to a summary is now all that is asked for.
        tensor.gap &= keep == Keep::Elements || tensor.content == Content::Absent;
        Ok(tensor)
    }

    fn weights(&mut self, weights: &[Weight]) -> Result<()> {
        for weight in weights {
            let tensor = self.tensor(weight.tensor.clone())?;
            self.writer.run_record(RunRecord::Weight(Weight { tensor, ..weight.clone() }))?;
        }
        Ok(())
    }

    /// Gaps and a lost tail carry over, so that the copy never looks more whole than its source.
    fn finish(mut self, steps: &[(u64, u64)]) -> Result<usize> {
        let (rank, tensors) = (self.rank, self.tensors);
        self.weights(&rank.weights)?;
        for update in &rank.updates {
            self.writer.run_record(RunRecord::WeightsFrom { step: update.step })?;
            self.weights(&update.weights)?;
        }
        for alarm in &rank.watch.alarms {
            self.writer.run_record(RunRecord::Alarm(alarm.clone().into()))?;
        }
        if rank.watch.tally != Default::default() {
            self.writer.run_record(RunRecord::Watched(rank.watch.tally))?;
        }
        for table in &rank.tables {
            self.writer.run_record(RunRecord::Table(table.clone()))?;
        }
        for (class, &role) in &rank.class_roles {
            self.writer.run_record(RunRecord::ClassRole { class: class.clone(), role })?;
        }
        if let Some(mesh) = rank.mesh {
            self.writer.run_record(RunRecord::Mesh(mesh))?;
        }
        for &gap in &rank.gaps {
            if selects(steps, gap.first_step)
                || steps.iter().any(|(first, _)| (gap.first_step..=gap.last_step).contains(first))
            {
                self.writer.run_record(RunRecord::Gap(gap))?;
            }
        }
        match &rank.ending {
            Ending::Closed => self.writer.run_record(RunRecord::End { failure: None })?,
            Ending::Failed(reason) => self.writer.run_record(RunRecord::End { failure: Some(reason.clone()) })?,
            Ending::Torn(_) => {}
        }
        self.writer.flush()?;
        Ok(tensors)
    }
}
