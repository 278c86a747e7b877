//! Whether two servers make the same tokens of the same prompts.

use anyhow::{Result, bail};
use probe_compare::Both;
use probe_compare::base::words::{counted, where_texts_part};

use crate::asking::is_refused_chat;
use crate::prompts::{Group, Input, Prompt};
use crate::server::Server;
use crate::verdict::{Cause, Finding};

const SAMPLE: &str = "The keeper of the lighthouse counted eleven ships";

/// What the golden server makes of the prompts.
pub struct Tokenized {
    sample: Vec<i64>,
    prompts: Vec<(Prompt, Vec<i64>)>,
}

impl Tokenized {
    pub fn by(golden: &Server, groups: &[Group]) -> Result<Self> {
        let mut prompts = Vec::new();
        for prompt in groups.iter().flat_map(|group| &group.prompts) {
            match golden.tokenize(&prompt.input) {
                Ok(tokens) => prompts.push((prompt.clone(), tokens)),
                Err(error) if is_refused_chat(prompt, &error) => {}
                Err(error) => return Err(error),
            }
        }
        // Another tokenizer changes the messages too, so plain texts are looked at first.
        prompts.sort_by_key(|(prompt, _)| matches!(prompt.input, Input::Chat(_)));
        Ok(Self { sample: golden.tokenize(&Input::Text(SAMPLE.into()))?, prompts })
    }

    /// It is an error if the target has another vocabulary altogether.
    pub fn first_difference(&self, target: &Server, redact: bool) -> Result<Option<Finding>> {
        let reads_the_sample = |text: String| text.to_lowercase().contains(&SAMPLE.to_lowercase());
        if target.tokenize(&Input::Text(SAMPLE.into()))? != self.sample
            && !target.text_of(&self.sample).is_some_and(reads_the_sample)
        {
            bail!("{} serves another model than the golden server: their vocabularies differ", target.address());
        }
        for (prompt, golden) in &self.prompts {
            let own = match target.tokenize(&prompt.input) {
                Err(error) if is_refused_chat(prompt, &error) => {
                    let clause =
                        "the target refuses messages that the golden server takes, as it would with no chat template";
                    let evidence = Vec::from_iter((!redact).then(|| ("refusal", error.to_string())));
                    return Ok(Some(Finding { cause: Cause::ChatTemplate, clause: clause.into(), evidence }));
                }
                own => own?,
            };
            if own != *golden {
                return Ok(Some(describe(prompt, Both::new(&own, golden), target, redact)));
            }
        }
        Ok(None)
    }
}

/// Both servers have one vocabulary, so `reader` can put the tokens of either into words.
fn describe(prompt: &Prompt, tokens: Both<&[i64]>, reader: &Server, redact: bool) -> Finding {
    const TOKENS_SHOWN: usize = 4;
    let same = tokens.target.iter().zip(tokens.golden).take_while(|(a, b)| a == b).count();
    let (cause, what) = match prompt.input {
        Input::Chat(_) => (Cause::ChatTemplate, "chat template"),
        _ => (Cause::Tokenizer, "tokenizer"),
    };
    let mut clause =
        format!("the target's {what} makes other tokens of the prompt {:?}, from position {same} on", prompt.name);
    let lengths = format!(
        "{} in the target, and {} in the golden run",
        counted(tokens.target.len(), "token"),
        tokens.golden.len()
    );
    let mut evidence = vec![("length", lengths)];
    if !redact {
        let texts = tokens.map(|tokens| reader.text_of(tokens).unwrap_or_default());
        if let Some(Both { target, golden }) = where_texts_part(texts.as_ref().map(String::as_str)) {
            clause += &format!(": it reads {target}, where the golden run's reads {golden}");
        }
        let pieces = tokens.map(|tokens| {
            let word = |&id: &i64| format!("{id} {:?}", reader.text_of(&[id]).unwrap_or_default());
            let words: Vec<String> = tokens[same..].iter().take(TOKENS_SHOWN).map(word).collect();
            if words.is_empty() { "ends there".into() } else { format!("goes on with {}", words.join(", ")) }
        });
        evidence.extend([("target", pieces.target), ("golden", pieces.golden)]);
    }
    Finding { cause, clause, evidence }
}
