//! Reads one rank's folder in our own format. Sizes are checked here, so that later code can trust them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::de::DeserializeOwned;

use super::bytes::{Bytes, read_at};
use super::segments::{Segments, open_regular};
use super::{Call, Ending, Rank, Source, Step, Unverified, Watch, WeightUpdate, statements, updates, version1};
use crate::channels::ChannelSketch;
use crate::error::{Error, Result};
use crate::format::frame::{HEADER_BYTES, Header};
use crate::format::manifest::Manifest;
use crate::format::record::{RunRecord, StepRecord};
use crate::format::{BREADCRUMB, INDEX, breadcrumb, segment_name, wire};
use crate::summary::Sketch;
use crate::thinned;
use crate::value::{Blob, Content, Layout, MAX_DIMENSIONS, Tensor, Value};

const MAX_BREADCRUMB_BYTES: u64 = 1 << 20;

struct Frame {
    offset: u64,
    header: Header,
}

struct Log {
    folder: PathBuf,
    index: PathBuf,
    version: u64,
    steps: BTreeMap<u64, Vec<Frame>>,
    segments: Segments,
    /// Its writer closed it, and so had made every file that the index names.
    is_finished: bool,
    short_segments: Mutex<BTreeSet<u32>>,
}

pub fn open(folder: &Path) -> Result<Rank> {
    let (mut manifest, version) = Manifest::read(folder)?;
    let index = folder.join(INDEX);
    let file = open_regular(&index)?;
    let (mut steps, mut weights, mut gaps) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), Vec::new());
    let (mut tables, mut ending) = (Vec::new(), None);
    let (mut class_roles, mut mesh, mut idle_step) = (BTreeMap::new(), None, None);
    let (mut updates, mut watch) = (Vec::<WeightUpdate>::new(), Watch::default());
    for frame in whole_frames(&file, &index)? {
        if let Some(step) = frame.header.step {
            steps.entry(step).or_default().push(frame);
            continue;
        }
        for record in frame.records::<wire::RunRecord>(&file, &index)? {
            match RunRecord::from(record) {
                RunRecord::Weight(weight) => updates.last_mut().map_or(&mut weights, |it| &mut it.weights).push(weight),
                RunRecord::WeightsFrom { step } => updates.push(WeightUpdate { step, weights: Vec::new() }),
                RunRecord::Alarm(alarm) => watch.alarms.push(*alarm),
                RunRecord::Watched(tally) => watch.tally = tally,
                RunRecord::Gap(gap) => gaps.push(gap),
                RunRecord::Table(table) => tables.push(table),
                RunRecord::Discard { step } => drop(steps.remove(&step)),
                RunRecord::Setting { name, value } => drop(manifest.settings.insert(name.into(), value.into())),
                RunRecord::End { failure } => ending = Some(failure.map_or(Ending::Closed, Ending::Failed)),
                RunRecord::Idle { step } => idle_step = Some(step),
                RunRecord::ClassRole { class, role } => drop(class_roles.insert(class, role)),
                RunRecord::Mesh(stated) => {
                    stated.check().map_err(|reason| Error::damaged(&index, reason))?;
                    mesh = Some(stated);
                }
            }
        }
    }
    if version == 1 {
        idle_step = version1::take_idle_step(&mut manifest);
    }
    let segments = Segments::open(folder, ending.is_some())?;
    let is_finished = ending == Some(Ending::Closed);
    let ending = ending.unwrap_or_else(|| unclosed_ending(folder, idle_step, steps.keys().last().copied()));
    let log = Log {
        folder: folder.to_owned(),
        index,
        version,
        steps,
        segments,
        is_finished,
        short_segments: Mutex::default(),
    };
    // A job may have a thousand ranks, and all are open at once.
    weights.shrink_to_fit();
    tables.shrink_to_fit();
    let mut updates = updates::only_changes(&mut weights, updates);
    for weight in weights.iter_mut().chain(updates.iter_mut().flat_map(|update| &mut update.weights)) {
        log.check(&mut weight.tensor)?;
    }
    Ok(Rank {
        folder: folder.to_owned(),
        manifest,
        steps: log.steps.keys().copied().collect(),
        weights,
        updates,
        watch,
        tables,
        class_roles,
        mesh,
        gaps,
        ending,
        source: Arc::new(log),
    })
}

/// An engine that was killed while it had nothing to do has lost nothing.
fn unclosed_ending(folder: &Path, idle_step: Option<u64>, last_step: Option<u64>) -> Ending {
    let bytes = read_breadcrumb(folder);
    let trails = breadcrumb::parse(&bytes);
    let was_idle = trails.is_empty() && breadcrumb::latest_step(&bytes) <= last_step;
    if last_step.is_some() && idle_step == last_step && was_idle { Ending::Closed } else { Ending::Torn(trails) }
}

/// The breadcrumb is a hint on top of the index, so a dump without one still opens.
fn read_breadcrumb(folder: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    let read =
        open_regular(&folder.join(BREADCRUMB)).map(|file| file.take(MAX_BREADCRUMB_BYTES).read_to_end(&mut bytes));
    if matches!(read, Ok(Ok(_))) { bytes } else { Vec::new() }
}

