//! Where encoded records and their payloads go.

use super::record::{RunRecord, StepRecord};
use crate::channels::ChannelSketch;
use crate::error::Result;
use crate::summary::Sketch;
use crate::value::{Blob, Content, Layout, Slot, Tensor, Value, content_hash};

pub trait Sink {
    /// Stores bytes whose [`content_hash`] is `hash`, unless they were stored lately.
    fn store(&mut self, bytes: &[u8], hash: u64) -> Result<Blob>;

    fn step_record(&mut self, step: u64, record: StepRecord) -> Result<()>;

    fn run_record(&mut self, record: RunRecord) -> Result<()>;

    /// `bytes` are what [`crate::logits::likeliest`] gives for the logits in this slot.
    fn store_likeliest(&mut self, slot: &str, logits: &Layout, bytes: &[u8]) -> Result<Slot> {
        let (name, layout) = crate::logits::slot_of_likeliest(slot, logits);
        let hash = content_hash(bytes);
        let stats = Some(crate::summary::stats(&layout, bytes));
        let content = Content::Elements(self.store(bytes, hash)?);
        let tensor = Tensor { stats, hash: Some(hash), content, ..Tensor::of_layout(layout) };
        Ok(Slot { name, value: Value::Tensor(tensor) })
    }

    fn store_sketch(&mut self, sketch: &Sketch) -> Result<Content> {
        let bytes = sketch.as_bytes();
        Ok(Content::Sketch { groups: sketch.groups(), blob: self.store(bytes, content_hash(bytes))? })
    }

    fn store_pixel_sketch(&mut self, pixels: &Sketch, channels: &ChannelSketch) -> Result<Content> {
        let bytes = [pixels.as_bytes(), zerocopy::IntoBytes::as_bytes(&channels.values[..])].concat();
        Ok(Content::PixelSketch { groups: pixels.groups(), blob: self.store(&bytes, content_hash(&bytes))? })
    }
}
