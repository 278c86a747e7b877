//! What a conversion takes from `config.json`. Each number stands among the tensors, as `config.<key>`.

use std::f64::consts::TAU;
use std::path::Path;

use probe_core::dtype::Dtype;
use probe_core::dump::open_regular;
use probe_core::error::{Error, Result};
use probe_core::value::{Layout, Slot, Value};
use serde_json::Value as Json;

use super::Header;
use crate::import::payloads::{Contents, Stored};

const ROPE_BASE: &str = "rope_theta";
const ROPE_FACTOR: &str = "factor";
const MAX_HEAD_SIZE: f64 = 4096.0;

/// The key in `config.json`, the key in GGUF, and what llama.cpp takes if a file lacks that.
const KEYS: [(&str, &str, Option<f64>); 14] = [
    ("num_hidden_layers", "block_count", None),
    ("num_attention_heads", "attention.head_count", None),
    ("num_key_value_heads", "attention.head_count_kv", None),
    ("num_experts_per_tok", "expert_used_count", None),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon", None),
    (ROPE_BASE, "rope.freq_base", Some(10_000.0)),
    (ROPE_FACTOR, "rope.scaling.factor", Some(1.0)),
    ("sliding_window", "attention.sliding_window", None),
    ("attn_logit_softcapping", "attn_logit_softcapping", None),
    ("final_logit_softcapping", "final_logit_softcapping", None),
    ("attention_multiplier", "attention.scale", None),
    ("embedding_multiplier", "embedding_scale", None),
    ("residual_multiplier", "residual_scale", None),
    ("logits_scaling", "logit_scale", None),
];

fn name_of(key: &str) -> String {
    if key == ROPE_FACTOR { "config.rope_scaling.factor".into() } else { format!("config.{key}") }
}

fn floats(path: &Path, name: &str, numbers: &[f64]) -> Result<Slot<Stored>> {
    let bytes = numbers.iter().flat_map(|&number| (number as f32).to_le_bytes()).collect();
    let stored = Stored::in_memory(&path.into(), bytes, Layout::contiguous(Dtype::F32, &[numbers.len()]))?;
    Ok(Slot { name: name.into(), value: Value::Tensor(stored) })
}

pub(super) fn of_gguf(path: &Path, header: &Header) -> Result<Contents> {
    let numbers = KEYS.iter().filter_map(|&(key, own, usual)| Some((key, header.own_number(own).or(usual)?)));
    numbers.map(|(key, number)| floats(path, &name_of(key), &[number])).collect()
}

struct Config(Json);

impl Config {
    /// Transformers 5 keeps in `rope_parameters` what earlier versions keep at the top and in `rope_scaling`.
    fn get(&self, key: &str) -> &Json {
        let of_rope =
            [&self.0["rope_parameters"], &self.0["rope_parameters"]["full_attention"], &self.0["rope_scaling"]];
        of_rope.into_iter().map(|place| &place[key]).find(|found| !found.is_null()).unwrap_or(&self.0[key])
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.get(key).as_f64()
    }

    /// For Llama 3's rope, GGUF has a divisor for each frequency.
    fn rope_divisors(&self) -> Option<Vec<f64>> {
        if self.get("rope_type") != "llama3" {
            return None;
        }
        let head =
            self.number("head_dim").or(Some(self.number("hidden_size")? / self.number("num_attention_heads")?))?;
        let (base, factor) = (self.number(ROPE_BASE)?, self.number(ROPE_FACTOR)?);
        let (low, high) = (self.number("low_freq_factor")?, self.number("high_freq_factor")?);
        let context = self.number("original_max_position_embeddings")?;
        let divisor = |pair: usize| {
            let turns = context / (TAU * base.powf(2.0 * pair as f64 / head));
            let unscaled = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            1.0 / ((1.0 - unscaled) / factor + unscaled)
        };
        Some((0..head.min(MAX_HEAD_SIZE) as usize / 2).map(divisor).collect())
    }
}

/// It also leaves out what a right conversion leaves out, and repeats what that repeats.
pub(super) fn add_to_checkpoint(checkpoint: &Path, contents: &mut Contents, converted: &Contents) -> Result<()> {
    let folder = if checkpoint.is_dir() { checkpoint } else { checkpoint.parent().unwrap_or(checkpoint) };
    let path = folder.join("config.json");
    let config = serde_json::from_reader(std::io::BufReader::new(open_regular(&path)?));
    let config = Config(config.map_err(|cause| Error::damaged(&path, cause))?);
    let find = |contents: &Contents, name: &str| contents.iter().find(|slot| slot.name.as_str() == name).cloned();
    let divisors = config.rope_divisors();
    if let Some(divisors) = &divisors {
        let mut slot = floats(&path, "rope_freqs.weight", divisors)?;
        if let Value::Tensor(stored) = &mut slot.value {
            stored.rounded_to = Some(super::OF_A_FORMULA);
        }
        contents.push(slot);
    }
    for (key, _, usual) in KEYS {
        let (name, has_it) = (name_of(key), find(converted, &name_of(key)).is_some());
        let number = match key {
            ROPE_FACTOR if divisors.is_some() => usual,
            // Many configs have a window that their model does not use, and llama.cpp has none for those.
            "sliding_window" if !has_it => None,
            "num_key_value_heads" if has_it => config.number(key).or(config.number("num_attention_heads")),
            _ => config.number(key).or(usual),
        };
        contents.extend(number.map(|number| floats(&path, &name, &[number])).transpose()?);
    }
    contents.retain(|slot| !slot.name.as_str().ends_with("rotary_emb.inv_freq"));
    let head = "lm_head.weight";
    match (find(contents, head), find(converted, head)) {
        (None, Some(_)) => {
            contents.extend(find(contents, "model.embed_tokens.weight").map(|slot| Slot { name: head.into(), ..slot }));
        }
        (Some(_), None) if config.get("tie_word_embeddings") == true => contents.retain(|it| it.name.as_str() != head),
        _ => {}
    }
    Ok(())
}
