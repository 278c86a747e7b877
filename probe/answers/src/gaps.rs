//! How far two servers' log-probabilities are apart on the same text.

use serde::Serialize;

use crate::asking::Answer;
use crate::completion::Choice;

/// Servers write a masked token's log-probability as a large negative number.
const LOWEST_LOGPROB: f64 = -1000.0;

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The root mean square of the differences of the likeliest tokens' log-probabilities, in nats. Unlike a KL, it shows
/// an error also where the model is sure of its token. `None` if either server lists none.
pub fn error(target: &Choice, golden: &Choice) -> Option<f64> {
    if target.has_nan() || golden.has_nan() {
        return Some(f64::INFINITY);
    }
    let mut squares = Vec::new();
    for (own, other) in [(target, golden), (golden, target)] {
        let last = other.likeliest.last()?.logprob;
        for candidate in own.likeliest.iter().filter(|candidate| candidate.logprob > LOWEST_LOGPROB) {
            // A token that the other server does not list is no likelier there than the last that it lists.
            let others = other.logprob_of(&candidate.token).unwrap_or(last.min(candidate.logprob));
            squares.push((candidate.logprob - others.max(LOWEST_LOGPROB)).powi(2));
        }
    }
    (!squares.is_empty()).then(|| (squares.iter().sum::<f64>() / squares.len() as f64).sqrt())
}

/// KL(golden ‖ target), over the tokens that both list and one more class for all others.
fn kl(target: &Choice, golden: &Choice) -> f64 {
    let shared = golden.likeliest.iter().filter_map(|it| Some((it.logprob.exp(), target.logprob_of(&it.token)?.exp())));
    let mut pairs: Vec<(f64, f64)> = shared.collect();
    pairs.push(pairs.iter().fold((1.0, 1.0), |rest, pair| (rest.0 - pair.0, rest.1 - pair.1)));
    pairs.into_iter().filter(|&(p, q)| p > 1e-6 && q > 0.0).map(|(p, q)| p * (p / q).ln()).sum::<f64>().max(0.0)
}

/// By how much the token that a greedy server took falls short of its own best one.
pub fn shortfall(choice: &Choice) -> f64 {
    let Some((best, last)) = choice.likeliest.first().zip(choice.likeliest.last()) else { return 0.0 };
    best.logprob - choice.logprob_of(&choice.taken).unwrap_or(last.logprob)
}

/// The step between neighbouring logits, if they were rounded to 16 bits. Log-probabilities keep the logits' differences.
pub fn grid(choice: &Choice) -> f64 {
    const STEPS: std::ops::RangeInclusive<i32> = -7..=3;
    const SLACK: f64 = 0.01;
    let leads: Vec<f64> = choice.likeliest.iter().map(|it| choice.likeliest[0].logprob - it.logprob).collect();
    let fits = |step: &f64| leads.iter().all(|lead| (lead / step - (lead / step).round()).abs() < SLACK);
    let has_spread = leads.len() > 2 && leads.iter().any(|&lead| lead > SLACK);
    STEPS.rev().map(|exponent| 2f64.powi(exponent)).find(fits).filter(|_| has_spread).unwrap_or(0.0)
}

/// One generated token of both servers.
#[derive(Clone, Debug, Serialize)]
pub struct Position {
    pub position: usize,
    pub error: Option<f64>,
    pub target: Choice,
    pub golden: Choice,
}

/// One prompt.
#[derive(Clone, Debug, Serialize)]
pub struct Gap {
    pub name: String,
    pub prompt_tokens: usize,
    /// The median and the largest of its positions' errors.
    pub typical: f64,
    pub worst: f64,
    pub kl_mean: f64,
    pub positions: Vec<Position>,
}

impl Gap {
    /// `None` if no position can be compared.
    pub fn of(target: &Answer, golden: &Answer) -> Option<Self> {
        let pairs = || target.choices.iter().zip(&golden.choices);
        let position = |(index, (target, own)): (usize, (&Choice, &Choice))| Position {
            position: golden.prompt_tokens + index,
            error: error(target, own),
            target: target.clone(),
            golden: own.clone(),
        };
        let positions: Vec<_> = pairs().enumerate().map(position).collect();
        let errors: Vec<f64> = positions.iter().filter_map(|position| position.error).collect();
        Some(Self {
            name: golden.prompt.name.clone(),
            prompt_tokens: golden.prompt_tokens,
            worst: errors.iter().copied().fold(0.0, f64::max),
            kl_mean: pairs().map(|(target, golden)| kl(target, golden)).sum::<f64>() / errors.len() as f64,
            typical: median(errors)?,
            positions,
        })
    }

    pub fn compared(&self) -> usize {
        self.positions.iter().filter(|position| position.error.is_some()).count()
    }

    pub fn worst_position(&self) -> &Position {
        self.positions.iter().find(|position| position.error == Some(self.worst)).unwrap_or(&self.positions[0])
    }

    pub fn first_fork(&self) -> Option<&Position> {
        self.positions.iter().find(|position| position.target.taken != position.golden.taken)
    }
}
