//! Each request's words, with how far the output moves at each.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Comparison;
use crate::base::place::Place;
use crate::base::{Both, Number, Run};
use crate::import::tokenizer::Tokenizer;
use crate::measure::impact::TokenImpact;
use crate::semantics::runs;
use crate::semantics::tokens::{Request, UNKNOWN};

const MOST_TEXTS: usize = 100;
/// Of a longer text, so many words are kept on each side of its worst one, and before its end.
const WORDS_AROUND: usize = 300;

/// What `moved` is, and which token `likeliest` is about.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// Of the logits that the model gives at a word, and so for the token after it.
    Kl,
    /// Of the log-probabilities from which a server chose that word.
    LogprobError,
}

#[derive(Clone, Debug, Serialize)]
pub struct Texts {
    pub measure: Measure,
    pub limit: Option<f64>,
    /// The worst first.
    pub shown: Vec<Text>,
    pub count: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Text {
    pub name: String,
    pub worst: Number,
    pub words: Vec<Word>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Word {
    pub position: u32,
    /// `None` with no tokenizer, and in a redacted report.
    pub text: Option<String>,
    /// `None` where the runs have no logits in common.
    pub moved: Option<Number>,
    pub likeliest: Option<Both<Vec<Candidate>>>,
    /// The rank and the step of the target that gave those logits.
    pub step: Option<(u32, u64)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    pub word: String,
    pub logprob: Number,
}

type Impacts<'a> = FxHashMap<u32, (&'a Place, &'a TokenImpact)>;

impl Texts {
    /// The texts come worst first.
    pub fn of(measure: Measure, limit: Option<f64>, texts: impl ExactSizeIterator<Item = Text>) -> Self {
        Self { measure, limit, count: texts.len(), shown: texts.take(MOST_TEXTS).collect() }
    }

    /// `None` unless the runs share the logits of some token. A replay makes its logits from the target's own values.
    pub fn of_comparison(Comparison { alignment, ranks, report }: &Comparison) -> Option<Self> {
        if runs::is_replay(alignment.dumps().golden) {
            return None;
        }
        let mut by_request = FxHashMap::<u32, Impacts<'_>>::default();
        for (place, impact) in ranks.iter().flat_map(|rank| &rank.tally.impacts).filter(|(_, it)| !it.is_of_classes) {
            for (token, measured) in impact.tokens.iter().filter_map(|it| Some((it.token?, it))) {
                let known =
                    by_request.entry(token.request).or_default().entry(token.position).or_insert((place, measured));
                if measured.kl > known.1.kl {
                    *known = (place, measured);
                }
            }
        }
        let worst_of = |impacts: &Impacts<'_>| {
            impacts.iter().map(|(&at, (_, it))| (it.kl, at)).max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)))
        };
        let mut worst: Vec<_> =
            by_request.iter().filter_map(|(&request, impacts)| Some((request, worst_of(impacts)?))).collect();
        worst.sort_by(|a, b| b.1.0.total_cmp(&a.1.0).then(a.0.cmp(&b.0)));
        worst.first()?;
        let tokenizer = alignment.dumps().into_iter().filter(|_| !report.is_redacted).find_map(runs::tokenizer);
        let text = |(request, (kl, position)): (u32, (f64, u32))| {
            let own = &alignment.pairing().tokens[Run::Target].requests[request as usize];
            let words = words_of(own, &by_request[&request], position as usize, tokenizer.as_ref(), report.is_redacted);
            Text { name: own.name.to_string(), worst: Number(kl), words }
        };
        Some(Self::of(Measure::Kl, None, worst.into_iter().map(text)))
    }
}

fn words_of(
    request: &Request,
    impacts: &Impacts<'_>,
    worst: usize,
    tokenizer: Option<&Tokenizer>,
    redact: bool,
) -> Vec<Word> {
    let length = request.tokens.len();
    let is_kept = |position: usize| {
        length <= 4 * WORDS_AROUND || position.abs_diff(worst) <= WORDS_AROUND || position + WORDS_AROUND >= length
    };
    let candidate = |&(id, logprob): &(u32, f32)| Candidate {
        word: tokenizer.map_or(format!("token {id}"), |tokenizer| tokenizer.text(&[id.into()])),
        logprob: Number(logprob.into()),
    };
    let texts = tokenizer.map(|tokenizer| tokenizer.words(&request.tokens)).unwrap_or_default();
    let word = |position: usize| {
        let impact = impacts.get(&(position as u32));
        let likeliest = |(_, it): &(_, &TokenImpact)| {
            it.likeliest.as_ref().map(|own| own.iter().filter(|it| it.1.is_finite()).map(candidate).collect())
        };
        Word {
            position: position as u32,
            text: texts.get(position).filter(|_| request.tokens[position] != UNKNOWN).cloned(),
            moved: impact.map(|(_, it)| Number(it.kl)),
            likeliest: impact.filter(|_| !redact).map(likeliest),
            step: impact.map(|(place, _)| (place.rank, place.step)),
        }
    };
    (0..length).filter(|&position| is_kept(position)).map(word).collect()
}
