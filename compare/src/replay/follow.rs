//! The texts of a run that another is to follow.

use probe_core::dump::Dump;

use crate::base::{Error, Result};
use crate::semantics::listing::Here;
use crate::semantics::tokens::UNKNOWN;
use crate::semantics::{denoising, history};

/// For each request, the length of its prompt and all its tokens.
pub fn texts(dump: &Dump) -> Result<Vec<(usize, Vec<i64>)>> {
    let requests = history::tokens_of(dump, &Here)?.requests;
    let refusal =
        |why: &str| Err(Error::Request(format!("{}: it cannot be followed, because {why}", dump.path.display())));
    if requests.iter().any(|request| request.beams.is_some()) {
        return refusal("a beam search has no one token for each step");
    }
    let known = requests.into_iter().filter(|request| !request.tokens.contains(&UNKNOWN));
    let texts: Vec<_> = known.map(|request| (request.prompt().1.len(), request.tokens)).collect();
    if texts.is_empty() && !denoising::has_noise(&dump.ranks[0])? {
        return refusal("it does not hold the token ids of any request from its start, nor any noise");
    }
    Ok(texts)
}
