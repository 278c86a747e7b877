//! Where the prompts of two runs part, in words.

use std::collections::BTreeSet;

use crate::align::Alignment;
use crate::base::words::where_texts_part;
use crate::base::{Both, Run};
use crate::semantics::runs;
use crate::semantics::tokens::UNKNOWN;

/// A sentence, if each run has a prompt that the other lacks, and their tokenizers are at hand.
pub fn difference(alignment: &Alignment) -> Option<String> {
    let prompts = Both::from_fn(|run| {
        let requests = alignment.pairing().tokens[run].requests.iter().filter(|request| !request.is_warm_up());
        requests
            .map(|request| request.prompt().1)
            .filter(|it| !it.is_empty() && !it.contains(&UNKNOWN))
            .collect::<Vec<_>>()
    });
    let first_of_its_own = |run: Run| {
        let others: BTreeSet<_> = prompts[run.other()].iter().collect();
        prompts[run].iter().find(|prompt| !others.contains(prompt)).copied()
    };
    let tokens = Both::from_fn(first_of_its_own).complete()?;
    let tokenizers = alignment.dumps().map(runs::tokenizer).complete()?;
    let texts = Both::from_fn(|run| tokenizers[run].text(tokens[run]));
    Some(match where_texts_part(texts.as_ref().map(String::as_str)) {
        Some(Both { target, golden }) => format!("The target's prompt reads {target}, and the golden run's {golden}."),
        None => "The prompts have the same text, which the runs' tokenizers have split in other ways.".into(),
    })
}
