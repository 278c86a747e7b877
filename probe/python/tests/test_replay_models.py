"""`probe replay --model`: checkpoints, other kinds of model, quantised targets, and causes."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from precision_probe import compare, record, replay
from precision_probe._torch.deferred import Deferred, loading
from toy_engine import llama, serve
from toys import change_output

PROMPTS = [list(range(5, 22)), list(range(150, 139, -1))]
IDS = torch.randint(5, 90, (1, 24), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 4, "initializer_range": 0.15}


def saved(folder, config, auto=transformers.AutoModelForCausalLM, **options):
    """Saves a random model, and loads it again as a target."""
    torch.manual_seed(0)
    auto.from_config(config).bfloat16().save_pretrained(folder / "model", **options)
    return auto.from_pretrained(folder / "model", dtype=torch.bfloat16, attn_implementation="eager")


def replayed(folder, model, name="target", **inputs):
    with torch.no_grad(), record(model, folder / name):
        model.generate(**{"input_ids": IDS, **inputs}, min_new_tokens=3, max_new_tokens=3, pad_token_id=0)
    return replay(folder / name, folder / "model")


def causes(report):
    return {fault["module"]: (fault["looks_like"] or {}).get("kind") for fault in report.to_dict()["faults"]}


def test_only_the_chosen_experts_are_read():
    read = []

    def stored(name):
        tensor = torch.full((4, 2), float(len(name)), dtype=torch.bfloat16)
        return Deferred(tensor, tensor.device, lambda: read.append(name) or tensor)

    with loading():
        stacks = [
            torch.stack([stored(f"{part}{expert}")[...].float() for expert in range(8)]) for part in ("gate", "up")
        ]
        fused = torch.nn.Parameter(torch.cat(stacks, 1).transpose(1, 2).contiguous(), requires_grad=False)
    assert not read
    assert fused[torch.tensor(5)].tolist() == [[5.0] * 4 + [3.0] * 4] * 2 and read == ["gate5", "up5"]


def test_a_broken_or_other_checkpoint_is_named(tmp_path):
    model = saved(tmp_path, transformers.LlamaConfig(**SMALL), max_shard_size="100KB")
    with torch.no_grad(), record(model, tmp_path / "target"):
        model(IDS)
    shard = sorted((tmp_path / "model").glob("model-*"))[1]
    other = shutil.copytree(tmp_path / "model", tmp_path / "other")
    for weight in model.parameters():
        weight.data *= 1.1
    model.save_pretrained(other, max_shard_size="100KB")
    with pytest.raises(ValueError, match=r"another model than .*other, whose weights differ"):
        replay(tmp_path / "target", other)
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name}: it is damaged or cut short"):
        replay(tmp_path / "target", tmp_path / "model")
    shard.unlink()
    with pytest.raises(ValueError, match=f"lacks 1 of its .* shards: {shard.name}"):
        replay(tmp_path / "target", tmp_path / "model")


def test_the_advice_to_replay_can_be_pasted_and_is_limited_to_the_suspect(tmp_path, probe):
    model = saved(tmp_path, transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 8}))
    for name in ("golden", "target"):
        with torch.no_grad(), record(model, tmp_path / name):
            model(IDS)
        model.model.layers[6].self_attn.scaling *= 2
    advice = next(
        line for line in repr(compare(tmp_path / "target", tmp_path / "golden")).splitlines() if "replay" in line
    )
    words = shlex.split(advice.split("`")[1])
    assert words[-2:] == ["--layers", "6"]
    assert "which is 2 times" in probe(*words[1:]).json["summary"]
    report = replay(tmp_path / "target", tmp_path / "model", layers=[2, 5])
    assert report and "match in model.layers.2, model.layers.5 alone" in report.summary, report


def test_some_layers_and_requests_of_an_engine(tmp_path):
    llama().save_pretrained(tmp_path / "model")

    def plant(engine, _):
        for block in (1, 3):
            change_output(engine.blocks[block].ffn.both, lambda out: 1.1 * out)

    serve(tmp_path / "dump", PROMPTS, dtype=torch.bfloat16, chunk=9, plant=plant)
    report = replay(tmp_path / "dump", tmp_path / "model", layers=3)
    assert list(causes(report)) == ["blocks.3.ffn.both"], report
    report = replay(tmp_path / "dump", tmp_path / "model", layers=2, request=report.first_divergence["request"])
    assert report and "was not given the prompt" in repr(report), report
    with pytest.raises(ValueError, match="has no request nobody"):
        replay(tmp_path / "dump", tmp_path / "model", request="nobody")


def test_an_encoder_decoder(tmp_path):
    config = transformers.T5Config(
        vocab_size=100, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    model = saved(tmp_path, config, transformers.AutoModelForSeq2SeqLM)
    assert (report := replayed(tmp_path, model, "healthy")), report
    change_output(model.get_submodule(site := "decoder.block.1.layer.1.EncDecAttention.o"), lambda out: 1.1 * out)
    assert list(causes(replayed(tmp_path, model))) == [site]


def test_a_vision_language_model(tmp_path):
    vision = transformers.CLIPVisionConfig(**{**SMALL, "num_hidden_layers": 2}, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SMALL), image_token_index=99
    )
    model = saved(tmp_path, config, transformers.AutoModelForImageTextToText)
    inputs = {
        "input_ids": torch.cat([torch.full((1, 4), 99), IDS], 1),
        "pixel_values": torch.randn(1, 3, 16, 16).bfloat16(),
    }
    assert (report := replayed(tmp_path, model, "healthy", **inputs)), report
    site = next(path for path, _ in model.named_modules() if path.endswith("layers.0.mlp.fc1"))
    change_output(model.get_submodule(site), lambda out: 1.1 * out)
    assert list(causes(replayed(tmp_path, model, **inputs))) == [site]


def test_causes_in_norms_activations_and_a_soft_cap(tmp_path):
    model = saved(tmp_path, transformers.Gemma2Config(**SMALL, attn_logit_softcapping=2.0, query_pre_attn_scalar=16))
    first, second, third, _ = model.model.layers
    first.input_layernorm.eps = 0.5
    first.self_attn.attn_logit_softcapping = None
    second.mlp.act_fn.forward = torch.nn.functional.silu
    norm = third.post_attention_layernorm
    norm.forward = lambda x: (norm._norm(x.float()) * (2 + norm.weight)).to(x.dtype)
    assert causes(replayed(tmp_path, model)) == {
        "model.layers.0.input_layernorm": "norm_epsilon",
        "model.layers.0.self_attn": "attention_soft_cap",
        "model.layers.1.mlp.act_fn": "activation",
        "model.layers.2.post_attention_layernorm": "norm_offset",
    }


def test_a_lost_sink(tmp_path):
    model = saved(tmp_path, transformers.GptOssConfig(**SMALL, num_local_experts=4, num_experts_per_tok=2))
    attention, sinks = model.model.layers[1].self_attn, model.model.layers[1].self_attn.sinks
    attention.register_forward_pre_hook(lambda *_: attention._parameters.update(sinks=sinks - 1000))
    assert causes(replayed(tmp_path, model)) == {"model.layers.1.self_attn": "attention_sink"}


def test_a_lost_routing_scale(tmp_path):
    sizes = {name: size for name, size in SMALL.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    }
    model = saved(tmp_path, transformers.DeepseekV3Config(**sizes, **latent, **experts, moe_intermediate_size=32))
    for module in model.model.layers[2].modules():
        if hasattr(module, "routed_scaling_factor"):
            module.routed_scaling_factor = 1.0
    assert list(causes(replayed(tmp_path, model)).values()) == ["routing_scale"]


class Quantised(torch.nn.Module):
    """int8 with a scale for each token too, or 4 bits in groups of 32."""

    def __init__(self, weight, bits):
        super().__init__()
        self.bits, self.zero = bits, 8 * (bits == 4)
        groups = weight.detach().float().unflatten(1, (-1, 32 if bits == 4 else weight.shape[1]))
        self.scale = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
        stored = ((groups / self.scale).round() + self.zero).flatten(1).to(torch.uint8 if bits == 4 else torch.int8)
        self.weight = torch.nn.Parameter(stored, requires_grad=False)

    def forward(self, x):
        weight = (self.weight.float().unflatten(1, (self.scale.shape[1], -1)) - self.zero) * self.scale
        step = x.float().abs().amax(-1, keepdim=True) / 127
        return (((x / step).round() * step if self.bits == 8 else x.float()) @ weight.flatten(1).T).to(x.dtype)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_matches_and_a_wrong_scale_or_zero_point_stands_out(tmp_path, bits):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for path, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(path, Quantised(module.weight, bits))
    text = "The night train stopped twice before the border, and each time a man with a lantern tapped on the wheels."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    for dump in ("healthy", "faulty"):
        with torch.no_grad(), record(model, tmp_path / dump):
            model(ids)
        model.model.layers[4].mlp.up_proj.scale *= 1.1
        model.model.layers[9].self_attn.o_proj.zero += 1 if bits == 4 else 8
    report = replay(tmp_path / "healthy", name, json=tmp_path / "healthy.json")
    assert report and "Keep the first in higher precision" in repr(report), report
    harm = [module["kl"] for module in json.loads((tmp_path / "healthy.json").read_text())["harm"]]
    assert len(harm) >= 210 and harm == sorted(harm, reverse=True)
    faults = causes(replay(tmp_path / "faulty", name, layers="0-10"))
    assert set(faults) == {"model.layers.4.mlp.up_proj", "model.layers.9.self_attn.o_proj"}
