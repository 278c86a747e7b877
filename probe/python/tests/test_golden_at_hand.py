"""A run that is compared with its golden run while it runs."""

import pytest
import torch
import transformers
from precision_probe import ConfigError, compare, open_dump, record
from toy_engine import llama
from toys import change_output

STEPS, FAULTY_STEP = 80, 50
TEXT = torch.randint(1, 100, (1, 7 + STEPS), generator=torch.Generator().manual_seed(0))


def decode(model, path, **options):
    with torch.no_grad(), record(model, path, on_full="block", **options):
        cache = transformers.DynamicCache()
        return [model(ids, past_key_values=cache).logits for ids in TEXT.split([8] + [1] * (STEPS - 1), 1)]


def with_a_late_fault():
    model, calls = llama().bfloat16(), iter(range(STEPS))
    change_output(model.model.layers[2].mlp.up_proj, lambda out: -out if next(calls) >= FAULTY_STEP else out)
    return model


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_only_the_first_step_that_diverges_is_kept(tmp_path, capfd, task):
    decode(llama(), tmp_path / "golden", task=task)
    logits = decode(with_a_late_fault(), tmp_path / "target", golden=tmp_path / "golden")
    assert f"probe: diverged at step {FAULTY_STEP}" in capfd.readouterr().err
    assert all(map(torch.equal, logits, decode(with_a_late_fault(), tmp_path / "whole")))
    for dump in ("target", "whole"):
        found = compare(tmp_path / dump, tmp_path / "golden").to_dict()["first_divergence"]
        assert (found["step"], found["module"], found["position"]) == (FAULTY_STEP, "model.layers.2.mlp.up_proj", 57)
    assert {entry.step for entry in open_dump(tmp_path / "target").entries("layers.0.mlp")} == {FAULTY_STEP}


def test_a_healthy_run_keeps_no_step_and_its_dump_is_no_match(tmp_path, probe):
    decode(llama(), tmp_path / "golden")
    decode(llama().bfloat16(), tmp_path / "target", golden=tmp_path / "golden")
    ran = probe("compare", "target", "golden")
    assert ran.status == 2 and f"{STEPS} steps agreed" in ran.err


def test_steps_that_the_golden_run_lacks_are_not_said_to_agree(tmp_path, probe):
    decode(llama(), tmp_path / "golden", step=["0-31"])
    decode(with_a_late_fault(), tmp_path / "target", golden=tmp_path / "golden")
    assert "32 steps agreed, and 48 were inconclusive" in probe("compare", "target", "golden").err


def test_a_golden_run_that_is_not_there_is_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match=r"golden: .*nowhere"):
        decode(llama(), tmp_path / "target", golden=tmp_path / "nowhere")
