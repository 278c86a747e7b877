//! The code of a denoising loop only adds tensors up, each with a factor, as in `plain + 7.5 × (prompted − plain)`.
//!
//! That may magnify their error many times, so no bound is sharp. But the golden run shows the factors, and the
//! target's own terms show what the target should have made with those.

use ndarray::{Array1, Array2, Axis, concatenate};
use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::summary::ACTIVATION_GROUPS;
use probe_core::value::Tensor;
use serde::{Deserialize, Serialize};

use super::row_means::sketch_of_ones;
use super::step::MeasuredStep;
use crate::align::Plan;
use crate::base::tuning::{BLEND_RESIDUAL, OTHER_FACTORS};
use crate::base::{Both, Run};
use crate::semantics::denoising::{self, Blended};

const MOST_TERMS: usize = 8;

/// Errors and sizes are relative to the size of the blend.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Blend {
    pub of: Blended,
    /// The sizes of the terms together.
    pub terms: f32,
    /// How far each run's value is from its own terms, with the golden run's factors.
    pub errors: Both<f32>,
    /// `None` unless other factors explain the target's value.
    pub other_factors: Option<Both<Factors>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Factors {
    pub largest: f32,
    pub constant: f32,
}

/// A row for each sample, and a row like those for a tensor of ones. A sketch of a sum is the sum of the sketches, so
/// summaries serve too.
fn numbers(rank: &Rank, tensor: &Tensor) -> Result<Option<(Array2<f64>, Vec<f64>)>> {
    let sketched = tensor.as_sketched();
    let tensor = sketched.as_ref().unwrap_or(tensor);
    let (numbers, ones): (Vec<f64>, _) = match rank.elements(tensor)? {
        Some(bytes) => (tensor.layout.dtype.decoded(&bytes), vec![1.0]),
        None => match rank.sketch(tensor, ACTIVATION_GROUPS)?.filter(|it| it.groups() == tensor.layout.rows()) {
            Some(sketch) => (
                (0..sketch.groups()).flat_map(|row| sketch.group(row).1).map(|&sum| sum.into()).collect(),
                sketch_of_ones(tensor.layout.width())[..sketch.buckets].to_vec(),
            ),
            None => return Ok(None),
        },
    };
    let samples = tensor.layout.shape.first().copied().filter(|_| !numbers.is_empty());
    let by_sample =
        samples.and_then(|samples| Array2::from_shape_vec((samples, numbers.len() / samples), numbers).ok());
    Ok(by_sample.map(|numbers| (numbers, ones)))
}

/// One run's value, and what may have gone into it. The last term is a constant.
struct Sum {
    given: Array1<f64>,
    terms: Vec<Array1<f64>>,
}

impl Sum {
    fn of(rank: &Rank, given: &Tensor, tensors: &[Tensor]) -> Result<Option<Self>> {
        let Some((given, ones)) = numbers(rank, given)? else { return Ok(None) };
        let mut terms = Vec::new();
        for tensor in tensors {
            let Some((mut all, _)) = numbers(rank, tensor)?.filter(|(it, _)| it.ncols() >= given.ncols()) else {
                continue;
            };
            // Some denoisers predict a variance too, in the later channels.
            all.slice_axis_inplace(Axis(1), (..given.ncols()).into());
            // For guidance, a batch holds each sample once for each prompt.
            if all.nrows().is_multiple_of(given.nrows()) {
                terms.extend(all.axis_chunks_iter(Axis(0), given.nrows()).map(|it| it.flatten().to_owned()));
            } else if given.nrows().is_multiple_of(all.nrows()) {
                terms.extend(
                    concatenate(Axis(0), &vec![all.view(); given.nrows() / all.nrows()]).map(Array2::into_flat),
                );
            }
        }
        let is_in_reach = (1..=MOST_TERMS).contains(&terms.len());
        terms.push(ones.into_iter().cycle().take(given.len()).collect());
        Ok(is_in_reach.then(|| Self { given: given.into_flat(), terms }))
    }

    /// By least squares. Each term is first cleared of what the earlier ones have.
    fn factors(&self) -> Array1<f64> {
        let count = self.terms.len();
        let (mut cleared, mut factors) = (Vec::<(Array1<f64>, Array1<f64>)>::new(), Array1::zeros(count));
        for (index, term) in self.terms.iter().enumerate() {
            let (mut rest, mut recipe) = (term.clone(), Array1::from_shape_fn(count, |at| f64::from(at == index)));
            for (earlier, its_recipe) in &cleared {
                let along = rest.dot(earlier) / earlier.dot(earlier);
                rest.scaled_add(-along, earlier);
                recipe.scaled_add(-along, its_recipe);
            }
            if rest.dot(&rest) > f64::EPSILON * term.dot(term) {
                factors.scaled_add(self.given.dot(&rest) / rest.dot(&rest), &recipe);
                cleared.push((rest, recipe));
            }
        }
        factors
    }

    fn relative(&self, numbers: &Array1<f64>) -> f32 {
        (numbers.dot(numbers) / self.given.dot(&self.given)).sqrt() as f32
    }

    fn error(&self, factors: &Array1<f64>) -> f32 {
        let mut rest = self.given.clone();
        factors.iter().zip(&self.terms).for_each(|(factor, term)| rest.scaled_add(-factor, term));
        self.relative(&rest)
    }
}

fn of_entry(plan: &Plan, entry: usize, of: Blended) -> Result<Option<Blend>> {
    let sum = |run: Run| {
        let call = plan.calls[plan.entries[entry].call].indexes[run];
        let Some((call, given)) = call.zip(plan.tensor(entry, run)) else { return Ok(None) };
        Sum::of(&plan.ranks[run], given, &denoising::terms(&plan.ranks[run], plan.steps()[run], call, of)?)
    };
    let sums = Both::from_fn(sum).transpose()?.complete();
    let are_alike = |sums: &Both<Sum>| sums.as_ref().map(|it| (it.terms.len(), it.given.len())).are_equal();
    let Some(sums) = sums.filter(are_alike) else { return Ok(None) };
    let factors = sums.as_ref().map(Sum::factors);
    let errors = sums.as_ref().map(|sum| sum.error(&factors.golden));
    let sizes = sums.golden.terms.iter().map(|term| sums.golden.relative(term));
    let terms = factors.golden.iter().zip(sizes).map(|(factor, size)| factor.abs() as f32 * size).sum();
    let has_other_factors = OTHER_FACTORS * sums.target.error(&factors.target) < errors.target;
    let told = |factors: Array1<f64>| {
        let (constant, others) = factors.as_slice()?.split_last()?;
        Some(Factors { largest: others.iter().copied().fold(f64::MIN, f64::max) as f32, constant: *constant as f32 })
    };
    let other_factors = factors.map(told).complete().filter(|_| has_other_factors);
    let fits = errors.golden <= BLEND_RESIDUAL && errors.target.is_finite();
    Ok(fits.then_some(Blend { of, terms, errors, other_factors }))
}

pub(super) fn measure(plan: &Plan, step: &mut MeasuredStep) -> Result<()> {
    let graph = &plan.graphs.target;
    for (node, of) in denoising::blended(graph) {
        let entry = (0..plan.entries.len()).find(|&entry| plan.node(entry, Run::Target) == Some(node));
        if let Some(entry) =
            entry.filter(|&entry| step.original(entry) == entry && !step.difference(entry).is_identical())
        {
            step.pairs[entry].blend = of_entry(plan, entry, of)?.map(Box::new);
        }
    }
    Ok(())
}
