//! How llama.cpp's converter renames and changes the weights of each family of models.

use probe_core::dtype::Dtype;
use probe_core::dump::Bytes;
use probe_core::value::Layout;

use super::Header;

/// GGUF's name for each part of a layer, and that of Transformers.
const PARTS: [(&str, &str); 20] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.#.gate_proj"),
    ("ffn_up_exps", "mlp.experts.#.up_proj"),
    ("ffn_down_exps", "mlp.experts.#.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];
const PARTS_OF_MIXTRAL: [(&str, &str); 4] = [
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("ffn_gate_exps", "block_sparse_moe.experts.#.w1"),
    ("ffn_up_exps", "block_sparse_moe.experts.#.w3"),
    ("ffn_down_exps", "block_sparse_moe.experts.#.w2"),
];
const OUTSIDE_THE_LAYERS: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    None,
    /// llama.cpp rotates neighbouring channels of a head, where Transformers rotates its two halves.
    InterleavesHeads(usize),
    /// Gemma's norms multiply by one more than their weight.
    AddsOne,
    StacksExperts,
}

pub struct Family {
    /// Of queries and of keys, if their rows are interleaved.
    interleaved_heads: Option<[usize; 2]>,
    is_gemma: bool,
    /// It has norms both before and after its MLP.
    has_four_norms: bool,
    own_parts: &'static [(&'static str, &'static str)],
}

impl Family {
    pub(super) fn of(header: &Header) -> Option<Self> {
        let queries = header.own_number("attention.head_count");
        let heads = [queries, header.own_number("attention.head_count_kv").or(queries)];
        let interleaved_heads = Some(heads.map(|count| count.unwrap_or(0.0) as usize));
        let plain = Self { interleaved_heads: None, is_gemma: false, has_four_norms: false, own_parts: &[] };
        Some(match header.architecture() {
            "llama" => Self { interleaved_heads, own_parts: &PARTS_OF_MIXTRAL, ..plain },
            "granite" | "smollm3" => Self { interleaved_heads, ..plain },
            "qwen2" | "qwen3" | "qwen3moe" | "olmo2" | "olmoe" => plain,
            "gemma" => Self { is_gemma: true, ..plain },
            "gemma2" | "gemma3" => Self { is_gemma: true, has_four_norms: true, ..plain },
            _ => return None,
        })
    }

    /// The name that a tensor has in a checkpoint, with `#` for an expert's number, and what was done to it.
    pub fn origin_of(&self, name: &str) -> Option<(String, Change)> {
        let (stem, ending) = name.rsplit_once('.')?;
        let find = |names: &[(&str, &'static str)], own: &str| names.iter().find(|it| it.0 == own).map(|it| it.1);
        let (path, part) = match stem.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
            None => (find(&OUTSIDE_THE_LAYERS, stem)?.to_owned(), stem),
            Some((layer, part)) => {
                let theirs = match part {
                    "ffn_norm" if self.has_four_norms => "pre_feedforward_layernorm",
                    "ffn_norm" => "post_attention_layernorm",
                    _ => find(self.own_parts, part).or(find(&PARTS, part))?,
                };
                (format!("model.layers.{layer}.{theirs}"), part)
            }
        };
        let change = match (part, self.interleaved_heads) {
            ("attn_q", Some([heads, _])) | ("attn_k", Some([_, heads])) => Change::InterleavesHeads(heads),
            _ if part.ends_with("_exps") => Change::StacksExperts,
            _ if self.is_gemma && part.ends_with("norm") => Change::AddsOne,
            _ => Change::None,
        };
        Some((format!("{path}.{ending}"), change))
    }
}

impl Change {
    /// A tensor that does not fit the change stays as it is, and so differs from the checkpoint's.
    pub fn undo(self, bytes: Bytes<'static>, layout: &Layout) -> Bytes<'static> {
        let rows = layout.shape.first().copied().unwrap_or(1);
        match self {
            Self::InterleavesHeads(heads) if !bytes.is_empty() && rows.is_multiple_of(heads.saturating_mul(2)) => {
                let (head, row_bytes) = (rows / heads, bytes.len() / rows);
                let source = |row: usize| row - row % head + row % (head / 2) * 2 + row % head / (head / 2);
                let in_order: Vec<&[u8]> =
                    (0..rows).map(|row| &bytes[source(row) * row_bytes..][..row_bytes]).collect();
                Bytes::Owned(in_order.concat())
            }
            Self::AddsOne if layout.dtype == Dtype::F32 => {
                let less_one = |bytes: &[u8; 4]| (f32::from_le_bytes(*bytes) - 1.0).to_le_bytes();
                Bytes::Owned(bytes.as_chunks().0.iter().flat_map(less_one).collect())
            }
            _ => bytes,
        }
    }
}
