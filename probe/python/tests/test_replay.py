"""Replay, what an error looks like, and the reproducer."""

import subprocess
import sys

import pytest
import torch
from precision_probe import ConfigError, compare, record
from test_run import launch
from toy_engine import llama, serve
from toys import IDS, Function, Stack, change_output, run

PROMPTS = [list(range(5, 22)), list(range(150, 139, -1))]


def faults(result):
    return [fault["module"] for fault in result["faults"]]


def three_faults():
    model = llama(torch.bfloat16)
    change_output(model.model.layers[0].mlp.up_proj, lambda out: 1.02 * out)
    model.model.layers[1].self_attn.scaling *= 1.2
    change_output(model.model.layers[3].mlp.act_fn, lambda out: out.roll(1, -1))
    return model


def test_every_independent_fault_is_listed_the_worst_first_and_nothing_else(tmp_path, probe):
    assert compare(
        run(llama(torch.bfloat16), tmp_path / "healthy"), run(llama(), tmp_path / "r", replay=tmp_path / "healthy")
    )
    run(llama(), tmp_path / "replay", replay=run(three_faults(), tmp_path / "target"))
    ran = probe("compare", "target", "replay", "--html", "report.html")
    assert faults(ran.json) == [f"model.layers.{path}" for path in ("3.mlp.act_fn", "1.self_attn", "0.mlp.up_proj")]
    assert ran.json["first_divergence"]["module"] == "model.layers.0.mlp.up_proj" and "3 independent faults" in ran.out


def test_a_replay_keeps_step_with_a_model_that_decodes(tmp_path):
    def generate(model, path, **options):
        with record(model, path, **options):
            model.generate(IDS, max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0)

    generate(llama(torch.bfloat16), tmp_path / "target")
    generate(llama(), tmp_path / "replay", replay=tmp_path / "target")
    script = """
        from toy_engine import llama
        from toys import IDS
        llama().generate(IDS, max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0)
    """
    launch(tmp_path, script, "--replay", "target")
    for replay in ("replay", "dump"):
        report = compare(tmp_path / "target", tmp_path / replay)
        assert report and report.to_dict()["coverage"]["steps"] == 4 and report.impact is None, report


def test_a_replay_of_the_wrong_thing_says_which(tmp_path, probe):
    target, other = run(Stack(), tmp_path / "target"), Stack()
    with pytest.raises(ConfigError, match="holds summaries"):
        run(Stack(), tmp_path / "a", replay=run(Stack(), tmp_path / "summaries", task="statistics"))
    with pytest.raises(ConfigError, match="of another model"):
        run(llama(), tmp_path / "b", replay=target)
    [weight.add_(0.1) for weight in other.parameters()]
    cases = {
        "another model": (target, run(other, tmp_path / "c", replay=target)),
        "other inputs": (target, run(Stack(), tmp_path / "d", IDS + 5, IDS + 50, replay=target)),
        "another run": (run(Stack(), tmp_path / "e"), tmp_path / "c"),
        "goes second": (tmp_path / "c", target),
    }
    for cause, dumps in cases.items():
        ran = probe("compare", *dumps)
        assert ran.status == 2 and cause in ran.err


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    llama().save_pretrained(folder := tmp_path_factory.mktemp("checkpoint"))
    return folder


def test_one_command_replays_an_engines_dump_through_transformers(tmp_path, probe, checkpoint):
    def plant(engine, _):
        change_output(engine.blocks[1].ffn.both, lambda out: 1.03 * out)
        change_output(engine.blocks[3].mixer.out, lambda out: -out)

    serve(tmp_path / "healthy", PROMPTS, dtype=torch.bfloat16, chunk=9)
    serve(tmp_path / "faulty", PROMPTS, dtype=torch.bfloat16, chunk=9, plant=plant, ranks=2)
    assert probe("replay", "healthy", "--model", checkpoint).json["verdict"] == "match"
    assert faults(probe("replay", "faulty", "--model", checkpoint).json) == ["blocks.3.mixer.out", "blocks.1.ffn.both"]
    other = llama()
    [weight.normal_() for weight in other.parameters()]
    other.save_pretrained(tmp_path / "other")
    assert "another model" in probe("replay", "healthy", "--model", "other").err


FAULTY_LINEAR = """
import torch
class Faulty(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return out * 1.05 if function is torch.nn.functional.linear and out.shape[-1] == 96 else out
"""


def reproduces(folder, *flags):
    """The script's exit status with a healthy kernel, with the faulty one, and on what was recorded."""
    with_fault = f"{FAULTY_LINEAR}\nimport runpy\nwith Faulty(): runpy.run_path('reproduce.py', run_name='__main__')"
    runs = [["reproduce.py"], ["-c", with_fault], ["reproduce.py", "--recorded"]]
    done = [
        subprocess.run([sys.executable, *words, *flags], cwd=folder, capture_output=True, text=True) for words in runs
    ]
    return [(each.returncode, each.stdout[:4]) for each in done]


