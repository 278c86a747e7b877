//! One step of an engine.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use super::tensor::tensors_or_gap;
use super::{Op, Outputs, Record, Recording, State, Tensor};
use crate::format::record::{CallKind, Outcome, RowRun, Site};
use crate::recorder::{Slots, Snapshot, Track};
use crate::value::{Layout, Value};
use crate::view::View;
use crate::watch::note::ROWS_WITH_LOGITS;

/// One step.
pub struct Pass(Progress);

enum Progress {
    Off,
    /// It is recorded only if it serves a request whose id holds `wanted`.
    Waiting {
        recording: Arc<Recording>,
        step: u64,
        wanted: Arc<str>,
        rows: Vec<RowRun>,
    },
    Open(Open),
}

struct Open {
    recording: Arc<Recording>,
    track: Track,
    step: u64,
    /// The calls that have begun and not ended.
    calls: Vec<Call>,
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Recorded,
    /// The filter leaves it out.
    LeftOut,
}

impl Open {
    fn new(recording: Arc<Recording>, step: u64) -> Self {
        recording.switch.count_recorded(step);
        Self { track: recording.recorder.track(), recording, step, calls: Vec::new() }
    }

    fn slots(&self, stem: &str, value: &(impl Record + ?Sized)) -> Slots {
        let (recorder, tensors) = (&self.recording.recorder, tensors_or_gap(value));
        let mut slots = Slots::default();
        for (index, Tensor { dtype, shape, bytes }) in tensors.iter().enumerate() {
            let layout = Layout::contiguous(dtype.clone(), shape);
            let name = match (stem, index) {
                ("input", 0) => Cow::from("input.0"),
                ("output", 0) => Cow::from("output.0"),
                _ => format!("{stem}.{index}").into(),
            };
            let keep = recorder.keep_for(&layout);
            if layout.bytes() != bytes.len() {
                slots.push(&name, Value::Tensor(Snapshot::lost(layout)));
            } else if let Some(view) = View::new(layout, bytes).filter(|view| !slots.push_if_small(&name, view, keep)) {
                slots.push(&name, Value::Tensor(recorder.snapshot(view, keep)));
            }
        }
        slots
    }

    /// An operator goes with the module that it runs in.
    fn admit(&mut self, site: &Site) -> bool {
        let filter = &self.recording.filter;
        let is_wanted = match site.kind {
            CallKind::Operator => !filter.layers_only && self.calls.last() != Some(&Call::LeftOut),
            _ => filter.admits(site.name.as_str()),
        };
        self.calls.push(if is_wanted { Call::Recorded } else { Call::LeftOut });
        is_wanted
    }

    fn enter(&mut self, Op { site, statement }: Op, input: &(impl Record + ?Sized)) {
        if self.admit(&site) {
            let inputs = self.slots("input", input);
            self.track.enter_stated(self.step, &site, inputs, statement);
        }
    }

    fn exit<E: Display>(&mut self, result: Result<&(impl Record + ?Sized), E>) -> Outputs {
        if self.calls.pop() != Some(Call::Recorded) {
            return Outputs::default();
        }
        Outputs(match result {
            Ok(output) => self.track.exit_stated(Outcome::Returned, self.slots("output", output)),
            Err(error) => self.track.exit_stated(Outcome::Raised(error.to_string().into()), Slots::default()),
        })
    }

    fn save(&mut self, name: &str, outcome: Outcome, outputs: Slots) {
        self.track.enter_in(self.step, &Site::new(CallKind::Saved, name, ""), Slots::default());
        self.track.exit(outcome, outputs);
    }
}

impl Pass {
    pub(super) fn off() -> Self {
        Self(Progress::Off)
    }

    pub(super) fn new(recording: Arc<Recording>, step: u64, wanted: Option<Arc<str>>) -> Self {
        Self(match wanted {
            Some(wanted) => Progress::Waiting { recording, step, wanted, rows: Vec::new() },
            None => Progress::Open(Open::new(recording, step)),
        })
    }

    #[inline]
    fn open(&mut self) -> Option<&mut Open> {
        if let Progress::Open(open) = &mut self.0 { Some(open) } else { None }
    }

    /// Whether its calls are recorded. Under `--request`, that is known once its requests have been named.
    pub fn is_recording(&self) -> bool {
        matches!(self.0, Progress::Open(_))
    }

    /// Whether a module of this path would be recorded, so that an engine need not fetch what would not.
    pub fn wants(&self, path: &str) -> bool {
        matches!(&self.0, Progress::Open(open) if open.recording.filter.admits(path))
    }

    /// Runs a module, and records what goes in and comes out. Give it the path that it has in PyTorch.
    #[inline]
    pub fn module<T: Record, E: Display>(
        &mut self,
        path: &str,
        input: &impl Record,
        run: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        if let Some(open) = self.open() {
            let site = Site::new(CallKind::Module, path, "");
            if open.admit(&site) {
                open.track.enter_in(open.step, &site, open.slots("input", input));
            }
        }
        let result = run(self);
        self.exit(result.as_ref());
        result
    }