/// Stops at a torn tail: a frame that runs past the end, or the zeros that a crashed file system leaves.
fn whole_frames(file: &File, path: &Path) -> Result<Vec<Frame>> {
    let len = file.metadata().map_err(Error::io(path))?.len();
    let (mut frames, mut offset, mut bytes) = (Vec::new(), 0, [0; HEADER_BYTES]);
    while offset + HEADER_BYTES as u64 <= len {
        file.read_exact_at(&mut bytes, offset).map_err(Error::io(path))?;
        if bytes == [0; HEADER_BYTES] {
            break;
        }
        let header = Header::parse(&bytes).map_err(|reason| frame_error(path, offset, &reason))?;
        let end = offset + (HEADER_BYTES + header.stored_len) as u64;
        if end > len {
            break;
        }
        frames.push(Frame { offset, header });
        offset = end;
    }
    Ok(frames)
}

fn frame_error(path: &Path, offset: u64, reason: &str) -> Error {
    Error::damaged(path, format!("the frame at offset {offset}: {reason}"))
}

impl Frame {
    fn records<R: DeserializeOwned>(&self, file: &File, path: &Path) -> Result<Vec<R>> {
        let body = read_at(file, path, self.offset + HEADER_BYTES as u64, self.header.stored_len)?;
        self.header.records(&body).map_err(|reason| frame_error(path, self.offset, &reason))
    }
}

impl Log {
    /// Refuses sizes that disagree, and turns a payload that was cut off into a gap.
    fn check(&self, tensor: &mut Tensor) -> Result<()> {
        let layout = &tensor.layout;
        let dimensions = layout.shape.len();
        if dimensions > MAX_DIMENSIONS || dimensions != layout.strides.len() {
            return Err(Error::damaged(&self.index, format!("a tensor has {dimensions} dimensions that do not fit")));
        }
        let is_sketch_of = |layout: &Layout, groups: usize, blob: Blob, more: usize| {
            (layout.rows().min(1)..=layout.rows()).contains(&groups)
                && blob.len == Sketch::bytes_for(layout, groups).saturating_add(more) as u64
        };
        let sound = match tensor.content {
            Content::Absent => true,
            Content::Elements(blob) => blob.len == layout.bytes() as u64,
            Content::Sketch { groups, blob } => is_sketch_of(layout, groups, blob, 0),
            Content::Thinned { whole_rows, blob } => {
                layout.dtype.fits_f32()
                    && layout.rows() > 0
                    && [false, true]
                        .into_iter()
                        .any(|is_rough| blob.len == thinned::bytes_for(layout, whole_rows, is_rough) as u64)
            }
            Content::PixelSketch { groups, blob } => {
                let layout = layout.channels_last();
                [0, ChannelSketch::bytes_for(&layout)].into_iter().any(|more| is_sketch_of(&layout, groups, blob, more))
            }
        };
        if !sound || layout.dtype.size() == 0 || layout.bytes() > isize::MAX as usize {
            return Err(Error::damaged(&self.index, format!("a tensor's size does not fit its shape, {layout}")));
        }
        if let Some(blob) = tensor.content.blob().filter(|blob| !self.segments.holds(blob)) {
            if self.is_finished && !self.segments.has(blob.segment) {
                return Err(Error::damaged(&self.folder.join(segment_name(blob.segment)), "it is missing"));
            }
            self.short_segments.lock().unwrap_or_else(PoisonError::into_inner).insert(blob.segment);
            (tensor.content, tensor.gap) = (Content::Absent, true);
        }
        Ok(())
    }
}

impl Source for Log {
    fn step(&self, number: u64) -> Result<Step> {
        let file = open_regular(&self.index)?;
        let mut records: Vec<StepRecord> = Vec::new();
        for frame in self.steps.get(&number).into_iter().flatten() {
            records.extend(frame.records::<wire::StepRecord>(&file, &self.index)?.into_iter().map(StepRecord::from));
        }
        let mut step = Step::from_records(number, records).map_err(|reason| Error::damaged(&self.index, reason))?;
        for slot in step.calls.iter_mut().chain(&mut step.notes).flat_map(Call::slots_mut) {
            if let Value::Tensor(tensor) = &mut slot.value {
                self.check(tensor)?;
            }
        }
        step.calls.iter_mut().for_each(|call| crate::logits::attach_likeliest(&mut call.outputs));
        if self.version == 1 {
            version1::type_unread_values(&mut step);
        }
        statements::check(&mut step).map_err(|reason| Error::damaged(&self.index, reason))?;
        Ok(step)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        let segments = self.short_segments.lock().unwrap_or_else(PoisonError::into_inner);
        segments.iter().map(|&segment| self.folder.join(segment_name(segment))).collect()
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        self.unverified_bytes(blob)?.verify()
    }

    fn unverified_bytes(&self, blob: &Blob) -> Result<Unverified<'_>> {
        self.segments.read(&self.folder, blob)
    }
}
