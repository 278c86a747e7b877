//! What each engine's server is sent, and how its replies are read.

mod llama_cpp;
mod openai;
mod sglang;
mod vllm;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::completion::{Completion, Label, Request};
use crate::http::{Failure, Http};
use crate::prompts::Input;

/// vLLM allows 20 unless it is told otherwise.
const LIKELIEST: usize = 10;

pub type Settings = BTreeMap<String, String>;

/// Where a request goes, and for which of the server's models.
#[derive(Clone)]
pub struct Endpoint {
    pub http: Http,
    pub model: String,
}

pub trait Completions: Sync {
    /// The path and the body. Decoding is greedy, with no penalty, whatever the server's defaults are.
    fn request(&self, model: &str, request: &Request, label: Label<'_>) -> (&'static str, Value);
    /// `None` if the reply has another form, or no log-probabilities.
    fn completion(&self, reply: &Value) -> Option<Completion>;
}

/// An engine that takes and gives token ids.
pub trait Engine: Completions {
    fn name(&self) -> &'static str;
    /// Whether it keeps them so, whatever the type of its weights.
    fn has_float32_activations(&self) -> bool {
        false
    }
    /// Whether its dump names a request by the id that it was sent with.
    fn keeps_request_ids(&self) -> bool {
        true
    }
    /// Only such values as cannot be secrets. `card` is the model's entry in `/v1/models`.
    fn settings(&self, http: &Http, card: &Value) -> Settings;
    /// A list of ids, as a prompt of this text or of these messages would have them.
    fn tokenize(&self, at: &Endpoint, input: &Input) -> Result<Value, Failure>;
    fn detokenize(&self, at: &Endpoint, tokens: &[i64]) -> Result<Value, Failure>;
}

pub const PLAIN: &dyn Completions = &openai::OpenAi;

/// By what `/v1/models` gives as `owned_by`.
pub fn engine(owner: &str) -> Option<&'static dyn Engine> {
    match owner {
        "vllm" => Some(&vllm::Vllm),
        "sglang" => Some(&sglang::Sglang),
        "llamacpp" => Some(&llama_cpp::LlamaCpp),
        _ => None,
    }
}

/// Takes our name for each setting, and its value in a reply.
fn listed<'a>(values: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Settings {
    let in_words = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    };
    values.into_iter().filter_map(|(name, value)| Some((name.into(), in_words(value)?))).collect()
}

/// JSON has no NaN, so servers write null.
fn logprob(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_default() as usize
}
