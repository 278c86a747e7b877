"""Faults near the noise of bfloat16, where the runs kept only summaries."""

import pytest
import torch
from precision_probe import compare, record
from test_attention import IDS, build, decode
from torch import nn

WIDTH, WIDE, DEPTH = 128, 1024, 6
CHUNKS = (32, 1, 1, 1, 1, 1)


class Product(nn.Linear):
    def __init__(self, inputs, outputs, change=lambda y: y):
        super().__init__(inputs, outputs, bias=False)
        self.weight.data = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16().float()
        self.change = change

    def forward(self, x):
        return self.change(super().forward(x))


def run(path, dtype, change=lambda y: y, is_noisy=False):
    """The products before `wide` gather an error of some 2%, a little in each, as the layers of a deep model do."""
    torch.manual_seed(0)
    sizes = [0.0014 * 1.55**layer * is_noisy for layer in range(DEPTH)]
    layers = [Product(WIDTH, WIDTH, lambda y, size=size: y + size * y.roll(1, -1)) for size in sizes]
    model = nn.Sequential(*layers)
    model.add_module("wide", Product(WIDTH, WIDE, change))
    model.to(dtype)
    with torch.no_grad(), record(model, path, task="statistics", on_full="block"):
        for chunk in CHUNKS:
            model(torch.randn(1, chunk, WIDTH).bfloat16().to(dtype))
    return path


def verdict(tmp_path, change, in_golden=lambda y: y):
    target = run(tmp_path / "target", torch.bfloat16, change, is_noisy=True)
    return compare(target, run(tmp_path / "golden", torch.float32, in_golden)).to_dict()


def through_fp8(y):
    return y.to(torch.float8_e4m3fn).to(y.dtype)


def test_the_noise_alone_is_a_match(tmp_path):
    assert verdict(tmp_path, lambda y: y)["verdict"] == "match"


def test_a_few_unwritten_channels_of_a_wide_product_are_found(tmp_path):
    report = verdict(tmp_path, lambda y: y * (torch.arange(WIDE) < WIDE - 2))
    assert report["verdict"] == "diverged", report["summary"]
    assert (report["first_divergence"]["module"], report["first_divergence"]["step"]) == ("wide", 0)


@pytest.mark.parametrize("first", [0, 256, 768, WIDE - 8])
def test_a_tile_of_stale_values_in_one_decoded_token_is_found(tmp_path, first):
    steps, tile = iter(range(len(CHUNKS))), torch.arange(WIDE).sub(first).floor_divide(8) == 0
    report = verdict(tmp_path, lambda y: torch.where(tile, 0.1 * y.flip(-1), y) if next(steps) == 3 else y)
    assert report["verdict"] == "diverged", report["summary"]
    assert (report["first_divergence"]["module"], report["first_divergence"]["step"]) == ("wide", 3)


def test_a_result_that_passed_through_fp8_in_one_step_is_found(tmp_path):
    steps = iter(range(len(CHUNKS)))
    report = verdict(tmp_path, lambda y: through_fp8(y) if next(steps) == 3 else y)
    assert report["verdict"] == "diverged" and "fp8" in report["summary"], report["summary"]
    assert (report["first_divergence"]["module"], report["first_divergence"]["step"]) == ("wide", 3)


def test_a_type_that_both_runs_narrow_to_is_no_finding(tmp_path):
    report = verdict(tmp_path, through_fp8, through_fp8)
    assert report["verdict"] == "match", report["summary"]


@pytest.mark.parametrize("in_golden", [False, True])
def test_a_cast_is_told_from_the_design_in_rows_that_are_cut_from_one_pass(tmp_path, in_golden):
    """The noise of the last layer hides the cast's error."""
    golden, target = build(), build(dtype=torch.bfloat16)
    for model in [target] + [golden] * in_golden:
        model.lm_head.register_forward_hook(lambda _, __, y: through_fp8(y))
    with record(golden, tmp_path / "golden", task="statistics", on_full="block"):
        golden(IDS)
    summary = compare(decode(tmp_path / "target", target, task="statistics"), tmp_path / "golden").to_dict()["summary"]
    assert summary.startswith("match") if in_golden else "lm_head" in summary and "fp8" in summary, summary


def test_weights_from_bfloat16_are_no_finding_in_rows_that_are_cut_from_one_pass(tmp_path):
    """The rows of each decode step are cut from the golden run's one pass, and an embedding gives its weights."""
    model = build()
    with record(model, tmp_path / "golden", task="statistics", on_full="block"):
        model(IDS)
    report = compare(decode(tmp_path / "target", model, task="statistics"), tmp_path / "golden")
    assert report, report
