//! Tells garbage from text, by its tokens and by how sure the model was of its best token at each.
//!
//! The limits were chosen with `fixtures/labs texts`.

use std::collections::VecDeque;

use crate::format::alarm::Cause;

/// A text is nonsense if the best token's probability has a geometric mean below `UNSURE` for this many tokens.
const UNSURE_TOKENS: usize = 32;
const UNSURE: f64 = 0.075;
const LONGEST_PERIOD: usize = 64;
/// Healthy models repeat themselves too, as in a table of zeros. They soon grow sure of the next token, though.
const UNSURE_LOOP_TOKENS: u64 = 16;
const UNSURE_IN_A_LOOP: f64 = 0.4;
const TURNS_TO_GROW_SURE: u64 = 3;
/// However sure the model is, it should not give one token, or one longer stretch, for this long.
const ONE_TOKEN_LOOP: u64 = 48;
const ENDLESS_LOOP: u64 = 512;
/// A shorter prompt may be unlikely by chance.
const FEWEST_PROMPT_TOKENS: usize = 8;
/// Tokenizers number the commonest tokens first. Half of a text's tokens are in this share of the vocabulary.
const COMMON_TOKENS: f64 = 0.1;
/// A smaller vocabulary is a toy's, or one of bytes.
const SMALLEST_VOCABULARY: i64 = 10_000;

/// What a [`Text`] holds on the heap.
pub(super) const MOST_BYTES: usize = LONGEST_PERIOD * (8 + size_of::<Repeats>()) + UNSURE_TOKENS * 16;

/// The latest tokens that equal those one period before them.
#[derive(Clone, Copy, Default)]
struct Repeats {
    tokens: u64,
    /// Of the logarithms of the confidences, from the turn on in which the model should be sure.
    sum: f32,
    counted: u32,
}

/// What a request has generated so far.
#[derive(Default)]
pub struct Text {
    length: u64,
    /// The latest come first in both.
    tokens: VecDeque<i64>,
    log_confidences: VecDeque<(u64, f64)>,
    /// For each period, from 1.
    repeats: Vec<Repeats>,
    is_flagged: bool,
}

impl Text {
    /// `first` is the position of the first generated token. Only the first token that shows a cause returns it.
    pub fn add(&mut self, first: u64, token: i64, confidence: Option<f64>) -> Option<Cause> {
        if self.is_flagged {
            return None;
        }
        let position = first + self.length;
        self.length += 1;
        let cause = match confidence {
            Some(confidence) if confidence.is_nan() => Some(Cause::NanLogits { position }),
            _ => self.see_token(position, token, confidence).or_else(|| self.see_confidence(position, confidence?)),
        };
        self.is_flagged = cause.is_some();
        cause
    }

    fn see_token(&mut self, position: u64, token: i64, confidence: Option<f64>) -> Option<Cause> {
        self.repeats.resize(self.tokens.len(), Repeats::default());
        let mut cause = None;
        for ((repeats, &earlier), period) in self.repeats.iter_mut().zip(&self.tokens).zip(1u64..) {
            if earlier != token {
                *repeats = Repeats::default();
                continue;
            }
            repeats.tokens += 1;
            let tokens = repeats.tokens + period;
            if let Some(confidence) = confidence.filter(|_| tokens > TURNS_TO_GROW_SURE * period) {
                (repeats.sum, repeats.counted) = (repeats.sum + confidence.ln() as f32, repeats.counted + 1);
            }
            let is_unsure = u64::from(repeats.counted) >= UNSURE_LOOP_TOKENS
                && f64::from(repeats.sum) / f64::from(repeats.counted) < UNSURE_IN_A_LOOP.ln();
            if is_unsure || tokens >= if period == 1 { ONE_TOKEN_LOOP } else { ENDLESS_LOOP } {
                cause.get_or_insert(Cause::Loop { from: position + 1 - tokens, tokens, period });
            }
        }
        self.tokens.push_front(token);
        self.tokens.truncate(LONGEST_PERIOD);
        cause
    }

    fn see_confidence(&mut self, position: u64, confidence: f64) -> Option<Cause> {
        self.log_confidences.push_front((position, confidence.ln()));
        self.log_confidences.truncate(UNSURE_TOKENS);
        let &(from, _) = self.log_confidences.get(UNSURE_TOKENS - 1)?;
        let mean = self.log_confidences.iter().map(|(_, log)| log).sum::<f64>() / UNSURE_TOKENS as f64;
        (mean < UNSURE.ln()).then_some(Cause::Nonsense { from, tokens: position + 1 - from })
    }
}

/// `surprises` are those of the prompt's last tokens, in nats, and NaN where they are not known.
///
/// A healthy model is as surprised by the random tokens of a benchmark, so the prompt must look like text.
pub(super) fn judge_prompt(tokens: &[i64], surprises: &[f64], vocabulary: i64) -> Option<Cause> {
    let known: Vec<f64> = surprises.iter().copied().filter(|surprise| surprise.is_finite()).collect();
    let judged = &tokens[tokens.len().saturating_sub(known.len())..];
    let common = judged.iter().filter(|&&token| (token as f64) < COMMON_TOKENS * vocabulary as f64).count();
    let is_text = vocabulary >= SMALLEST_VOCABULARY && 2 * common > judged.len();
    let (surprise, chance) = (known.iter().sum::<f64>() / known.len() as f64, (vocabulary as f64).ln());
    (is_text && known.len() >= FEWEST_PROMPT_TOKENS && surprise > chance)
        .then_some(Cause::UnlikelyPrompt { surprise, chance })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(tokens: impl IntoIterator<Item = i64>, confidence: f64) -> Option<Cause> {
        let mut text = Text::default();
        tokens.into_iter().find_map(|token| text.add(10, token, Some(confidence)))
    }

    fn after_five_others(period: i64, tokens: i64) -> impl Iterator<Item = i64> {
        (100..105).chain((0..tokens).map(move |at| at % period))
    }

    #[test]
    fn a_loop_counts_sooner_if_the_model_stays_unsure() {
        assert_eq!(cause(after_five_others(3, 500), 0.95), None);
        assert_eq!(cause(after_five_others(3, 600), 0.95), Some(Cause::Loop { from: 15, tokens: 512, period: 3 }));
        assert_eq!(cause(after_five_others(3, 30), 0.3), Some(Cause::Loop { from: 15, tokens: 25, period: 3 }));
        assert_eq!(cause(after_five_others(1, 60), 0.95), Some(Cause::Loop { from: 15, tokens: 48, period: 1 }));
    }

    #[test]
    fn a_long_stretch_of_doubt_is_nonsense() {
        assert_eq!(cause(0..200, 0.2), None);
        assert_eq!(cause(0..31, 0.01), None);
        assert_eq!(cause(0..200, 0.01), Some(Cause::Nonsense { from: 10, tokens: 32 }));
        assert_eq!(cause(0..1, f64::NAN), Some(Cause::NanLogits { position: 10 }));
    }

    #[test]
    fn random_tokens_may_surprise_a_healthy_model() {
        let (text, random) = ([30, 400, 9000, 7, 260, 1200, 31, 282, 20000], (1..10).map(|it| it * 5000));
        assert!(judge_prompt(&text, &[12.0; 8], 50_000).is_some());
        assert!(judge_prompt(&text, &[7.0; 8], 50_000).is_none());
        assert!(judge_prompt(&Vec::from_iter(random), &[12.0; 8], 50_000).is_none());
    }
}
