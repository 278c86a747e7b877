"""GGUF files against the checkpoints that they were converted from."""

import numpy as np
import pytest
import torch
import transformers

from portlab.conversion import convert, numbers_of, weights_of

SIZES = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def saved(folder, family="llama", dtype=torch.bfloat16, **options):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **options})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    model.save_pretrained(folder / "checkpoint")
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma2", {"dtype": torch.float32}),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_a_right_conversion_matches_in_every_type(tmp_path, probe, family, options):
    model = saved(tmp_path, family, **options)
    for kind in ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0"):
        ran = probe("compare", convert(model, tmp_path / f"{kind}.gguf", kind), "checkpoint")
        assert ran.status == 0 and ran.json["coverage"]["compared"] > 20, ran.out + ran.err
    assert "match within int4 rounding: all " in ran.out
    assert probe("compare", "checkpoint", "Q8_0.gguf").status == probe("compare", "Q4_0.gguf", "F16.gguf").status == 0


def swap_rows(weight):
    weight[[5, 900]] = weight[[900, 5]]


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize(
    ("name", "spoil", "named"),
    [
        ("blk.1.attn_k.weight", np.random.default_rng(0).shuffle, "model.layers.1.self_attn.k_proj.weight"),
        ("blk.0.ffn_up.weight", lambda weight: np.multiply(weight, 1.06, weight), "model.layers.0.mlp.up_proj.weight"),
        ("output_norm.weight", lambda weight: np.add(weight, 1, weight), "model.norm.weight"),
        ("token_embd.weight", swap_rows, "model.embed_tokens.weight"),
    ],
)
def test_a_wrong_weight_is_named_through_its_quantisation(tmp_path, probe, kind, name, spoil, named):
    model = saved(tmp_path)
    weights = weights_of(model)
    spoil(weights[name])
    ran = probe("compare", convert(model, tmp_path / "m.gguf", kind, weights=weights), "checkpoint")
    assert ran.status == 1 and f"the weights are not the same: {named} " in ran.out, ran.out


def test_a_wrong_number_and_a_missing_tensor_are_no_match(tmp_path, probe):
    model = saved(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500_000})
    numbers = {key: number for key, number in numbers_of(model).items() if key != "rope.freq_base"}
    ran = probe("compare", convert(model, tmp_path / "base.gguf", numbers=numbers), "checkpoint")
    assert ran.status == 1 and "config.rope_theta is 10000, and should be 500000" in ran.out
    weights = {name: weight for name, weight in weights_of(model).items() if name != "output.weight"}
    ran = probe("compare", convert(model, tmp_path / "head.gguf", weights=weights), "checkpoint")
    assert ran.json["verdict"] == "inconclusive" and "lacks 1 tensor" in ran.out


def test_llama_3_needs_its_rope_divisors(tmp_path, probe):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
    model = saved(tmp_path, rope_parameters={"rope_type": "llama3", "rope_theta": 10_000, **scaling})
    assert probe("compare", convert(model, tmp_path / "without.gguf"), "checkpoint").json["verdict"] == "inconclusive"
    divisors = 10_000 ** -(np.arange(8) / 8) / model.model.rotary_emb.inv_freq.float().numpy()
    weights = {**weights_of(model), "rope_freqs.weight": divisors.astype("float32")}
    assert probe("compare", convert(model, tmp_path / "with.gguf", weights=weights), "checkpoint").status == 0


def test_a_split_model_is_opened_by_its_first_file(tmp_path, probe):
    convert(saved(tmp_path), tmp_path / "m.gguf", tensors_in_a_file=8)
    assert probe("compare", "m-00001-of-00003.gguf", "checkpoint").status == 0
    assert (
        "give the one that ends in -00001-of-00003.gguf" in probe("compare", "m-00002-of-00003.gguf", "checkpoint").err
    )
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    ran = probe("compare", "m-00001-of-00003.gguf", "checkpoint")
    assert ran.status == 2 and "m-00003-of-00003.gguf" in ran.err


def test_what_cannot_be_read_or_is_not_known_is_refused(tmp_path, probe):
    whole = convert(saved(tmp_path), tmp_path / "whole.gguf").read_bytes()
    many_tensors = whole[:8] + (1 << 40).to_bytes(8, "little") + whole[16:]
    for content in (b"", b"<html>", whole[:100], whole[:-100], many_tensors):
        (tmp_path / "bad.gguf").write_bytes(content)
        ran = probe("compare", "bad.gguf", "checkpoint")
        assert ran.status == 2 and "bad.gguf" in ran.err
    (tmp_path / "other.gguf").write_bytes(whole.replace(b"llama", b"zebra"))
    ran = probe("compare", "other.gguf", "checkpoint")
    assert ran.status == 2 and 'how a model of the kind "zebra" is converted' in ran.err
