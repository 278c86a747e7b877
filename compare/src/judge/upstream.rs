//! How much error there already was, before each value of a step was made.

use std::collections::VecDeque;

use probe_core::format::record::CallKind;

use crate::measure::metrics::{Metrics, Signals};
use crate::measure::step::{MeasuredCall, MeasuredStep};
use crate::operators::may_cancel;

const WINDOW: usize = 20;
/// Attention turns an absolute error in its scores into a relative one. That error is about this share of
/// `size of q × size of k × their relative error`.
const SCORE_SHARE: f32 = 0.3;
const ATTENTION_ROUNDINGS: f32 = 4.5;

#[derive(Clone, Copy)]
struct Operand {
    scale: f32,
    error: f32,
}

/// What the code of one call has had in hand so far.
#[derive(Clone, Default)]
struct Scope {
    signals: Signals,
    inputs: Vec<Operand>,
    /// Its children's results that no other child has been handed.
    results: Vec<Operand>,
    /// Calls inside it that only one side made, whose rounding went unseen.
    unseen: u32,
    /// The error of its inputs with the tokens counted that went to other experts. Attention spreads that.
    with_rerouted: f32,
}

pub struct Upstream<'a> {
    step: &'a MeasuredStep,
    window: VecDeque<Signals>,
    scopes: Vec<Scope>,
    /// For what ran outside any recorded call.
    outside: Scope,
}

fn is_named(call: &MeasuredCall, words: &[&str]) -> bool {
    let name = if call.kind == CallKind::Module { &call.class } else { &call.name }.as_bytes();
    words.iter().any(|word| name.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes())))
}

pub fn is_attention(call: &MeasuredCall) -> bool {
    is_named(call, &["attention", "attn"])
}

pub fn is_product(call: &MeasuredCall) -> bool {
    is_named(call, &["linear", "matmul", "conv"])
}

pub fn is_convolution(call: &MeasuredCall) -> bool {
    is_named(call, &["conv1d", "conv2d", "conv3d", "convtranspose", "conv_transpose"]) && call.class != "Conv1D"
}

impl<'a> Upstream<'a> {
    pub fn new(step: &'a MeasuredStep) -> Self {
        let (mut scopes, mut outside) = (vec![Scope::default(); step.calls.len()], Scope::default());
        for (index, call) in step.calls.iter().enumerate().rev().filter(|(_, call)| call.indexes.contains(&None)) {
            let unseen = scopes[index].unseen + 1;
            call.parent.map_or(&mut outside, |parent| &mut scopes[parent as usize]).unseen += unseen;
        }
        Self { step, window: VecDeque::with_capacity(WINDOW), scopes, outside }
    }

    /// The worst of the last few tensors, wherever they belong: the run's level of noise.
    pub fn ambient(&self) -> Signals {
        self.window.iter().fold(Signals::default(), |worst, &signals| worst.max(signals))
    }

    /// Too few tensors have differed yet to tell the level of noise.
    pub fn is_early(&self) -> bool {
        self.window.len() < WINDOW / 4
    }

    /// The worst of what the owner's code could have used.
    pub fn direct(&self, owner: Option<u32>) -> Signals {
        self.scope(owner).signals
    }

    pub fn through_rerouting(&self, owner: Option<u32>) -> f32 {
        owner
            .filter(|&owner| is_attention(&self.step.calls[owner as usize]))
            .map_or(0.0, |owner| self.scopes[owner as usize].with_rerouted)
    }

    pub fn unseen_calls(&self, owner: Option<u32>) -> u32 {
        self.scope(owner).unseen
    }

