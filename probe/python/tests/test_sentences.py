"""The whole output for each kind of verdict. After a change, read what `SNAPSHOTS=update pytest` writes."""

import os
import re
from pathlib import Path

import pytest
import torch
from precision_probe import compare, record, replay
from test_impact import sharpened
from toy_engine import llama, serve
from toys import IDS, Stack, change_output, run

SNAPSHOTS = Path(__file__).with_name("snapshots")
PROMPTS = [list(range(5, 22)), list(range(150, 139, -1))]
CASES = {}


def case(function):
    CASES[function.__name__] = function


def faulty(change, model=None, **options):
    model = model or Stack(torch.bfloat16)
    change_output(model.layers[2].up, change)
    return compare(run(model, Path("npu"), **options), run(Stack(), Path("gpu"), **options))


def generate(model, path, **settings):
    with record(model, path):
        model.generate(IDS[:1], max_new_tokens=4, pad_token_id=0, eos_token_id=None, **settings)
    return path


@case
def exact_match():
    return compare(run(Stack(), Path("npu")), run(Stack(), Path("gpu")))


@case
def match():
    return faulty(lambda out: out)


@case
def wrong_values():
    return faulty(lambda out: torch.cat([out[..., :-16], 0 * out[..., -16:]], -1))


@case
def wrong_values_in_summaries():
    return faulty(lambda out: 2 * out, task="statistics")


@case
def not_a_number():
    return faulty(lambda out: out.index_fill(-1, torch.tensor([5]), torch.nan))


@case
def wrong_weight():
    model = Stack(torch.bfloat16)
    model.layers[2].up.weight[:8] = 0
    return faulty(lambda out: out, model)


@case
def other_inputs():
    return compare(run(Stack(), Path("npu"), IDS + 1), run(Stack(), Path("gpu"), IDS))


@case
def another_model():
    return compare(run(Stack(), Path("npu")), run(llama(), Path("gpu")))


@case
def a_step_is_missing():
    return compare(run(Stack(), Path("npu"), IDS), run(Stack(), Path("gpu"), IDS, IDS + 1))


@case
def sampler():
    model = sharpened()
    worst = [lambda _, scores: -scores]
    return compare(generate(model, "npu", logits_processor=worst), generate(model, "gpu"))


@case
def engine():
    def doubled(out):
        """One row is a little worse, since among equals the processor's rounding would choose which is named."""
        return out * (2 + 4e-6 * (torch.arange(len(out)) == 10))[:, None]

    serve(Path("npu"), PROMPTS, plant=lambda engine, _: change_output(engine.blocks[1].ffn.both, doubled))
    with record(model := llama(), "gpu"):
        for prompt in PROMPTS:
            model.generate(torch.tensor([prompt]), max_new_tokens=4, pad_token_id=0, eos_token_id=None)
    return compare("npu", "gpu")


@case
def cause():
    (model := llama()).save_pretrained("model")
    model.model.layers[1].self_attn.scaling *= 2
    return replay(run(model, Path("npu"), IDS), "model")


def without_figures(text):
    """The last bits of a product depend on the processor, and the figures and the widths of columns with them."""
    text = re.sub(r"-?\d[\d,]*\.\d+(e-?\d+)?|\d[\d,]*(?=%| times)|(?<=element )\[.*?\]|(?<=row )\[.*?\]", "N", text)
    text = re.sub(r"\(request \S+, position \d+\)", "(request N, position N)", text)
    text = re.sub(r"(?<=source )(.*/)?(.*):\d+", r"\2", text)
    return re.sub(r"(?<=\S)  +", "  ", text) + "\n"


@pytest.mark.parametrize("name", CASES)
def test_the_output_reads_as_before(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    text, snapshot = repr(CASES[name]()), SNAPSHOTS / f"{name}.txt"
    if name == "engine":
        # Whether a fused product gives the same bits as its parts depends on the processor too.
        text = re.sub(r"\d+(?= identical)", "N", text)
    if os.environ.get("SNAPSHOTS") == "update":
        print(text)
        snapshot.write_text(without_figures(text))
    assert without_figures(text) == snapshot.read_text()
