//! A server that is up, and what it says about itself.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use probe_compare::base::precision::Precision;
use probe_compare::base::words::some_of;
use serde_json::Value;

pub use crate::api::Settings;
use crate::api::{self, Completions, Endpoint, Engine};
use crate::completion::{Choice, Completion, Label, Request, Token};
use crate::http::{Failure, Http};
use crate::prompts::Input;

/// Of each position's likeliest tokens, so many are shown and need a word.
pub const SHOWN_CANDIDATES: usize = 5;

pub struct Server {
    endpoint: Endpoint,
    /// `None` for a server of which only the plain OpenAI API is known.
    engine: Option<&'static dyn Engine>,
    pub settings: Settings,
    words: Mutex<HashMap<i64, String>>,
}

impl Server {
    /// `model` chooses among those that it serves. Otherwise the first is taken.
    pub fn connect(http: Http, model: Option<&str>) -> Result<Self> {
        let models = http.get("/v1/models")?;
        let cards = models["data"].as_array().map_or(&[][..], Vec::as_slice);
        let Some(card) = cards.iter().find(|card| model.is_none_or(|model| card["id"] == model)) else {
            let served = some_of(cards.iter().map(|card| &card["id"]), 5);
            match model {
                Some(model) => bail!("{} serves another model than {model:?}: {served}", http.url("")),
                None => bail!("{} lists no model", http.url("/v1/models")),
            }
        };
        let endpoint = Endpoint { http, model: card["id"].as_str().unwrap_or_default().into() };
        let known = api::engine(card["owned_by"].as_str().unwrap_or_default());
        let mut settings = known.map(|engine| engine.settings(&endpoint.http, card)).unwrap_or_default();
        settings.insert("engine".into(), known.map_or("unknown", |engine| engine.name()).into());
        settings.insert("served_model".into(), card["root"].as_str().unwrap_or(&endpoint.model).into());
        // A router in front of the engine may pass on OpenAI's paths only.
        let tokenizes =
            |engine: &&dyn Engine| engine.tokenize(&endpoint, &Input::Text("a".into())).is_ok_and(|it| it.is_array());
        Ok(Self { engine: known.filter(tokenizes), endpoint, settings, words: Mutex::default() })
    }

    pub fn address(&self) -> String {
        self.endpoint.http.url("")
    }

    pub fn takes_tokens(&self) -> bool {
        self.engine.is_some()
    }

    pub fn keeps_request_ids(&self) -> bool {
        self.engine.is_some_and(|engine| engine.keeps_request_ids())
    }

    pub fn has_float32_activations(&self) -> bool {
        self.engine.is_some_and(|engine| engine.has_float32_activations())
    }

    /// The most tokens that a request may have, if the server says.
    pub fn context(&self) -> Option<usize> {
        ["engine.context_length", "longest_prompt"]
            .iter()
            .filter_map(|&name| self.settings.get(name)?.parse().ok())
            .min()
    }

    /// The coarsest precision that the server admits to.
    pub fn precision(&self) -> Option<Precision> {
        let setting = |name: &str| self.settings.get(name).filter(|value| *value != "auto");
        let of_bits = setting("bits_per_weight").and_then(|bits| bits.parse::<f64>().ok()).map(|bits| match bits {
            ..8.0 => Precision::Int4,
            ..15.0 => Precision::Int8,
            _ => Precision::Bf16,
        });
        let of_name = |name: &String| match name {
            _ if name.contains("fp8") && !name.contains("e5m2") => Precision::Fp8,
            _ if name.contains("int8") || name.contains("w8a8") => Precision::Int8,
            _ => name.parse().unwrap_or(Precision::Int4),
        };
        let quantised = ["quantization", "kv_cache_dtype"].into_iter().filter_map(setting).map(of_name);
        quantised.filter(|precision| precision.is_quantized()).chain(of_bits).max()
    }

    pub fn tokenize(&self, input: &Input) -> Result<Vec<i64>> {
        match (input, self.engine) {
            (Input::Tokens(tokens), _) => Ok(tokens.clone()),
            (_, Some(engine)) => serde_json::from_value(engine.tokenize(&self.endpoint, input)?)
                .with_context(|| format!("{} gives no list of tokens", self.endpoint.http.url("/tokenize"))),
            (_, None) => bail!("{} does not tell its tokens", self.address()),
        }
    }

    /// `None` if the server cannot tell, as for ids outside its vocabulary.
    pub fn text_of(&self, tokens: &[i64]) -> Option<String> {
        Some(self.engine?.detokenize(&self.endpoint, tokens).ok()?.as_str()?.into())
    }

    fn api_for(&self, request: &Request) -> &'static dyn Completions {
        match (self.engine, &request.input) {
            (Some(engine), Input::Tokens(_)) => engine,
            _ => api::PLAIN,
        }
    }

    /// The address that a request goes to, and its body.
    pub fn spelt_out(&self, request: &Request, label: Label<'_>) -> (String, Value) {
        let (path, body) = self.api_for(request).request(&self.endpoint.model, request, label);
        (self.endpoint.http.url(path), body)
    }

    pub fn complete(&self, request: &Request, label: Label<'_>) -> Result<Completion> {
        let (api, http) = (self.api_for(request), &self.endpoint.http);
        let (path, body) = api.request(&self.endpoint.model, request, label);
        let reply = match http.post_completion(path, &body, label.id) {
            // Python's JSON writer refuses NaN.
            Err(Failure::Refused { message, .. }) if message.contains("not JSON compliant") => {
                return Ok(Completion { prompt_tokens: 0, choices: vec![Choice::not_a_number()] });
            }
            // llama.cpp gives no answer whose bytes are not UTF-8. Its first token alone may do.
            Err(Failure::Refused { message, .. }) if message.starts_with("Failed to parse input") => {
                let first = Request { new_tokens: 1, ..request.clone() };
                return if request.new_tokens > 1 { self.complete(&first, label) } else { Ok(Completion::default()) };
            }
            reply => reply?,
        };
        let Some(mut completion) = api.completion(&reply) else {
            bail!("{} gives no log-probabilities, and its answers cannot be judged without them", http.url(path));
        };
        for choice in &mut completion.choices {
            self.add_word(&mut choice.taken);
            choice.likeliest.iter_mut().take(SHOWN_CANDIDATES).for_each(|it| self.add_word(&mut it.token));
        }
        Ok(completion)
    }

    fn add_word(&self, token: &mut Token) {
        if let Some(id) = token.id.filter(|_| token.word.is_empty()) {
            let mut words = self.words.lock().unwrap_or_else(PoisonError::into_inner);
            token.word = words.entry(id).or_insert_with(|| self.text_of(&[id]).unwrap_or(format!("<{id}>"))).clone();
        }
    }
}
