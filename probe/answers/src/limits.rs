//! How far rounding moves log-probabilities, in nats. `docs/diagnose.md` has the runs that these numbers come from.

use probe_compare::Both;
use probe_compare::base::precision::Precision;

use crate::asking::Answers;
use crate::gaps::{self, Gap};

/// In a typical prompt of a run in bfloat16.
const OF_16_BITS: f64 = 0.06;
/// Logits that are not rounded to 16 bits are about half as far off.
const OF_16_BITS_WITH_FINE_LOGITS: f64 = 0.03;
/// An engine that keeps its activations in float32 rounds only the factors of its products.
const OF_16_BIT_PRODUCTS: f64 = 0.02;
/// Where both servers are known to use no coarser type. That of float32 leaves room for TF32.
const OF_FLOAT16: f64 = 0.015;
const OF_FLOAT32: f64 = 0.008;
/// A healthy prompt may be so many times further off than is expected. Twice that is a divergence.
const TAIL: f64 = 4.0;
/// The same for one token, against its prompt's limit.
const TOKEN_TAIL: f64 = 4.0;
/// Two servers may be so many times further apart than either is from itself.
const OWN_ROUNDING_TAIL: f64 = 8.0;
/// A prompt stands out if it is so many times further off than the typical one.
const LEAD_OVER_OTHERS: f64 = 10.0;
/// Float32 reaches this in a long prompt.
const SMALLEST_LIMIT: f64 = 0.005;
/// With a looser limit than this, a wholly wrong model could pass.
pub const LOOSEST_LIMIT: f64 = 1.0;
/// The median of fewer tokens has too much luck.
const ENOUGH_TOKENS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A prompt that is further off is no match.
    pub of_match: f64,
    pub of_divergence: f64,
}

fn of_quantisation(precision: Option<Precision>) -> f64 {
    match precision {
        Some(Precision::Int8) => 0.1,
        Some(Precision::Fp8 | Precision::Int6) => 0.2,
        Some(Precision::Int5) => 0.4,
        Some(Precision::Int4) => 0.8,
        Some(Precision::Int3 | Precision::Int2) => 2.0,
        _ => 0.0,
    }
}

impl Limits {
    pub fn new(answers: Both<&Answers>, gaps: &[Gap], precision: Option<Precision>) -> Self {
        let of_grid = answers.map(|own| {
            let choices = own.all().flat_map(|answer| &answer.choices).filter(|choice| !choice.likeliest.is_empty());
            gaps::median(choices.map(gaps::grid).collect()).unwrap_or(0.0) / 2.0
        });
        let (grid, quantisation) = (of_grid.target.max(of_grid.golden), of_quantisation(precision));
        // The target's own rounding may be its fault, so that never raises a limit.
        let expected = |usual: f64| usual.max(grid).max(answers.golden.own_rounding.unwrap_or(0.0)).hypot(quantisation);
        let usual = match precision {
            Some(Precision::Fp64 | Precision::Fp32) => OF_FLOAT32,
            Some(Precision::Hf32 | Precision::Tf32 | Precision::Fp16) => OF_FLOAT16,
            _ if answers.all(|it| it.has_float32_activations) => OF_16_BIT_PRODUCTS,
            _ => OF_16_BITS,
        };
        let mut of_match = TAIL * expected(if grid > 0.0 { usual } else { usual.min(OF_16_BITS_WITH_FINE_LOGITS) });
        if let Some(own) = answers.map(|it| it.own_rounding).complete().filter(|_| quantisation == 0.0) {
            of_match = of_match.min(OWN_ROUNDING_TAIL * own.target.max(own.golden).max(grid));
        }
        if let Some(typical) = gaps::median(gaps.iter().map(|gap| gap.typical).collect()).filter(|&it| it > 0.0) {
            of_match = of_match.min(LEAD_OVER_OTHERS * typical);
        }
        Self { of_match: of_match.max(SMALLEST_LIMIT), of_divergence: 2.0 * TAIL * expected(usual) }
    }

    pub fn diverges(&self, gap: &Gap) -> bool {
        of_the_prompt(gap) > self.of_divergence
    }

    /// How many times the limit of a match it reaches.
    pub fn excess(&self, gap: &Gap) -> f64 {
        of_the_prompt(gap).max(gap.worst / TOKEN_TAIL) / self.of_match
    }
}

fn of_the_prompt(gap: &Gap) -> f64 {
    if gap.compared() < ENOUGH_TOKENS { gap.typical / TOKEN_TAIL.sqrt() } else { gap.typical }
}
