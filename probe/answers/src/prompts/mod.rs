//! What the servers are asked.

pub mod file;
pub mod own;

use serde::Serialize;
use serde_json::Value;

/// It is serialised as a request's body has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    /// OpenAI's list of messages.
    Chat(Value),
    Tokens(Vec<i64>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    /// As it reads in a sentence, after "the prompt".
    pub name: String,
    pub input: Input,
    /// Its tokens are cut to this many.
    pub length: Option<usize>,
}

impl Prompt {
    pub fn new(name: impl Into<String>, input: Input) -> Self {
        Self { name: name.into(), input, length: None }
    }
}

/// Prompts that share a prefix cache with each other, and with no other group.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub prompts: Vec<Prompt>,
    /// Otherwise they are sent one after another.
    pub is_at_once: bool,
    /// It is recorded even if its answers do not stand out.
    pub is_always_recorded: bool,
}

impl Group {
    pub fn of_one(prompt: Prompt) -> Self {
        Self { prompts: vec![prompt], is_at_once: false, is_always_recorded: false }
    }
}