def run_with_fault(path, **options):
    exec(FAULTY_LINEAR, scope := {})
    with scope["Faulty"]():
        run(llama(torch.bfloat16), path, IDS, **options)


def test_operators_are_run_again_with_no_model_and_one_is_reproduced(tmp_path, probe):
    run(llama(torch.bfloat16), tmp_path / "healthy", IDS, level="mix", keep_weights=True)
    run(llama(torch.bfloat16), tmp_path / "weightless", IDS, level="mix")
    run_with_fault(tmp_path / "faulty", level="mix", keep_weights=True)
    assert probe("replay", "healthy").json["verdict"] == "match"
    assert "keep_weights" in probe("replay", "weightless").json["summary"]
    result = probe("replay", "faulty", "--reproducer", "case").json
    assert {fault["op"] for fault in result["faults"]} == {"Functional.linear"} and len(result["faults"]) == 8
    assert reproduces(tmp_path / "case") == [(0, "PASS"), (1, "FAIL"), (1, "FAIL")]


def test_a_modules_reproducer_fails_on_the_fault_and_passes_without_it(tmp_path, probe, checkpoint):
    run_with_fault(tmp_path / "faulty")
    assert probe("replay", "faulty", "--model", checkpoint, "--reproducer", "case").status == 1
    assert reproduces(tmp_path / "case") == [(0, "PASS"), (1, "FAIL"), (1, "FAIL")]


def with_(x, index, value):
    x = x.clone()
    x[index] = value
    return x


SYMPTOMS = [
    (lambda x: 2 * x, "gain", "gain of 2"),
    (lambda x: x + 0.5, "offset", "offset of 0.5"),
    (lambda x: x + torch.randn(64), "channel_offset", "bias"),
    (lambda x: x * (1 + torch.rand(64)), "channel_gain", "each channel"),
    (lambda x: x * (1 + torch.rand(64, 1)), "row_gain", "each row"),
    (lambda x: with_(x, (..., slice(56, None)), 0), "zeros", "channels 56-63, the tail,"),
    (lambda x: with_(x, slice(3, 5), torch.randn(2, 64)), "rows", "rows [3-4]"),
    (lambda x: with_(x, (..., 9), torch.randn(64)), "channels", "channel 9"),
    (lambda x: with_(x, -1, x[-2]), "stale", "row [63] holds what belongs in row [62]"),
    (lambda x: x.view(64, 4, 16)[:, [1, 0, 2, 3]].flatten(1), "permuted", "channels 0-31"),
    (lambda x: x.T, "transposed", "transposed"),
    (lambda x: x.roll(1, 0), "shifted", "1 row later"),
    (lambda x: x.clamp(-1, 1), "clipped", "at -1 and 1"),
    (lambda x: x.to(torch.float8_e4m3fn), "coarser", "float8_e4m3"),
    (lambda x: x.half().view(torch.bfloat16), "reinterpreted", "in float16, read as bfloat16"),
    (lambda x: x + 0.3 * torch.randn(64, 64), None, ""),
    (lambda x: torch.randn(64, 64), None, ""),
    (torch.nn.functional.gelu, None, ""),
]


@pytest.mark.parametrize(("fault", "kind", "text"), SYMPTOMS, ids=[text or "nothing sure" for *_, text in SYMPTOMS])
def test_what_an_error_looks_like(tmp_path, fault, kind, text):
    x = torch.randn(64, 64)
    target = run(Function(lambda x: fault(x.float()).bfloat16()), tmp_path / "target", x.bfloat16())
    looks = compare(target, run(Function(torch.clone), tmp_path / "golden", x)).first_divergence["looks_like"]
    assert (looks["kind"] == kind and text in looks["text"]) if kind else looks is None, looks
    assert not looks or "ranks" not in looks["text"]


@pytest.mark.parametrize(("gain", "text"), [(2, "a sum over 2 ranks"), (0.5, "over 2 ranks took the mean")])
def test_a_gain_points_to_a_sum_over_ranks_in_a_run_that_has_several(tmp_path, gain, text):
    serve(tmp_path / "golden", PROMPTS)
    plant = lambda engine, _: change_output(engine.blocks[1].mixer.out, lambda out: gain * out)  # noqa: E731
    serve(tmp_path / "target", PROMPTS, plant=plant, ranks=2)
    assert text in compare(tmp_path / "target", tmp_path / "golden").first_divergence["looks_like"]["text"]
