"""The labs, each with the expected outcome of every trial, and the harness that holds them to it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.known_misses import KnownMiss
from harness.scoring import score
from harness.trial import Outcome, Trial, faulty_trial, healthy_trial

LABS = Path(__file__).parents[3] / "fixtures" / "labs"
SAME_KERNELS = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""Wider vectors add in another order. That is another draw of the noise, which decides the trials near it."""
FIELD_CASES = [
    "false_matches",
    "decode_scale_3pc",
    "leak_between_requests",
    "window_on_padding",
    "padding_in_block_scale",
    "stale_slot_mapping",
    "router_bias_in_bf16",
    "query_scale",
    "routed_scale_dropped",
    "healthy_grouped_routing",
    "everyday_prompts",
    "encoder_output_handed_back",
    "does_it_matter",
    "first_bit_that_differs",
    "following_the_golden_tokens",
    "wrong_gradient",
    "which_layers_to_keep",
]
NINE = ["llama", "qwen3", "gemma2", "gpt_neox", "bloom", "phi3", "olmo2", "mamba", "qwen3_moe"]
DELTA_RULES = ["olmo_hybrid", "qwen3_5_text", "qwen3_next"]
SMALL_MODELS = ["--workload", "bert", "--workload", "gpt2"]
QUICK_MEDIA = ["resnet-50", "dinov2-small", "swin", "convnext", "hubert", "stable-diffusion-unet", "sd3", "vae"]
"""The lab's other models take minutes each in bfloat16 on a processor that lacks it."""
COMMANDS = {
    "field": ["field", *FIELD_CASES],
    "zoo": ["zoo"],
    "zoo with other names": ["zoo", "--renamed", *NINE, "mixtral"],
    # With this seed, routing flips put tokens far off: one is then made stale, and another goes into a scan's state.
    "zoo after flips": ["zoo", "--seed", "81", "llama4_text", "qwen3_next"],
    "zoo in summaries": ["zoo", "--task", "statistics"],
    # With each of these seeds, a healthy token's attention is just over its bound.
    "zoo's noisy scan in summaries": ["zoo", "--task", "statistics", "--seed", "1", "qwen3_next"],
    "zoo's noisy softmax in summaries": ["zoo", "--task", "statistics", "--seed", "109", "gemma4_text"],
    "zoo on replays": ["zoo", "--replay", *NINE, "mixtral"],
    "scans": ["scans"],
    "scans in summaries": ["scans", "--task", "statistics", *DELTA_RULES],
    "scans on replays": ["scans", "--replay", "--seeds", "3", *DELTA_RULES],
    # With this seed, one request's gate of one column changes its sign by noise alone.
    "scans in a batch": ["scans", "--requests", "6", "--seed", "11", *DELTA_RULES],
    # With this seed, a healthy head has lost its score in the prompt.
    "scans with a cancelled head": ["scans", "--seed", "144", "qwen3_next"],
    # Mixtral's routing flips with this seed, which leaves the gradients of its parameters undecided.
    "gradients": ["gradients", *NINE, "gpt2"],
    "attention": ["attention"],
    "media": ["media", *QUICK_MEDIA],
    "media in summaries": ["media", *QUICK_MEDIA, "--task", "statistics"],
    "texts": ["texts", "--healthy", "16", "--tokens", "48", "--dtype", "float32"],
    "port": ["port"],
    "ports": ["ports"],
    "faults": ["faults", *SMALL_MODELS],
    "faults in summaries": ["faults", *SMALL_MODELS, "--task", "statistics"],
    "faults on replays": ["faults", "--workload", "bert", "--replay"],
    "diagnoses": ["diagnoses", "--count", "2", "--healthy", "1", "--workload", "bert"],
    "descriptions": ["describe", "--workload", "bert"],
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_the_lab_comes_out_as_expected(tmp_path, command):
    words = [sys.executable, LABS, *command]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | SAME_KERNELS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


KNOWN = [
    KnownMiss("known", (Outcome.INCONCLUSIVE,), "It is always missed."),
    KnownMiss("noisy/*", (Outcome.INCONCLUSIVE,), "It is near the noise.", may_be_right=True),
]


@pytest.mark.parametrize(
    ("name", "outcome", "status"),
    [
        ("other", Outcome.RIGHT, 0),
        ("other", Outcome.INCONCLUSIVE, 1),
        ("known", Outcome.INCONCLUSIVE, 0),
        ("known", Outcome.FALSE_MATCH, 1),
        ("known", Outcome.RIGHT, 1),
        ("noisy/bf16", Outcome.INCONCLUSIVE, 0),
        ("noisy/bf16", Outcome.FALSE_MATCH, 1),
        ("noisy/bf16", Outcome.RIGHT, 0),
    ],
)
def test_each_trial_is_held_to_its_own_outcome(name, outcome, status):
    assert score([Trial(name, "faults", outcome, "")], KNOWN) == status


def test_the_score_counts_known_misses_too_and_no_trial_is_no_pass(capsys):
    score([Trial("other", "faults", Outcome.RIGHT, ""), Trial("known", "faults", Outcome.INCONCLUSIVE, "")], KNOWN)
    assert "faults: 1/2 right, 1 inconclusive" in capsys.readouterr().out
    assert score([], KNOWN) == 1


def test_a_fault_is_right_only_at_its_whole_place():
    report = {"verdict": "diverged", "summary": "", "first_divergence": {"step": 2, "module": "up", "rank": 0}}
    assert faulty_trial("", report, {"step": 2, "module": "up"}).outcome is Outcome.RIGHT
    assert faulty_trial("", report, {"step": 1, "module": "up"}).outcome is Outcome.WRONG_PLACE
    assert faulty_trial("", report | {"verdict": "match"}, {"step": 2}).outcome is Outcome.FALSE_MATCH
    assert healthy_trial("", report).outcome is Outcome.FALSE_ALARM
