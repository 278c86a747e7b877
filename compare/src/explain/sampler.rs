//! A sampler's faults, in words.

use probe_core::dump::{Dump, Rank};

use super::Explanation;
use crate::base::words::{self, counted, number, rounded, share};
use crate::judge::Kind;
use crate::measure::sampler::{Breach, SamplerFault};
use crate::semantics::runs;

/// With its word, if the run's tokenizer is at hand.
pub fn named_token(rank: &Rank, id: usize) -> String {
    let word = runs::tokenizer_of_rank(rank).map(|tokenizer| tokenizer.text(&[id as i64]));
    words::token(id as i64, word.as_deref())
}

pub fn clause(token: &str, breach: Breach, is_draft: bool) -> String {
    let why = match breach {
        Breach::Masked => "which is masked".into(),
        Breach::NotBest { better } => {
            format!("although it is set to be greedy and has {}", counted(better, "better one"))
        }
        Breach::OutsideTopK { better, top_k } => {
            format!("which is number {} by its logit, although top_k is {top_k}", better + 1)
        }
        Breach::OutsideTopP { mass, top_p } => {
            format!("although top_p is {} and better tokens hold {} of the probability", number(top_p), share(mass))
        }
        Breach::MaskedAlone(run) => return format!("only the sampler of {run} masks {token}, which is a likely one"),
        Breach::Processed { after, before } => {
            let (before, after) = (rounded(before), rounded(after));
            return format!(
                "the samplers process the logits differently: that of {token} differs by {before} as the model gives it, and by {after} after penalties and the temperature"
            );
        }
    };
    match is_draft {
        true => format!("the sampler takes {token} where it verifies a draft, {why}"),
        false => format!("the sampler takes {token}, {why}"),
    }
}

pub fn explain(target: &Dump, fault: &SamplerFault, redact: bool) -> Explanation {
    let token = if redact { "a token".into() } else { named_token(&target.ranks[0], fault.token) };
    let sentence = clause(&token, fault.breach, fault.is_draft);
    Explanation::plain(sentence, fault.place.clone(), Kind::Sampler, fault.position.clone())
}
