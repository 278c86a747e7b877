//! Follows a step in the order of execution, and keeps track of what each call's code has had in hand.

use probe_core::dump::Phase;
use probe_core::format::record::CallKind;
use rustc_hash::FxHashMap;

use super::scope::{Level, Operand, Scope};
use crate::align::Skip;
use crate::base::tuning::REPEATS_COUNTED;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::semantics::callee::Key;
use crate::semantics::kinds::Kind;
use crate::semantics::roles::Role;

pub(super) struct Walk<'a> {
    pub step: &'a MeasuredStep,
    pub scopes: Vec<Scope>,
    /// For what ran outside any recorded call.
    pub outside: Scope,
    /// Of all values so far, for those whose sources are not known.
    pub so_far: Level,
    pub usual_sizes: FxHashMap<usize, f32>,
    /// By call: it was paired on a guess, and its inputs show that the guess was wrong.
    pub is_mispaired: Vec<bool>,
    /// How many equally frequent tokens would repeat as often as the step's do, going by their embeddings.
    distinct_tokens: Option<f32>,
    /// The same for steps that were given the same tokens, going by their embeddings too.
    pub tokens: Option<Key>,
    pub has_modules: bool,
    pub has_bare_modules: bool,
    /// Some token chose other experts or keys in this step.
    pub has_flips: bool,
    /// Each module's calls, in a step that has a backward pass.
    pub forward_calls: FxHashMap<Key, Vec<usize>>,
    /// By call: the last pair of that call or of any call inside it.
    last_pairs: Vec<usize>,
}

/// The size of each token's embedding, which tells tokens apart also in a dump that has no ids.
fn embedding_sizes(step: &MeasuredStep) -> Option<Vec<u32>> {
    let is_embedding = |&pair: &usize| step.pairs[pair].is_output && step.call_of(pair).role == Role::Lookup;
    let rows = &step.difference((0..step.pairs.len()).find(is_embedding)?).metrics()?.by_row;
    let sizes: Vec<u32> = rows.present().map(|row| row.size.to_bits()).collect();
    (rows.is_by_token && !sizes.is_empty()).then_some(sizes)
}

fn distinct_tokens(sizes: &[u32]) -> f32 {
    let mut counts: FxHashMap<u32, f32> = FxHashMap::default();
    sizes.iter().for_each(|&size| *counts.entry(size).or_default() += 1.0);
    (sizes.len() as f32).powi(2) / counts.values().map(|count| count * count).sum::<f32>()
}

fn has_flips(step: &MeasuredStep) -> bool {
    let mut choices = (0..step.pairs.len()).filter_map(|pair| step.difference(pair).metrics()?.choice.as_ref());
    choices.any(|choice| choice.flipped() > 0)
}

fn last_pairs(step: &MeasuredStep) -> Vec<usize> {
    let mut last_pairs = vec![0; step.calls.len()];
    for (index, pair) in step.pairs.iter().enumerate() {
        step.lineage(pair.call).for_each(|call| last_pairs[call as usize] = index);
    }
    last_pairs
}

impl<'a> Walk<'a> {
    pub fn new(step: &'a MeasuredStep) -> Self {
        let embeddings = embedding_sizes(step);
        let mut walk = Self {
            step,
            scopes: vec![Scope::default(); step.calls.len()],
            outside: Scope::default(),
            so_far: Level::default(),
            usual_sizes: FxHashMap::default(),
            is_mispaired: vec![false; step.calls.len()],
            distinct_tokens: embeddings.as_deref().map(distinct_tokens),
            tokens: embeddings.map(Key::of),
            has_modules: step.calls.iter().any(|call| call.kind != CallKind::Saved),
            has_bare_modules: step.calls.iter().any(|call| call.is_bare),
            has_flips: has_flips(step),
            forward_calls: FxHashMap::default(),
            last_pairs: last_pairs(step),
        };
        if step.calls.iter().any(|call| call.phase == Phase::Backward) {
            let modules = step.calls.iter().enumerate().filter(|(_, call)| call.kind == CallKind::Module);
            for (index, call) in modules.filter(|(_, call)| call.phase == Phase::Forward && !call.is_bare) {
                walk.forward_calls.entry(call.key).or_default().push(index);
            }
        }
        for (index, call) in step.calls.iter().enumerate().rev().filter(|(_, call)| !call.is_paired()) {
            walk.scope_mut(call.parent).unseen_calls += walk.scopes[index].unseen_calls + 1;
        }
        walk
    }

    /// How many rows of tokens are worth counting, since a token that repeats brings the same rounding again.
    pub fn distinct_rows(&self, rows: usize) -> usize {
        self.distinct_tokens.map_or(rows, |distinct| rows.min((REPEATS_COUNTED as f32 * distinct) as usize))
    }

    pub fn scope(&self, owner: Option<u32>) -> &Scope {
        owner.map_or(&self.outside, |owner| &self.scopes[owner as usize])
    }

