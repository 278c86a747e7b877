//! The plain OpenAI API, in which tokens are known by their text alone.

use serde_json::{Value, json};

use super::{Completions, count, logprob};
use crate::completion::{Candidate, Choice, Completion, Label, Request, Token};
use crate::prompts::Input;

/// The most that this API promises for a completion of text.
const LIKELIEST: usize = 5;

pub struct OpenAi;

impl Completions for OpenAi {
    fn request(&self, model: &str, request: &Request, _: Label<'_>) -> (&'static str, Value) {
        let mut body = json!({"model": model, "max_tokens": request.new_tokens, "temperature": 0});
        if matches!(request.input, Input::Chat(_)) {
            (body["messages"], body["logprobs"], body["top_logprobs"]) =
                (json!(request.input), json!(true), json!(LIKELIEST));
            return ("/v1/chat/completions", body);
        }
        (body["prompt"], body["logprobs"]) = (json!(request.input), json!(LIKELIEST));
        ("/v1/completions", body)
    }

    fn completion(&self, reply: &Value) -> Option<Completion> {
        let token = |text: &str| Some(Token { id: None, word: text.into() });
        let mut completion = of_text_completion(reply, token).or_else(|| of_chat_completion(reply))?;
        // Servers spell a part of a character in many ways, or leave it out, so the rest cannot be paired.
        let is_whole = |token: &Token| {
            !token.word.is_empty() && !token.word.contains('\u{FFFD}') && !token.word.starts_with("bytes:")
        };
        completion.choices.truncate(completion.choices.iter().take_while(|choice| is_whole(&choice.taken)).count());
        completion.choices.iter_mut().for_each(|choice| choice.likeliest.retain(|it| is_whole(&it.token)));
        Some(completion)
    }
}

/// `token` reads a token's text.
pub fn of_text_completion(reply: &Value, token: impl Fn(&str) -> Option<Token>) -> Option<Completion> {
    let logprobs = &reply["choices"][0]["logprobs"];
    let choice = |(taken, likeliest): (&Value, &Value)| {
        let candidate =
            |(text, value): (&String, &Value)| Some(Candidate { token: token(text)?, logprob: logprob(value) });
        Some(Choice::new(token(taken.as_str()?)?, likeliest.as_object()?.iter().map(candidate).collect::<Option<_>>()?))
    };
    let choices = logprobs["tokens"].as_array()?.iter().zip(logprobs["top_logprobs"].as_array()?).map(choice);
    Some(Completion {
        prompt_tokens: count(&reply["usage"]["prompt_tokens"]),
        choices: choices.collect::<Option<_>>()?,
    })
}

fn of_chat_completion(reply: &Value) -> Option<Completion> {
    let candidate = |entry: &Value| {
        Some(Candidate {
            token: Token { id: None, word: entry["token"].as_str()?.into() },
            logprob: logprob(&entry["logprob"]),
        })
    };
    let choice = |entry: &Value| {
        Some(Choice::new(
            candidate(entry)?.token,
            entry["top_logprobs"].as_array()?.iter().map(candidate).collect::<Option<_>>()?,
        ))
    };
    let choices = reply["choices"][0]["logprobs"]["content"].as_array()?.iter().map(choice);
    Some(Completion {
        prompt_tokens: count(&reply["usage"]["prompt_tokens"]),
        choices: choices.collect::<Option<_>>()?,
    })
}
