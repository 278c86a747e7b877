"""Modules that hold an adapter, and fused products whose parts differ in size."""

import peft
import pytest
import torch
from precision_probe import compare, replay
from precision_probe._recording.config import ConfigError
from precision_probe._replay import adapters
from test_alignment import PROMPTS, culprit, generate
from test_attention import BF16, IDS, build
from test_engines import VLLM_WORKER, launch
from torch import nn
from toy_engine import HEAD, KV_HEADS, llama, serve
from toys import change_output, run

PARTS = ("q_proj", "k_proj", "v_proj")
WEAK = 0.02
"""An adapter of this strength moves a result by less than bfloat16 is allowed in a later layer."""


def tuned(modules=PARTS, strength=0.1):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=4, lora_alpha=4, target_modules=list(modules)))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=strength)
    return model.eval().requires_grad_(False)


def delta(attention, part):
    return getattr(attention, part).get_delta_weight("default")


class WithAdapter(nn.Module):
    """As in vLLM, it uses the weights of its base layer, and does not call that."""

    def __init__(self, base_layer, added):
        super().__init__()
        self.base_layer, self.added = base_layer, added

    def forward(self, x):
        return x @ self.base_layer.weight.T + x @ self.added.T


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("golden"), tuned(), new=1)


@pytest.mark.parametrize("lacking", [(), (0,), (2,), (0, 1, 2, 3)])
def test_a_product_that_lacks_its_adapter_is_not_paired_with_the_base_layer(tmp_path, golden, lacking):
    model = llama()
    for number, (ours, theirs) in enumerate(
        zip(model.model.layers, tuned().base_model.model.model.layers, strict=True)
    ):
        for part in PARTS[: 2 if number in lacking else 3]:
            getattr(ours.self_attn, part).weight += delta(theirs.self_attn, part)
    report = compare(generate(tmp_path, model, new=1), golden)
    assert culprit(report) == f"model.layers.{lacking[0]}.self_attn.v_proj" if lacking else report, report
    assert not lacking or "lacks its adapter" in report.summary, report


def test_an_adapter_against_a_golden_run_that_has_merged_it(tmp_path, golden):
    report = compare(golden, generate(tmp_path, tuned().merge_and_unload(), new=1))
    assert report, report


def adapt(engine, model, lacking):
    """Gives the engine the model's adapter, without its v in the layer that is `lacking`."""
    for number, (block, theirs) in enumerate(zip(engine.blocks, model.base_model.model.model.layers, strict=True)):
        added = torch.cat([delta(theirs.self_attn, part) for part in PARTS])
        added[-HEAD * KV_HEADS :] *= number != lacking
        block.mixer.fused = WithAdapter(block.mixer.fused, added.to(block.mixer.fused.weight.dtype))


@pytest.mark.parametrize("lacking", [None, 0, 2])
def test_a_fused_product_that_holds_an_adapter(tmp_path, golden, lacking):
    serve(tmp_path, PROMPTS, new=1, plant=lambda engine, _rank: adapt(engine, tuned(), lacking))
    report = compare(tmp_path, golden)
    assert report if lacking is None else culprit(report) == f"blocks.{lacking}.mixer.fused", report


@pytest.mark.parametrize("lacking", [None, 2])
def test_a_weak_adapter_in_a_fused_product_of_16_bits(tmp_path, lacking):
    model = tuned(strength=WEAK)
    serve(tmp_path / "target", PROMPTS, dtype=BF16, new=1, plant=lambda engine, _rank: adapt(engine, model, lacking))
    report = compare(tmp_path / "target", generate(tmp_path / "golden", model, new=1))
    if lacking is None:
        assert report, report
    else:
        assert culprit(report) == "blocks.2.mixer.fused" and "lacks its adapter" in report.summary, report


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("scale", [1, 0, 2])
def test_a_weak_adapter_that_is_merged_with_a_wrong_scale(tmp_path, scale, task):
    golden = generate(tmp_path / "golden", tuned(strength=WEAK), new=1, task=task)
    model = tuned(strength=WEAK)
    model.base_model.model.model.layers[2].self_attn.v_proj.scaling["default"] *= scale
    report = compare(generate(tmp_path / "target", model.merge_and_unload().to(BF16), new=1, task=task), golden)
    if scale == 1:
        assert report, report
    else:
        assert culprit(report) == "model.layers.2.self_attn.v_proj" and "lacks its adapter" in report.summary, report


