"""The metrics, against NumPy in float64."""

import csv
import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from precision_probe._native import run_command
from toys import saved

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
EXACT = ["int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"]
shapes = st.lists(st.integers(1, 6), max_size=2).flatmap(lambda s: st.sampled_from([s, [*s, 33], [*s, 1500]]))


def as_torch(array):
    data = bytearray(array.tobytes())
    return torch.frombuffer(data, dtype=getattr(torch, array.dtype.name)).reshape(array.shape)


def measured(target, golden, tasks=("tensor", "tensor")):
    with tempfile.TemporaryDirectory() as folder:
        sides = zip("tg", (target, golden), tasks, strict=True)
        dumps = [str(saved(Path(folder, name), {"x": as_torch(array)}, task=task)) for name, array, task in sides]
        run_command(["probe", "compare", *dumps, "--csv", f"{folder}/out.csv"])
        with open(f"{folder}/out.csv") as file:
            (row,) = csv.DictReader(file)
    return row


def reference(target, golden):
    t, g = target.astype(np.float64).ravel(), golden.astype(np.float64).ravel()
    finite = np.isfinite(t) & np.isfinite(g)
    disagree = ~finite & (t != g) & ~(np.isnan(t) & np.isnan(g))
    counts = {"target_non_finite": (~np.isfinite(t)).sum(), "golden_non_finite": (~np.isfinite(g)).sum()}
    t, g = np.where(finite, t, 0), np.where(finite, g, 0)
    distance, norms = np.abs(t - g), (np.linalg.norm(t), np.linalg.norm(g))
    with np.errstate(all="ignore"):
        relative = np.where(distance == 0, 0, distance / np.abs(g))
        figures = {
            "relative_l2": np.linalg.norm(distance) / norms[1] if distance.any() else 0,
            "cosine": t @ g / norms[0] / norms[1] if all(norms) else float(not any(norms)),
            "max_absolute_error": distance.max(),
            "max_relative_error": relative[g != 0].max(initial=0),
            "within_1_permille": ((relative < 0.001) & ~disagree).mean(),
            "within_5_permille": ((relative < 0.005) & ~disagree).mean(),
        }
    worst = disagree.argmax() if disagree.any() else distance.argmax() if distance.any() else None
    return figures | counts, worst


def assert_agrees(target, golden):
    row, (expected, worst) = measured(target, golden), reference(target, golden)
    # Floats that fit float32 are added up in it, a few hundred at a time, which docs/commands.md states.
    is_narrow = {target.dtype.name, golden.dtype.name} <= set(FLOATS[1:])
    relative, near_zero = (1e-6, 1e-6) if is_narrow else (1e-9, 1e-12)
    for name, value in expected.items():
        assert float(row[name]) == pytest.approx(value, rel=relative, abs=near_zero if name == "cosine" else 1e-12), (
            name
        )
    if target.dtype.name in EXACT and worst is not None:
        worst = (target != golden).argmax()
    if worst is not None:
        assert json.loads(row["worst_index"]) == list(np.unravel_index(worst, target.shape))
        assert float(row["worst_target"]) == pytest.approx(float(target.flat[worst]), nan_ok=True)


@pytest.mark.parametrize("name", FLOATS)
@settings(max_examples=25)
@given(st.sampled_from(FLOATS), shapes, st.integers(0, 2**32), st.sampled_from([0, 1e-6, 2e-3, 0.5]), st.booleans())
def test_float_metrics(name, other, shape, seed, noise, with_specials):
    random = np.random.default_rng(seed)
    golden = np.asarray(random.normal(size=shape) * 10 ** random.uniform(-2, 1.5) * (random.random(shape) > 0.1))
    target = np.asarray(golden * (1 + noise * random.normal(size=shape)))
    for array in (target, golden) if with_specials else ():
        array.flat[random.integers(0, min(array.size, 6), 3)] = random.choice([np.nan, np.inf, -np.inf], 3)
    assert_agrees(target.astype(getattr(ml_dtypes, name, name)), golden.astype(getattr(ml_dtypes, other, other)))


@pytest.mark.parametrize("name", EXACT)
@settings(max_examples=10)
@given(shapes, st.integers(0, 2**32), st.sampled_from([0, 0.05, 1]))
def test_integer_metrics(name, shape, seed, share):
    random = np.random.default_rng(seed)
    low, high = (0, 1) if name == "bool" else (-16, 16) if name == "int8" else (np.iinfo(name).min, np.iinfo(name).max)
    golden, other = (np.asarray(random.integers(low, high, shape, dtype=name, endpoint=True)) for _ in range(2))
    assert_agrees(np.where(random.random(shape) < share, other, golden), golden)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"])
def test_every_bit_pattern_of_the_narrow_floats_reads_right(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        assert measured(patterns, patterns.astype(np.float32))["max_absolute_error"] == "0.0"


def test_a_tensor_that_is_split_across_threads():
    random = np.random.default_rng(0)
    golden = random.normal(size=(5, 700_001)).astype(np.float32)
    assert_agrees((golden * 1.002).astype(ml_dtypes.bfloat16), golden)


def test_large_ids_that_differ_by_one_differ():
    ids = np.full(3, 2**60, np.int64)
    assert measured(ids + np.array([0, 1, 0]), ids)["status"] == "made"


@pytest.mark.parametrize("tasks", [("statistics", "statistics"), ("statistics", "tensor"), ("tensor", "statistics")])
def test_sketches_estimate_the_error_and_see_a_permutation(tasks):
    random = np.random.default_rng(0)
    golden = random.normal(size=(40, 1000)).astype(np.float32)
    for target in (golden + 0.01 * random.normal(size=golden.shape).astype(np.float32), np.roll(golden, 64, axis=1)):
        row = measured(target, golden, tasks)
        assert row["basis"] == "sketch"
        assert float(row["relative_l2"]) == pytest.approx(reference(target, golden)[0]["relative_l2"], rel=0.1)
