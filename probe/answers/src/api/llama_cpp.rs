//! `llama-server`'s own API.

use serde_json::{Value, json};

use super::{Completions, Endpoint, Engine, LIKELIEST, Settings, count, listed, logprob};
use crate::completion::{Candidate, Choice, Completion, Label, Request, Token};
use crate::http::{Failure, Http};
use crate::prompts::Input;

pub struct LlamaCpp;

fn candidate(entry: &Value) -> Option<Candidate> {
    let token = Token { id: Some(entry["id"].as_i64()?), word: entry["token"].as_str().unwrap_or_default().into() };
    Some(Candidate { token, logprob: logprob(&entry["logprob"]) })
}

/// The server lists no entry for a token that ends inside a character. This gives each token its entry, where only one
/// can be meant: the earliest and the latest token that an entry could belong to are then the same.
fn entries_by_token(tokens: &[i64], listed: &[i64]) -> Vec<Option<usize>> {
    let mut forwards = 0..tokens.len();
    let earliest: Vec<_> = listed.iter().map(|&id| forwards.find(|&at| tokens[at] == id)).collect();
    let (mut backwards, mut entries) = (0..tokens.len(), vec![None; tokens.len()]);
    for (entry, &id) in listed.iter().enumerate().rev() {
        if let Some(at) = backwards.rfind(|&at| tokens[at] == id).filter(|&at| earliest[entry] == Some(at)) {
            entries[at] = Some(entry);
        }
    }
    entries
}

impl Completions for LlamaCpp {
    fn request(&self, model: &str, request: &Request, _: Label<'_>) -> (&'static str, Value) {
        let body = json!({
            "model": model, "prompt": request.input, "n_predict": request.new_tokens, "temperature": 0, "samplers": ["temperature"],
            "n_probs": LIKELIEST, "post_sampling_probs": false, "return_tokens": true, "cache_prompt": request.reuses_cache,
        });
        ("/completion", body)
    }

    fn completion(&self, reply: &Value) -> Option<Completion> {
        let tokens: Vec<i64> = serde_json::from_value(reply["tokens"].clone()).ok()?;
        let entries = reply["completion_probabilities"].as_array().map_or(&[][..], Vec::as_slice);
        let listed: Vec<i64> = entries.iter().map(|entry| entry["id"].as_i64()).collect::<Option<_>>()?;
        let choice = |(&id, entry): (&i64, Option<usize>)| {
            let Some(entry) = entry.map(|entry| &entries[entry]) else {
                return Some(Choice::new(Token { id: Some(id), word: String::new() }, Vec::new()));
            };
            let likeliest = entry["top_logprobs"].as_array()?.iter().map(candidate).collect::<Option<_>>()?;
            Some(Choice::new(candidate(entry)?.token, likeliest))
        };
        let choices = tokens.iter().zip(entries_by_token(&tokens, &listed)).map(choice).collect::<Option<_>>()?;
        Some(Completion { prompt_tokens: count(&reply["tokens_evaluated"]), choices })
    }
}

impl Engine for LlamaCpp {
    fn name(&self) -> &'static str {
        "llama.cpp"
    }

    fn has_float32_activations(&self) -> bool {
        true
    }

    fn keeps_request_ids(&self) -> bool {
        false
    }

    fn settings(&self, http: &Http, card: &Value) -> Settings {
        let (props, model) = (http.get("/props").unwrap_or_default(), &card["meta"]);
        let defaults = &props["default_generation_settings"];
        let mut settings = listed([
            ("llama.cpp", &props["build_info"]),
            ("engine.context_length", &defaults["n_ctx"]),
            ("config.hidden_size", &model["n_embd"]),
            ("config.vocab_size", &model["n_vocab"]),
            ("default.temperature", &defaults["params"]["temperature"]),
            ("default.top_k", &defaults["params"]["top_k"]),
            ("default.top_p", &defaults["params"]["top_p"]),
            ("default.repeat_penalty", &defaults["params"]["repeat_penalty"]),
        ]);
        if let Some((bytes, weights)) = model["size"].as_f64().zip(model["n_params"].as_f64()) {
            settings.insert("bits_per_weight".into(), format!("{:.1}", 8.0 * bytes / weights));
        }
        settings
    }

    fn tokenize(&self, at: &Endpoint, input: &Input) -> Result<Value, Failure> {
        let text = match input {
            Input::Chat(_) => {
                at.http.post("/apply-template", &json!({"model": at.model, "messages": input}))?["prompt"].take()
            }
            _ => json!(input),
        };
        Ok(at.http.post("/tokenize", &json!({"model": at.model, "content": text, "add_special": true}))?["tokens"]
            .take())
    }

    fn detokenize(&self, at: &Endpoint, tokens: &[i64]) -> Result<Value, Failure> {
        Ok(at.http.post("/detokenize", &json!({"model": at.model, "tokens": tokens}))?["content"].take())
    }
}

#[cfg(test)]
mod tests {
    use super::entries_by_token;

    #[test]
    fn an_entry_goes_only_to_a_token_that_it_surely_belongs_to() {
        assert_eq!(entries_by_token(&[7, 7, 3], &[7, 7, 3]), [Some(0), Some(1), Some(2)]);
        assert_eq!(entries_by_token(&[5, 7, 7, 3], &[7, 3]), [None, None, None, Some(1)]);
    }
}
