//! The text of each token, from a checkpoint's `tokenizer.json`.

use std::io::Read;
use std::path::Path;

use probe_core::dump::open_regular;
use rustc_hash::FxHashMap;
use serde::Deserialize;

const MOST_BYTES: u64 = 128 << 20;

pub struct Tokenizer {
    /// A token may hold a part of a character.
    pieces: FxHashMap<i64, Vec<u8>>,
}

#[derive(Deserialize)]
struct File {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    decoder: serde_json::Value,
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocabulary,
    continuing_subword_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocabulary {
    Ids(FxHashMap<String, i64>),
    /// Unigram models list their pieces in order, each with its score.
    Scored(Vec<(String, f64)>),
}

#[derive(Deserialize)]
struct Added {
    id: i64,
    content: String,
}

impl Tokenizer {
    /// `None` unless the folder has the very file that the recorder saw, since another would give wrong words.
    pub fn read(folder: &Path, checksum: &str) -> Option<Self> {
        let mut bytes = Vec::new();
        open_regular(&folder.join("tokenizer.json")).ok()?.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
        if checksum != format!("crc32 {:08x}", crc32fast::hash(&bytes)) {
            return None;
        }
        Some(Self::of_file(serde_json::from_slice(&bytes).ok()?))
    }

    fn of_file(File { model, added_tokens, decoder }: File) -> Self {
        let is_byte_level = decoder.to_string().contains("\"ByteLevel\"");
        let prefix = model.continuing_subword_prefix.unwrap_or_default();
        let bytes_of = |piece: &str| match piece.strip_prefix(&prefix) {
            _ if is_byte_level => piece.chars().map(byte_of_character).collect(),
            _ if prefix.is_empty() => of_sentencepiece(piece),
            Some(rest_of_word) => rest_of_word.into(),
            None => format!(" {piece}").into_bytes(),
        };
        let mut pieces: FxHashMap<i64, Vec<u8>> = match model.vocab {
            Vocabulary::Ids(ids) => ids.iter().map(|(piece, &id)| (id, bytes_of(piece))).collect(),
            Vocabulary::Scored(scored) => (0..).zip(scored.iter().map(|(piece, _)| bytes_of(piece))).collect(),
        };
        pieces.extend(added_tokens.into_iter().map(|token| (token.id, token.content.into_bytes())));
        Self { pieces }
    }

    /// An id that is no token stands in angle brackets.
    pub fn bytes(&self, token: i64) -> Vec<u8> {
        self.pieces.get(&token).cloned().unwrap_or_else(|| format!("<{token}>").into_bytes())
    }

    /// One for each token. A character that spans tokens goes to the last of them.
    pub fn words(&self, tokens: &[i64]) -> Vec<String> {
        let mut pending = Vec::new();
        let word = |&token: &i64| {
            pending.extend(self.bytes(token));
            let end = match std::str::from_utf8(&pending) {
                Err(cut) if cut.error_len().is_none() => cut.valid_up_to(),
                _ => pending.len(),
            };
            String::from_utf8_lossy(pending.drain(..end).as_slice()).into_owned()
        };
        tokens.iter().map(word).collect()
    }

    pub fn text(&self, tokens: &[i64]) -> String {
        String::from_utf8_lossy(&tokens.iter().flat_map(|&token| self.bytes(token)).collect::<Vec<_>>()).into_owned()
    }
}

/// Byte-level vocabularies write a printable byte as itself, and number the others from U+0100 on.
fn byte_of_character(character: char) -> u8 {
    match u32::from(character) {
        code @ ..0x100 => code as u8,
        code @ 0x100..=0x120 => (code - 0x100) as u8,
        code @ 0x121..=0x142 => (code - 0x121 + 0x7F) as u8,
        _ => 0xAD,
    }
}

fn of_sentencepiece(piece: &str) -> Vec<u8> {
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace('▁', " ").into_bytes(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn text(file: serde_json::Value, tokens: &[i64]) -> String {
        Tokenizer::of_file(serde_json::from_value(file).unwrap()).text(tokens)
    }

    #[test]
    fn each_kind_of_vocabulary_gives_its_text() {
        let vocab = json!({"Ġhi": 0, "Ċ": 1, "ä½": 2, "ł": 3});
        let added = json!([{"id": 4, "content": "<|end|>"}]);
        let byte_level = json!({"model": {"vocab": vocab}, "decoder": {"type": "ByteLevel"}, "added_tokens": added});
        assert_eq!(text(byte_level, &[0, 1, 2, 3, 4, 9]), " hi\n你<|end|><9>");
        assert_eq!(text(json!({"model": {"vocab": [["▁a", 0.0], ["<0x0A>", 0.0]]}}), &[0, 1]), " a\n");
        let word_pieces = json!({"model": {"vocab": {"play": 0, "##ing": 1}, "continuing_subword_prefix": "##"}});
        assert_eq!(text(word_pieces, &[0, 1]), " playing");
    }
}
