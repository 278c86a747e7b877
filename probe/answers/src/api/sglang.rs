//! SGLang's own API. Its OpenAI API gives no ids for the likeliest tokens.

use serde_json::{Value, json};

use super::{Completions, Endpoint, Engine, LIKELIEST, Settings, count, listed, logprob, vllm};
use crate::completion::{Candidate, Choice, Completion, Label, Request, Token};
use crate::http::{Failure, Http};
use crate::prompts::Input;

pub struct Sglang;

/// Takes a log-probability, an id and a word.
fn candidate(triple: &Value) -> Option<Candidate> {
    let token = Token { id: Some(triple[1].as_i64()?), word: triple[2].as_str().unwrap_or_default().into() };
    Some(Candidate { token, logprob: logprob(&triple[0]) })
}

impl Completions for Sglang {
    fn request(&self, _model: &str, request: &Request, label: Label<'_>) -> (&'static str, Value) {
        let sampling = json!({"max_new_tokens": request.new_tokens, "temperature": 0, "repetition_penalty": 1});
        let body = json!({
            "input_ids": request.input, "sampling_params": sampling, "rid": label.id, "extra_key": label.salt,
            "return_logprob": true, "top_logprobs_num": LIKELIEST, "return_text_in_logprobs": true,
        });
        ("/generate", body)
    }

    fn completion(&self, reply: &Value) -> Option<Completion> {
        let about = &reply["meta_info"];
        let choice = |(taken, likeliest): (&Value, &Value)| {
            Some(Choice::new(
                candidate(taken)?.token,
                likeliest.as_array()?.iter().map(candidate).collect::<Option<_>>()?,
            ))
        };
        let positions = about["output_token_logprobs"].as_array()?.iter().zip(about["output_top_logprobs"].as_array()?);
        Some(Completion {
            prompt_tokens: count(&about["prompt_tokens"]),
            choices: positions.map(choice).collect::<Option<_>>()?,
        })
    }
}

impl Engine for Sglang {
    fn name(&self) -> &'static str {
        "sglang"
    }

    fn settings(&self, http: &Http, card: &Value) -> Settings {
        let info = http.get("/server_info").or_else(|_| http.get("/get_server_info")).unwrap_or_default();
        let mut settings = listed([
            ("sglang", &info["version"]),
            ("dtype", &info["dtype"]),
            ("quantization", &info["quantization"]),
            ("kv_cache_dtype", &info["kv_cache_dtype"]),
            ("engine.attention_backend", &info["attention_backend"]),
            ("engine.page_size", &info["page_size"]),
            ("engine.tensor_parallel", &info["tp_size"]),
            ("engine.context_length", &card["max_model_len"]),
            // The cache may hold fewer tokens than the model's context.
            ("longest_prompt", &info["max_req_input_len"]),
        ]);
        if let Some(is_off) = info["disable_radix_cache"].as_bool() {
            settings.insert("engine.prefix_caching".into(), if is_off { "off" } else { "on" }.into());
        }
        settings
    }

    fn tokenize(&self, at: &Endpoint, input: &Input) -> Result<Value, Failure> {
        vllm::Vllm.tokenize(at, input)
    }

    fn detokenize(&self, at: &Endpoint, tokens: &[i64]) -> Result<Value, Failure> {
        let body = json!({"model": at.model, "tokens": tokens, "skip_special_tokens": false});
        Ok(at.http.post("/detokenize", &body)?["text"].take())
    }
}