    /// The error to expect from an exponential of large numbers, which no level of noise upstream foretells.
    pub fn through_softmax(&self, owner: Option<u32>, rounding: f32) -> f32 {
        let (Some(call), scope) = (owner.map(|owner| &self.step.calls[owner as usize]), self.scope(owner)) else {
            return 0.0;
        };
        let (is_softmax, operands) = (is_named(call, &["softmax"]), &scope.results);
        if !is_softmax && !is_attention(call) {
            return 0.0;
        }
        let mut operands = if operands.is_empty() { &scope.inputs } else { operands }.clone();
        operands.sort_by(|a, b| b.scale.total_cmp(&a.scale));
        let Some(&first) = operands.first() else { return 0.0 };
        // One operand alone is a fused projection, which holds both q and k.
        let second = operands.get(1).copied().unwrap_or(first);
        let size = if is_softmax { first.scale } else { SCORE_SHARE * first.scale * second.scale };
        (size * first.error.max(second.error).max(rounding / 2.0)).max(2.0 * rounding)
    }

    /// The same, where the only error is the rounding of q and k on their way to the scores.
    pub fn softmax_alone(&self, owner: Option<u32>, rounding: f32) -> f32 {
        let attention = owner
            .into_iter()
            .flat_map(|owner| self.step.lineage(owner).take(2))
            .filter(|&call| is_attention(&self.step.calls[call as usize]));
        let is_inside = owner.is_some_and(|owner| is_attention(&self.step.calls[owner as usize]));
        let scales = attention
            .filter(|_| is_inside)
            .flat_map(|call| &self.scopes[call as usize].results)
            .map(|operand| operand.scale);
        let mut scales: Vec<f32> = scales.collect();
        scales.sort_by(|a, b| b.total_cmp(a));
        let size = scales.first().map_or(0.0, |first| first * scales.get(1).unwrap_or(first));
        if is_inside { rounding * size.max(ATTENTION_ROUNDINGS) } else { 0.0 }
    }

    /// The error of a sum's largest term, against the size of the result.
    pub fn through_sum(&self, owner: Option<u32>, scale: f32, rounding: f32) -> f32 {
        let call = owner.map(|owner| &self.step.calls[owner as usize]);
        let is_sum = call.is_some_and(|call| call.kind == CallKind::Operator && may_cancel(&call.name)) && scale > 0.0;
        let terms = self.scope(owner).inputs.iter().filter(|_| is_sum);
        terms.map(|term| term.error.max(rounding / 2.0) * term.scale / scale).fold(0.0, f32::max)
    }

    /// Takes in a float pair, once it has been judged. `is_new` is false for bytes that were seen before.
    pub fn add(&mut self, pair: usize, metrics: &Metrics, is_new: bool) {
        let (call, is_output) = (self.step.pairs[pair].call as usize, self.step.pairs[pair].is_output);
        if is_new && !metrics.is_identical() {
            if self.window.len() == WINDOW {
                self.window.pop_front();
            }
            self.window.push_back(metrics.signals);
        }
        let operand = Operand { scale: metrics.scale, error: metrics.signals.error };
        if !is_output {
            self.scopes[call].signals = self.scopes[call].signals.max(metrics.signals);
            self.scopes[call].inputs.push(operand);
            self.scopes[call].with_rerouted = self.scopes[call].with_rerouted.max(metrics.with_rerouted);
        }
        let around = self.step.calls[call].parent.map_or(&mut self.outside, |parent| &mut self.scopes[parent as usize]);
        around.signals = around.signals.max(metrics.signals);
        if !is_output {
            // By its size, since a reshaped view has other bytes in a dump of summaries.
            around.results.retain(|result| (result.scale - operand.scale).abs() > 1e-5 * operand.scale);
        } else if around.results.len() < WINDOW {
            around.results.push(operand);
        }
    }

    /// Takes in an input whose error could not be measured, and may be anything up to the level of noise.
    pub fn add_unmeasured(&mut self, call: u32) {
        self.scopes[call as usize].signals = self.scopes[call as usize].signals.max(self.ambient());
    }

    fn scope(&self, owner: Option<u32>) -> &Scope {
        owner.map_or(&self.outside, |owner| &self.scopes[owner as usize])
    }
}
