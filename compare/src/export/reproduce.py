"""Runs one op on its recorded inputs, and exits 1 if its result is wrong.

    python reproduce.py [--device npu] [--model NAME_OR_DIR]
    python reproduce.py --recorded      judges what the faulty run gave, and runs nothing

case.json names the op. tensors.safetensors has its inputs and weights, what it gave ("target") and what it should
give ("golden").
"""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

CASE = json.loads(Path(__file__).with_name("case.json").read_text())
TENSORS = load_file(Path(__file__).with_name("tensors.safetensors"))


def arguments(device: str) -> tuple[list[Any], dict[str, Any]]:
    nested: dict[str, Any] = {"input": {}, "kwargs": {}}
    for slot, value in CASE["inputs"].items():
        *outer, last = slot.split(".")
        container = nested
        for key in outer:
            container = container.setdefault(key, {})
        is_dtype = isinstance(value, str) and value.startswith("torch.")
        container[last] = TENSORS[slot].to(device) if slot in TENSORS else vars(torch)[value[6:]] if is_dtype else value

    def tupled(value: Any) -> Any:
        return tuple(map(tupled, value.values())) if isinstance(value, dict) else value

    return list(tupled(nested["input"])), {key: tupled(value) for key, value in nested["kwargs"].items()}


def build_module(model: str | None) -> Any:
    weights = {name.removeprefix("weights."): tensor for name, tensor in TENSORS.items() if name.startswith("weights.")}
    if CASE["class"] == "Linear" and weights:
        module = torch.nn.Linear(weights["weight"].shape[1], weights["weight"].shape[0], "bias" in weights)
        module.load_state_dict(weights)
        return module
    if model:
        transformers = importlib.import_module("transformers")
        whole = getattr(transformers, CASE["model_class"] or "", transformers.AutoModel).from_pretrained(model)
        return whole.eval().get_submodule(CASE["name"])
    if CASE["class"] in ("GELU", "SiLU", "ReLU", "Tanh", "Sigmoid"):
        return getattr(torch.nn, CASE["class"])()
    sys.exit(f"{CASE['name']} is a {CASE['class']}: name its --model, or build it in build_module()")


def pick(value: Any, slot: str) -> Any:
    for key in slot.split(".")[1:]:
        value = value if isinstance(value, torch.Tensor) else value[int(key) if key.isdigit() else key]
    return value


def run(device: str, model: str | None) -> Any:
    args, kwargs = arguments(device)
    if CASE["kind"] == "operator":
        prefix, name = CASE["name"].split(".", 1)
        owners = {"Tensor": torch.Tensor, "Torch": torch, "Functional": torch.nn.functional}
        return pick(
            getattr(owners.get(prefix) or getattr(torch.ops, prefix.replace("Aten", "aten")), name)(*args, **kwargs),
            CASE["slot"],
        )
    module, seen = build_module(model).to(device, vars(torch)[CASE["dtype"]]), []

    def note(_: Any, args: Any, kwargs: Any, output: Any) -> None:
        seen.append(pick({"input": args, "kwargs": kwargs, "output": output}[CASE["slot"].split(".")[0]], CASE["slot"]))

    module.get_submodule(CASE["child"]).register_forward_hook(note, with_kwargs=True)
    module(*args, **kwargs)
    return seen[0]


def error_of(result: torch.Tensor) -> float:
    """By the measure that showed the fault."""
    width = TENSORS["golden"].shape[-1] if TENSORS["golden"].dim() else 1
    golden = TENSORS["golden"].double().reshape(-1, width)[CASE["golden_rows"]]
    result = result.cpu().double().reshape(-1, width)
    result = result[sorted(set(range(len(result))) - set(CASE["rows_left_out"]))]
    sizes = golden.norm(dim=1, keepdim=True)
    apart = (result - golden) / sizes.clamp(min=sizes.median() / 2)
    channels = (golden / sizes).square().sum(0)
    measures = {
        "worst_row": apart.norm(dim=1).max(),
        "worst_channel": (apart.square().sum(0) / channels.clamp(min=channels.mean())).sqrt().max(),
        "gain": (apart * golden / sizes).sum(1).median().abs(),
        "offset": (result - golden).mean().abs() / golden.square().mean().sqrt(),
    }
    return float(measures.get(CASE["signal"], apart.square().sum(1).mean().sqrt()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=CASE["model"])
    parser.add_argument("--recorded", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        error = error_of(TENSORS["target"] if options.recorded else run(options.device, options.model))
    is_right = error <= CASE["limit"]
    print(
        f"{'PASS' if is_right else 'FAIL'}: {CASE['name']} is off by {error:.3g}, and the limit is {CASE['limit']:.3g}"
    )
    sys.exit(0 if is_right else 1)
