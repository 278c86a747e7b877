//! Writes a dump call by call, with the real recorder and no framework.

use std::path::Path;
use std::time::Duration;

use half::bf16;
use ndarray::Array2;
use probe_core::dtype::Dtype;
use probe_core::format::manifest::Task;
use probe_core::format::record::{CallKind, Outcome, RowRun, Site, Weight};
use probe_core::recorder::{Keep, Options, Recorder, Slots, Snapshot, Track};
use probe_core::value::{Layout, Value};
use probe_core::view::View;

/// A row for each token.
pub type Matrix = Array2<f32>;

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Floats(&'a Matrix),
    Integers(&'a [usize], &'a [i64]),
    /// Something that the recorder cannot look into, such as a cache.
    Object(&'a str),
}

pub struct DumpBuilder {
    recorder: Recorder,
    track: Track,
    dtype: Dtype,
    pub step: u64,
}

impl DumpBuilder {
    /// All floats are stored as `dtype`, which is float32 or bfloat16.
    pub fn new(path: &Path, task: Task, dtype: Dtype) -> Self {
        let recorder = Recorder::open(Options::new(path, task));
        Self { track: recorder.track(), recorder, dtype, step: 0 }
    }

    /// As a kernel stores its result.
    pub fn rounded(&self, matrix: Matrix) -> Matrix {
        if self.dtype == Dtype::Bf16 { matrix.mapv(|number| bf16::from_f32(number).to_f32()) } else { matrix }
    }

    /// Says that the step's next rows are these tokens of a request.
    pub fn request(&self, name: &str, first_position: usize, tokens: &[i64]) {
        let run = RowRun {
            request: Some(name.into()),
            rows: tokens.len() as u64,
            first_position: Some(first_position as u64),
            tokens: tokens.to_vec(),
            earlier_tokens: Vec::new(),
        };
        self.recorder.rows(self.step, vec![run]);
    }

    pub fn weight(&self, module: &str, matrix: &Matrix) {
        let (layout, bytes) = self.encode(matrix);
        let tensor = self.snapshot(layout, &bytes, Keep::WEIGHT);
        self.recorder.weight(Weight { module: module.into(), name: "weight".into(), buffer: false, tensor });
    }

    pub fn enter(&mut self, path: &str, class: &str, inputs: &[Argument<'_>]) {
        let inputs = self.slots("input", inputs);
        self.track.enter_in(self.step, &Site::new(CallKind::Module, path, class), inputs);
    }

    pub fn leave(&mut self, outputs: &[Argument<'_>]) {
        let outputs = self.slots("output", outputs);
        self.track.exit(Outcome::Returned, outputs);
    }

    pub fn finish(self) {
        drop(self.track);
        assert!(self.recorder.close(Duration::from_secs(60)) && self.recorder.failure().is_none());
    }

    fn slots(&self, stem: &str, arguments: &[Argument<'_>]) -> Slots {
        let mut slots = Slots::default();
        for (index, &argument) in arguments.iter().enumerate() {
            let name = format!("{stem}.{index}");
            let (layout, bytes) = match argument {
                Argument::Floats(matrix) => self.encode(matrix),
                Argument::Integers(shape, numbers) => {
                    (Layout::contiguous(Dtype::I64, shape), numbers.iter().flat_map(|it| it.to_le_bytes()).collect())
                }
                Argument::Object(class) => {
                    slots.push(&name, Value::Opaque(class.into()));
                    continue;
                }
            };
            let keep = self.recorder.keep_for(&layout);
            slots.push(&name, Value::Tensor(self.snapshot(layout, &bytes, keep)));
        }
        slots
    }

    fn encode(&self, matrix: &Matrix) -> (Layout, Vec<u8>) {
        let bytes = if self.dtype == Dtype::Bf16 {
            matrix.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect()
        } else {
            matrix.iter().flat_map(|number| number.to_le_bytes()).collect()
        };
        (Layout::contiguous(self.dtype.clone(), matrix.shape()), bytes)
    }

    fn snapshot(&self, layout: Layout, bytes: &[u8], keep: Keep) -> Snapshot {
        self.recorder.snapshot(View::new(layout, bytes).expect("the bytes fit their layout"), keep)
    }
}
