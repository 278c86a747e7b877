//! The samples that a model without token ids is given: pictures, sounds or latents.

use probe_core::dump::{Rank, Step};
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::summary::{self, ACTIVATION_GROUPS};
use probe_core::value::{Content, Tensor};

use super::denoising;

/// So many numbers of each input stand for a sample.
const NUMBERS_KEPT: usize = 256;

/// Some numbers from each tensor that the model was given for it.
pub struct Sample(Vec<Input>);

struct Input {
    numbers: Vec<f32>,
    /// The sum of their squares. With it at hand, a search leaves an unrelated sample after a few numbers.
    size: f32,
}

impl Input {
    fn new(numbers: Vec<f32>) -> Self {
        Self { size: numbers.iter().map(|number| number * number).sum(), numbers }
    }
}

/// What both runs can give of an input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Elements,
    Sketch,
    PixelSketch,
}

impl Sample {
    /// The largest relative distance between their inputs, if that is within `most`.
    pub fn distance(&self, other: &Self, most: f32) -> Option<f32> {
        let of_input = |(ours, theirs): (&Input, &Input)| {
            let (size, ours, theirs) = (theirs.size, &ours.numbers, &theirs.numbers);
            let add =
                |sum: f32, (a, b): (&f32, &f32)| Some(sum + (a - b).powi(2)).filter(|&it| it <= most * most * size);
            let apart = ours.iter().zip(theirs).try_fold(0.0, add).filter(|_| ours.len() == theirs.len())?;
            Some(if apart > 0.0 { (apart / size).sqrt() } else { 0.0 })
        };
        let mut distances = self.0.iter().zip(&other.0).map(of_input);
        distances
            .try_fold(0.0, |largest: f32, distance| Some(largest.max(distance?)))
            .filter(|_| self.0.len() == other.0.len())
    }
}

/// The inputs of the step's first model that have an entry for each sample. The first float tensor says how many there are.
fn inputs(step: &Step) -> Vec<&Tensor> {
    let mut outermost = step.calls.iter().filter(|call| call.parent.is_none() && call.site.kind == CallKind::Module);
    let model = outermost.find(|call| !denoising::is_scheduler(&call.site));
    let tensors = || model.into_iter().flat_map(|call| &call.inputs).filter_map(|slot| slot.value.tensor());
    let Some(first) = tensors().find(|it| it.layout.dtype.is_float() && it.layout.shape.len() > 1) else {
        return Vec::new();
    };
    // A lone timestep may stand for a whole batch, and so may look like that of a batch of one.
    let goes_by_sample = |it: &&Tensor| {
        it.layout.dtype.is_float() && it.layout.shape.len() > 1 && it.layout.shape[0] == first.layout.shape[0]
    };
    tensors().filter(|it| it.layout.elements() > 0).filter(goes_by_sample).collect()
}

impl Form {
    pub fn of(tensor: &Tensor) -> Self {
        match tensor.content {
            Content::PixelSketch { .. } => Self::PixelSketch,
            Content::Sketch { .. } => Self::Sketch,
            Content::Elements(_) | Content::Thinned { .. } | Content::Absent => Self::Elements,
        }
    }
}

pub fn forms(step: &Step) -> Vec<Form> {
    inputs(step).into_iter().map(Form::of).collect()
}

/// A whole tensor as one sample.
pub fn of_tensor(rank: &Rank, tensor: &Tensor, form: Form) -> Result<Option<Sample>> {
    Ok(numbers_by_sample(rank, tensor, form)?.map(|numbers| Sample(vec![Input::new(numbers.concat())])))
}

/// Empty if the dump does not hold an input in its form, or cannot tell its samples apart.
pub fn of_step(rank: &Rank, step: &Step, forms: &[Form]) -> Result<Vec<Sample>> {
    let inputs = inputs(step);
    let count = inputs.first().map_or(0, |first| first.layout.shape[0]);
    let mut samples: Vec<Sample> = (0..count).map(|_| Sample(Vec::with_capacity(inputs.len()))).collect();
    for (index, tensor) in inputs.into_iter().enumerate() {
        let form = forms.get(index).copied().unwrap_or(Form::Elements);
        let Some(numbers) = numbers_by_sample(rank, tensor, form)? else { return Ok(Vec::new()) };
        samples.iter_mut().zip(numbers).for_each(|(sample, numbers)| sample.0.push(Input::new(numbers)));
    }
    Ok(samples)
}

fn numbers_by_sample(rank: &Rank, tensor: &Tensor, form: Form) -> Result<Option<Vec<Vec<f32>>>> {
    let layout = &tensor.layout;
    let spread = |all: usize, number_at: &dyn Fn(usize) -> f32| {
        let each = all / layout.shape[0];
        // The stride is odd, so that it does not keep to one column.
        let of_sample = |sample: usize| (sample * each..(sample + 1) * each).step_by((each / NUMBERS_KEPT) | 1);
        (0..layout.shape[0]).map(|sample| of_sample(sample).map(number_at).collect()).collect()
    };
    let (sketch, rows) = match (form, rank.elements(tensor)?) {
        (Form::Elements, bytes) => {
            return Ok(bytes.map(|bytes| spread(layout.elements(), &|at| layout.dtype.float_at(&bytes, at) as f32)));
        }
        (Form::Sketch, _) => (rank.sketch(tensor, ACTIVATION_GROUPS)?, layout.rows()),
        (Form::PixelSketch, Some(bytes)) => {
            (Some(summary::summarize_by_pixel(layout, &bytes).sketch), layout.channels_last().rows())
        }
        (Form::PixelSketch, None) => {
            let sketch = tensor.as_sketched().map(|it| rank.sketch(&it, ACTIVATION_GROUPS)).transpose()?;
            (sketch.flatten(), layout.channels_last().rows())
        }
    };
    Ok(sketch.filter(|it| it.groups() == rows).map(|it| spread(it.values.len(), &|at| it.values[at])))
}
