//! The user's prompts: one on each line of a text, or records as logs and evaluation harnesses write them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Group, Input, Prompt};

const MOST_BYTES: u64 = 256 << 20;
const MOST_PROMPTS: usize = 10_000;
/// So many are recorded where no answer stands out.
const ALWAYS_RECORDED: usize = 2;

/// Where a record may hold its prompt. The first that is there counts.
const KEYS: [&str; 14] = [
    "messages",
    "prompt_token_ids",
    "input_ids",
    "prompt",
    // OpenAI's batch files, and logs of requests.
    "body",
    "request",
    // lm-evaluation-harness.
    "arguments",
    "gen_args_0",
    "arg_0",
    // OpenCompass and AISBench; MT-Bench.
    "origin_prompt",
    "turns",
    "text",
    "input",
    "question",
];

/// Neighbours that begin alike share a prefix cache, as they did where they were logged.
pub fn groups(path: &Path) -> Result<Vec<Group>> {
    let prompts = read(path).with_context(|| path.display().to_string())?;
    let mut groups: Vec<Group> = Vec::new();
    for prompt in prompts {
        match groups.last_mut().filter(|group| shares_a_prefix(&group.prompts[0].input, &prompt.input)) {
            Some(group) => group.prompts.push(prompt),
            None => groups.push(Group::of_one(prompt)),
        }
    }
    groups.iter_mut().take(ALWAYS_RECORDED).for_each(|group| group.is_always_recorded = true);
    Ok(groups)
}

/// By enough to fill a page of a cache.
fn shares_a_prefix(first: &Input, second: &Input) -> bool {
    const ENOUGH_BYTES: usize = 100;
    let [first, second] = [first, second].map(|input| json!(input).to_string());
    first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count() >= ENOUGH_BYTES
}

fn read(path: &Path) -> Result<Vec<Prompt>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than 256 MiB; give a part of it");
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!has_errors && !text.contains('\0'), "it is no text in UTF-8; save it in that encoding");
    let is_named_json =
        path.extension().is_some_and(|it| ["json", "jsonl", "ndjson"].iter().any(|end| it.eq_ignore_ascii_case(end)));
    let prompts = if is_named_json || text.trim_start().starts_with("{\"") { of_json(&text)? } else { of_lines(&text) };
    ensure!(!prompts.is_empty(), "it holds no prompt");
    ensure!(
        prompts.len() <= MOST_PROMPTS,
        "it holds {} prompts, and the limit is {MOST_PROMPTS}; give a part of it",
        prompts.len()
    );
    Ok(prompts)
}

fn of_lines(text: &str) -> Vec<Prompt> {
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim().is_empty());
    lines.map(|(number, line)| Prompt::new(format!("line {number}"), Input::Text(line.into()))).collect()
}

/// The records stand one after another, or in one list.
fn of_json(text: &str) -> Result<Vec<Prompt>> {
    let mut records: Vec<Value> =
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().context("it is no JSON")?;
    if let [only] = &mut records[..] {
        match only.take() {
            Value::Array(listed) if !listed.first().is_some_and(is_part_of_a_prompt) => records = listed,
            // OpenCompass numbers its records by their keys.
            Value::Object(numbered) if numbered.contains_key("0") => records = numbered.into_values().collect(),
            other => *only = other,
        }
    }
    let prompt = |(number, record): (usize, &Value)| match input_of(record) {
        Some(input) => Ok(Prompt::new(format!("record {number}"), input)),
        None => bail!("record {number} holds no prompt; expected text under `prompt`, or a list under `messages`"),
    };
    (1..).zip(&records).map(prompt).collect()
}

/// A message or a token.
fn is_part_of_a_prompt(item: &Value) -> bool {
    item["role"].is_string() || item.is_u64()
}

fn input_of(value: &Value) -> Option<Input> {
    match value {
        Value::String(text) if !text.is_empty() => Some(Input::Text(text.clone())),
        Value::Object(record) => KEYS.iter().find_map(|&key| input_of(record.get(key)?)),
        Value::Array(items) => match items.first()? {
            first if first["role"].is_string() => Some(Input::Chat(items.iter().map(message).collect())),
            first if first.is_u64() => serde_json::from_value(value.clone()).ok().map(Input::Tokens),
            first => input_of(first),
        },
        _ => None,
    }
}

/// OpenCompass has names of its own for the roles and the content.
fn message(given: &Value) -> Value {
    let role = match given["role"].as_str() {
        Some("HUMAN") => "user",
        Some("BOT") => "assistant",
        Some("SYSTEM") => "system",
        _ => return given.clone(),
    };
    json!({"role": role, "content": given["prompt"]})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inputs(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Input>> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join(name), content)?;
        Ok(groups(&folder.path().join(name))?.into_iter().flat_map(|group| group.prompts).map(|it| it.input).collect())
    }

    #[test]
    fn a_text_reads_the_same_however_it_was_saved() {
        let expected = ["one", "二"].map(|text| Input::Text(text.into()));
        let utf16: Vec<u8> = "\u{FEFF}one\r\n二".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in ["one\n二\n".as_bytes(), "\u{FEFF}one\r\n\r\n二".as_bytes(), &utf16] {
            assert_eq!(inputs("p.txt", content).unwrap(), expected);
        }
    }

    #[test]
    fn the_records_of_logs_and_harnesses_are_read() {
        let (text, chat) = (Input::Text("a".into()), Input::Chat(json!([{"role": "user", "content": "a"}])));
        for (record, expected) in [
            (json!({"prompt": "a", "text": "its answer"}), &text),
            (json!({"custom_id": "1", "body": {"messages": [{"role": "user", "content": "a"}]}}), &chat),
            (json!({"doc": {}, "arguments": {"gen_args_0": {"arg_0": "a", "arg_1": {}}}}), &text),
            (json!({"arguments": [["a", " its answer"]]}), &text),
            (json!({"origin_prompt": [{"role": "HUMAN", "prompt": "a"}]}), &chat),
            (json!({"prompt_token_ids": [1, 2]}), &Input::Tokens(vec![1, 2])),
        ] {
            for content in [
                format!("{record}\n{record}\n"),
                format!("{:#}", json!([record, record])),
                json!({"0": record, "1": record}).to_string(),
            ] {
                assert_eq!(inputs("p.json", &content).unwrap(), [expected.clone(), expected.clone()], "{content}");
            }
        }
    }

    #[test]
    fn an_error_names_the_file_and_the_cause() {
        let error = |content: &str| format!("{:#}", inputs("p.jsonl", content).unwrap_err());
        assert!(error("{\"prompt\": \"a\"}\n{\"id\": 3}").contains("p.jsonl: record 2 holds no prompt"));
        assert!(error("{\"prompt\": \"a\"}\n{\"prompt\"").contains("line 2"));
        assert!(error("").contains("p.jsonl: it holds no prompt"));
    }
}