    /// Runs a call as [`Pass::module`] does, and states what is known about it. `op` runs only while recording is on.
    ///
    /// ```
    /// use probe_core::engine::{Axis, Op, Probe, Role};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let probe = Probe::tensors(folder.path());
    /// let mut pass = probe.pass();
    /// let x = vec![1.0f32, -2.0];
    /// let relu = || Op::operator("relu").role(Role::Elementwise).output_axes(0, &[Axis::Channel]);
    /// let (y, of_relu) = pass.op(relu, &x, |_| Ok::<_, String>(vec![x[0].max(0.0), x[1].max(0.0)]))?;
    /// let add = || Op::operator("add").role(Role::Sum).source(1, &of_relu, 0);
    /// let (sum, _) = pass.op(add, &[&x, &y], |_| Ok::<_, String>(vec![x[0] + y[0], x[1] + y[1]]))?;
    /// assert_eq!(sum, [2.0, -2.0]);
    /// # assert!(probe.close());
    /// # Ok::<_, String>(())
    /// ```
    #[inline]
    pub fn op<T: Record, E: Display>(
        &mut self,
        op: impl FnOnce() -> Op,
        input: &impl Record,
        run: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<(T, Outputs), E> {
        self.enter(op, input);
        let result = run(self);
        let recorded = self.exit(result.as_ref());
        Ok((result?, recorded))
    }

    /// The first half of [`Pass::op`], for an engine that cannot run its call in a closure.
    #[inline]
    pub fn enter(&mut self, op: impl FnOnce() -> Op, input: &(impl Record + ?Sized)) {
        if let Some(open) = self.open() {
            open.enter(op(), input);
        }
    }

    /// Ends the innermost call that was entered.
    #[inline]
    pub fn exit<E: Display>(&mut self, result: Result<&(impl Record + ?Sized), E>) -> Outputs {
        self.open().map(|open| open.exit(result)).unwrap_or_default()
    }

    /// Records that the step as a whole has failed.
    pub fn fail(&mut self, error: impl Display) {
        if let Some(open) = self.open() {
            open.save("forward", Outcome::Raised(error.to_string().into()), Slots::default());
        }
    }

    /// States what tells this step from the others, such as a diffusion model's timestep.
    pub fn key(&mut self, key: f64) {
        if let Some(open) = self.open() {
            open.recording.recorder.key(open.step, key);
        }
    }

    /// States that this step has read or written state that outlives it. `state` runs only while recording is on.
    pub fn state(&mut self, state: impl FnOnce() -> State) {
        if let Some(open) = self.open() {
            open.recording.recorder.state(open.step, state());
        }
    }

    /// Records any value under a name.
    #[inline]
    pub fn save(&mut self, name: &str, value: &(impl Record + ?Sized)) {
        if let Some(open) = self.open() {
            open.save(name, Outcome::Returned, open.slots("output", value));
        }
    }

    /// States which of the step's rows get logits, unless those are each request's last.
    pub fn rows_with_logits(&mut self, rows: &[u32]) {
        if let Some(open) = self.open() {
            let bytes: Vec<u8> = rows.iter().flat_map(|row| row.to_le_bytes()).collect();
            let slots = open.slots("output", &[Tensor::new("uint32", &[rows.len()], &bytes[..])][..]);
            open.track.enter_in(open.step, &Site::new(CallKind::Note, ROWS_WITH_LOGITS, ""), Slots::default());
            open.track.exit(Outcome::Returned, slots);
        }
    }

    /// Says that the step's next rows are these tokens of a request, so that runs can be lined up by token.
    pub fn request(&mut self, name: &str, first_position: u64, tokens: &[u32]) {
        self.list(name, first_position, tokens, &[]);
    }

    /// The same for a request that begins behind tokens which no recorded step has computed for it, as after a hit in a cache.
    pub fn request_after(&mut self, name: &str, earlier_tokens: &[u32], tokens: &[u32]) {
        self.list(name, earlier_tokens.len() as u64, tokens, earlier_tokens);
    }

    fn list(&mut self, name: &str, first_position: u64, tokens: &[u32], earlier_tokens: &[u32]) {
        let widened = |tokens: &[u32]| tokens.iter().map(|&token| token.into()).collect();
        let run = || RowRun {
            request: Some(name.into()),
            rows: tokens.len() as u64,
            first_position: Some(first_position),
            tokens: widened(tokens),
            earlier_tokens: widened(earlier_tokens),
        };
        match &mut self.0 {
            Progress::Off => {}
            Progress::Open(open) => open.recording.recorder.rows(open.step, vec![run()]),
            Progress::Waiting { recording, step, wanted, rows } => {
                rows.push(run());
                if name.contains(&**wanted) {
                    recording.recorder.rows(*step, std::mem::take(rows));
                    self.0 = Progress::Open(Open::new(recording.clone(), *step));
                }
            }
        }
    }
}
