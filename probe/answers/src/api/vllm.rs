//! vLLM, which adds token ids and a salt for the prefix cache to OpenAI's API.

use serde_json::{Value, json};

use super::{Completions, Endpoint, Engine, LIKELIEST, Settings, listed, openai};
use crate::completion::{Completion, Label, Request, Token};
use crate::http::{Failure, Http};
use crate::prompts::Input;

pub struct Vllm;

impl Completions for Vllm {
    /// It does not ask for the prompt's log-probabilities, since vLLM would then pass its prefix cache by.
    fn request(&self, model: &str, request: &Request, label: Label<'_>) -> (&'static str, Value) {
        let body = json!({
            "model": model, "prompt": request.input, "max_tokens": request.new_tokens, "temperature": 0,
            "repetition_penalty": 1, "logprobs": LIKELIEST, "return_tokens_as_token_ids": true, "cache_salt": label.salt,
        });
        ("/v1/completions", body)
    }

    fn completion(&self, reply: &Value) -> Option<Completion> {
        let token =
            |text: &str| Some(Token { id: Some(text.strip_prefix("token_id:")?.parse().ok()?), word: String::new() });
        openai::of_text_completion(reply, token)
    }
}

impl Engine for Vllm {
    fn name(&self) -> &'static str {
        "vllm"
    }

    fn settings(&self, http: &Http, card: &Value) -> Settings {
        let version = http.get("/version").unwrap_or_default();
        let mut settings = listed([("vllm", &version["version"]), ("engine.context_length", &card["max_model_len"])]);
        let metrics = http.get_text("/metrics").unwrap_or_default();
        let of_cache =
            metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{")).unwrap_or_default();
        for (label, value) in of_cache.split("\",").filter_map(|pair| pair.split_once("=\"")) {
            let (name, value) = match label {
                "cache_dtype" => ("kv_cache_dtype", value),
                "block_size" => ("engine.page_size", value),
                "enable_prefix_caching" => ("engine.prefix_caching", if value == "True" { "on" } else { "off" }),
                _ => continue,
            };
            settings.insert(name.into(), value.into());
        }
        settings
    }

    fn tokenize(&self, at: &Endpoint, input: &Input) -> Result<Value, Failure> {
        let key = if matches!(input, Input::Chat(_)) { "messages" } else { "prompt" };
        Ok(at.http.post("/tokenize", &json!({"model": at.model, key: input}))?["tokens"].take())
    }

    fn detokenize(&self, at: &Endpoint, tokens: &[i64]) -> Result<Value, Failure> {
        Ok(at.http.post("/detokenize", &json!({"model": at.model, "tokens": tokens}))?["prompt"].take())
    }
}
