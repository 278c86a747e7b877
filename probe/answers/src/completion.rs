//! One request to a server, and its answer, in the same terms for every engine.

use serde::Serialize;

use crate::prompts::Input;

#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub new_tokens: usize,
    /// Whether it may hit what earlier requests of its group have left in the prefix cache.
    pub reuses_cache: bool,
}

/// What keeps a group of requests apart from all others, in the prefix cache and in a dump.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub salt: &'a str,
    pub id: &'a str,
}

#[derive(Clone, Debug, Serialize)]
pub struct Token {
    /// The plain OpenAI API gives none.
    pub id: Option<i64>,
    pub word: String,
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.id.zip(other.id).map_or(self.word == other.word, |(own, other)| own == other)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub token: Token,
    /// It is NaN where the server gives null.
    pub logprob: f64,
}

/// One generated token.
#[derive(Clone, Debug, Serialize)]
pub struct Choice {
    pub taken: Token,
    /// The best first. It is empty where the server keeps them back.
    pub likeliest: Vec<Candidate>,
}

impl Choice {
    pub(crate) fn new(taken: Token, mut likeliest: Vec<Candidate>) -> Self {
        likeliest.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        Self { taken, likeliest }
    }

    /// Stands for an answer that a server could not write, because its numbers were NaN.
    pub(crate) fn not_a_number() -> Self {
        let taken = Token { id: None, word: String::new() };
        Self { likeliest: vec![Candidate { token: taken.clone(), logprob: f64::NAN }], taken }
    }

    pub fn has_nan(&self) -> bool {
        self.likeliest.iter().any(|candidate| candidate.logprob.is_nan())
    }

    pub fn logprob_of(&self, token: &Token) -> Option<f64> {
        self.likeliest.iter().find(|candidate| candidate.token == *token).map(|candidate| candidate.logprob)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Completion {
    pub prompt_tokens: usize,
    pub choices: Vec<Choice>,
}