def test_one_request_that_is_served_without_its_weak_adapter(tmp_path):
    golden = generate(tmp_path / "golden", tuned(strength=WEAK), new=1)
    model = tuned(strength=WEAK).merge_and_unload().to(BF16)
    added = delta(tuned(strength=WEAK).base_model.model.model.layers[2].self_attn, "v_proj").to(BF16)
    product = model.model.layers[2].self_attn.v_proj
    is_last = torch.tensor([0, 0, 1], dtype=BF16)[:, None, None]
    product.forward = lambda x: x @ product.weight.T - is_last * (x @ added.T)
    report = compare(generate(tmp_path / "target", model, new=1), golden)
    assert culprit(report) == "model.layers.2.self_attn.v_proj" and "lacks its adapter" in report.summary, report
    assert report.first_divergence["request"] == "2"


@pytest.mark.parametrize(
    ("form", "path", "parts"),
    [
        ("no rope, and fused", "transformer.h.1.attn.c_attn", torch.arange(384) // 128),
        (
            "fused head by head, and a partial rope",
            "gpt_neox.layers.1.attention.query_key_value",
            torch.arange(384) // 32 % 3,
        ),
    ],
)
def test_a_large_q_does_not_hide_a_wrong_v(tmp_path, form, path, parts):
    def lopsided(dtype):
        model = build(form, dtype)
        change_output(model.get_submodule(path), lambda out: out * torch.tensor([32, 1 / 32, 1], dtype=dtype)[parts])
        return model

    golden, model = run(lopsided(torch.float32), tmp_path / "golden", IDS), lopsided(BF16)
    assert compare(run(model, tmp_path / "healthy", IDS), golden)
    change_output(
        model.get_submodule(path), lambda out: torch.where(parts == 2, out + 0.05 * torch.randn_like(out), out)
    )
    report = compare(run(model, tmp_path / "faulty", IDS), golden)
    assert culprit(report) == path and "has a v that" in report.summary, report


def test_what_a_layer_hands_on_is_not_paired_with_a_base_layer(tmp_path, probe):
    """The engine lacks the adapter, so its values agree best with those of the base layer."""
    serve(tmp_path / "target", PROMPTS, new=1)
    golden = generate(tmp_path / "golden", tuned(["down_proj"]), new=1)
    ran = probe("compare", tmp_path / "target", golden, "--write-mapping", tmp_path / "mapping.yaml")
    assert ran.json["verdict"] == "diverged"
    assert "base_layer" not in (tmp_path / "mapping.yaml").read_text()


@pytest.fixture
def checkpoints(tmp_path):
    model = tuned()
    model.save_pretrained(tmp_path / "adapter")
    llama().save_pretrained(tmp_path / "model")
    return model


@pytest.mark.parametrize("lacking", [None, 2])
def test_an_engines_adapter_is_replayed(tmp_path, checkpoints, lacking):
    def plant(engine, _rank):
        adapt(engine, checkpoints, lacking)

    serve(tmp_path / "target", PROMPTS, dtype=BF16, new=2, plant=plant)
    report = replay(tmp_path / "target", tmp_path / "model", adapter=tmp_path / "adapter")
    faults = [fault["module"] for fault in report.to_dict()["faults"]]
    assert (report.verdict, faults) == (("diverged", ["blocks.2.mixer.fused"]) if lacking else ("match", [])), report


def test_a_run_of_pefts_is_replayed_only_with_its_adapter(tmp_path, checkpoints, probe):
    arguments = ["replay", generate(tmp_path / "target", checkpoints, new=1), "--model", tmp_path / "model"]
    refused = probe(*arguments)
    assert refused.status == 2 and "it ran with a LoRA adapter (default)" in refused.err
    assert probe(*arguments, "--adapter", tmp_path / "adapter").status == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("adapter_config.json", b'"use_dora": false', b'"use_dora": true', "use_dora cannot be replayed"),
        ("adapter_config.json", b'"lora_alpha"', b'"alpha"', "it is no LoRA"),
        ("adapter_config.json", b"{", b"", "its adapter_config.json cannot be read"),
        ("adapter_model.safetensors", b"layers.3", b"layers.9", "it is of another model"),
        ("adapter_model.safetensors", b"lora_B", b"lora_C", "only the two matrices"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, checkpoints, file, old, new, words):
    path = tmp_path / "adapter" / file
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ConfigError, match=words):
        adapters.add(llama(), str(path.parent), "cpu")


def test_a_server_whose_requests_have_different_adapters_is_not_replayed_whole(tmp_path, probe):
    named = 'num_computed_tokens=0, lora_request=SimpleNamespace(lora_name="sql") if name == "a" else None)'
    launch(tmp_path, VLLM_WORKER.format(finished=["a", "b"], next_requests=[]).replace("num_computed_tokens=0)", named))
    refused = probe("replay", "dump", "--model", "model")
    assert refused.status == 2 and "different adapters (none, sql)" in refused.err
