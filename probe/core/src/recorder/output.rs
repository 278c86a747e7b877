//! The end of the writer thread's work: straight into the files, or through a comparison first.

use super::encoder::Encoder;
use super::growth::Growth;
use super::positions::Positions;
use super::queue::Entry;
use super::screen::Screen;
use super::snapshot::Snapshot;
use crate::error::Result;
use crate::format::record::{CallKind, RowRun, RunRecord, StepRecord};
use crate::format::sink::Sink;
use crate::format::writer::Writer;

pub(super) trait Destination: Sink + Sized {
    fn files(&mut self) -> &mut Writer;

    /// `next` is the step whose record comes now; `None` if no step is running.
    fn before(_: &mut Encoder<Self>, _next: Option<u64>) -> Result<()> {
        Ok(())
    }

    /// Whether it wants no more steps.
    fn is_done(&self) -> bool {
        false
    }
}

impl Destination for Writer {
    fn files(&mut self) -> &mut Writer {
        self
    }
}

impl Destination for Screen {
    fn files(&mut self) -> &mut Writer {
        &mut self.writer
    }

    fn before(encoder: &mut Encoder<Self>, next: Option<u64>) -> Result<()> {
        if next.is_none_or(|step| encoder.writer.is_full_before(step)) {
            encoder.writer.judge_held_steps()?;
            encoder.forget_what_is_stored();
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.has_diverged
    }
}

pub(super) struct Output<D> {
    encoder: Encoder<D>,
    growth: Growth,
    thins: bool,
    /// The rows that the engine has listed last, with their step.
    listed: (u64, Vec<RowRun>),
}

impl<D: Destination> Output<D> {
    pub fn new(destination: D, growth: Growth, thins: bool) -> Self {
        Self { encoder: Encoder::new(destination), growth, thins, listed: Default::default() }
    }

    pub fn is_done(&self) -> bool {
        self.encoder.writer.is_done()
    }

    /// Why there is no room for this entry, if so.
    pub fn reason_to_stop(&mut self, entry: &Entry) -> Option<String> {
        let slots = match entry {
            Entry::Step(_, StepRecord::Enter { inputs: slots, .. } | StepRecord::Exit { outputs: slots, .. }) => {
                &slots[..]
            }
            _ => &[],
        };
        let bytes =
            slots.iter().filter_map(|slot| slot.value.tensor()?.held.elements()).map(|it| it.len() as u64).sum();
        self.growth.reason_to_stop(self.encoder.writer.files().bytes_written(), bytes)
    }

    pub fn write(&mut self, entry: Entry) -> Result<()> {
        match entry {
            Entry::Step(step, record) => self.step_record(step, record),
            Entry::Run(record) => {
                if matches!(record, RunRecord::Idle { .. } | RunRecord::End { .. }) {
                    D::before(&mut self.encoder, None)?;
                }
                self.encoder.run_record(record)
            }
            Entry::Flush | Entry::Batch(_) => Ok(()),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.encoder.writer.files().flush()
    }

    fn step_record(&mut self, step: u64, record: StepRecord<Snapshot>) -> Result<()> {
        D::before(&mut self.encoder, Some(step))?;
        let mut new_tokens = 0;
        let wants_positions = self.thins || self.growth.counts_tokens();
        match &record {
            StepRecord::Rows(runs) if self.thins => self.listed = (step, runs.clone()),
            StepRecord::Enter { parent: None, site, inputs, .. }
                if wants_positions && site.kind == CallKind::Module =>
            {
                let positions = Positions::of_pass(inputs, if self.listed.0 == step { &self.listed.1 } else { &[] });
                new_tokens = positions.as_ref().map_or(0, |positions| positions.of_tokens.iter().flatten().count());
                if self.thins {
                    self.encoder.thinner.begin_pass(positions.as_ref());
                }
            }
            _ => {}
        }
        self.growth.see(step, self.encoder.writer.files().bytes_written(), new_tokens);
        self.encoder.step_record(step, record)
    }
}