    pub fn scope_mut(&mut self, owner: Option<u32>) -> &mut Scope {
        owner.map_or(&mut self.outside, |owner| &mut self.scopes[owner as usize])
    }

    /// Lets go of the rows of the calls that end with this pair, unless a backward pass will need them.
    pub fn leave(&mut self, pair: usize) {
        if self.forward_calls.is_empty() {
            let calls = self.step.lineage(self.step.pairs[pair].call).map(|call| call as usize);
            calls.take_while(|&call| self.last_pairs[call] == pair).for_each(|call| self.scopes[call].forget_rows());
        }
    }

    /// The call whose scope a value was made from. A saved value has no code of its own.
    pub fn maker_of(&self, pair: usize) -> Option<u32> {
        let call = self.step.call_of(pair);
        if call.kind == CallKind::Saved { call.parent } else { self.step.owner_of(pair) }
    }

    /// `maker` is about to take in the result of attention, which neither it nor the code around it keeps in a cache.
    pub fn note_mixing(&mut self, maker: Option<u32>) {
        for call in maker.into_iter().flat_map(|maker| self.step.lineage(maker)) {
            let scope = &mut self.scopes[call as usize];
            if scope.before_mixing.is_none()
                && (Some(call) == maker || self.step.calls[call as usize].role == Role::Attention)
            {
                scope.before_mixing = Some(scope.level());
            }
        }
    }

    /// A value that a fusion has swallowed may be as far off as anything before it. It need not be among the pairs.
    pub fn meet_fusions(&mut self, call: u32) {
        let (own, so_far) = (&self.step.calls[call as usize], self.so_far);
        if own.has_fused_input {
            let scope = self.scope_mut(Some(call));
            (scope.rough, scope.has_unseen_inputs) = (scope.rough.max(so_far), true);
        }
        if own.has_fused_input || own.has_fused_output {
            let around = self.scope_mut(own.parent);
            around.rough = around.rough.max(so_far);
        }
    }

    /// From here on, the call that was handed a value has it in hand, and so has the code around that call.
    pub fn take_in(&mut self, index: usize) {
        let (step, so_far) = (self.step, self.so_far);
        let (pair, difference) = (&step.pairs[index], step.difference(index));
        // Nothing is made from a parameter's gradient.
        if pair.gradient_of.is_some() {
            return;
        }
        let usual_size = self.usual_sizes.get(&step.original(index)).copied().unwrap_or(0.0);
        let around = step.call_of(index).parent;
        let is_unseen =
            pair.is_float && matches!(difference, Difference::Skipped(Skip::Unaligned | Skip::Unsplittable));
        let is_unmeasured = is_unseen
            || matches!(
                difference,
                Difference::Skipped(
                    Skip::Saturated | Skip::Overwritten | Skip::HugeValues | Skip::NotRecorded | Skip::OtherLayout
                )
            ) && pair.is_float;
        let is_beside =
            |other: usize| step.pairs.get(other).is_some_and(|it| (it.call, it.is_output) == (pair.call, false));
        let is_lone_input = pair.kind == Kind::Timestep && !is_beside(index.wrapping_sub(1)) && !is_beside(index + 1);
        for holder in [around, Some(pair.call)].into_iter().take(if pair.is_output { 1 } else { 2 }) {
            // Guidance has magnified its error, and only the scheduler has it in hand.
            if holder == around && step.is_prediction(index) {
                continue;
            }
            let scope = self.scope_mut(holder);
            if let Some(choice) = difference.metrics().and_then(|metrics| metrics.choice.as_ref()) {
                scope.add_choice(choice);
            }
            scope.has_hidden_choice |= *difference == Difference::Skipped(Skip::Rerouted);
            if is_unmeasured {
                scope.rough = scope.rough.max(so_far);
                // A layer only passes a rope's tables on, so they must not loosen the limit of its residual.
                scope.has_unseen_inputs |= is_unseen && holder != around && !pair.is_handed_on;
            }
            let Difference::Floats(metrics) = difference else { continue };
            // A timestep is exact, so its type and its size say nothing of the activations beside it.
            if pair.kind == Kind::Timestep {
                scope.timestep = if holder != around && is_lone_input { metrics.scale } else { scope.timestep };
                continue;
            }
            scope.add_floats(metrics, usual_size);
            metrics.parts.iter().for_each(|(_, part)| scope.add_floats(part, 0.0));
            if !pair.precision().is_quantized() {
                scope.precision = scope.precision.max(pair.precision());
            }
            if holder != around {
                scope.inputs.push(Operand::of(metrics, usual_size));
            } else if pair.is_output {
                scope.results.push(Operand::of(metrics, usual_size));
            } else {
                // By its size, since a reshaped view has other bytes in a dump of summaries.
                scope.results.retain(|result| (result.size - metrics.scale).abs() > 1e-5 * metrics.scale);
            }
        }
        if let Difference::Floats(metrics) = difference {
            self.so_far = so_far.max(Level::of_signals(metrics.signals));
        }
    }
}
