"""Several engines for one request: a prefill engine and a decode engine, and context-parallel ranks."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, check, compare, record
from toy_engine import llama

PROGRAM = f"""
import copy, sys, torch, transformers
sys.path.insert(0, {str(Path(__file__).parent)!r})
from toy_engine import llama
role, is_faulty = sys.argv[1], "faulty" in sys.argv
dtype = torch.float32 if role == "golden" else torch.bfloat16
texts = torch.randint(1, 200, (2, 1, 48), generator=torch.Generator().manual_seed(1))

def serve(model, ids, cache=None, new=1):
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    return model.generate(ids, past_key_values=cache, max_new_tokens=new, do_sample=False), cache

model = llama(dtype)
if role == "decode":
    (_, aborted), (ids, cache) = torch.load("sent.pt", weights_only=False)
else:
    (_, aborted), (ids, cache) = sent = [serve(model, text) for text in texts]
    torch.save(sent, "sent.pt")
if role != "prefill":
    cache = copy.deepcopy(cache)
    for layer, other in zip(cache.layers, aborted.layers) if is_faulty else ():
        layer.keys[:, :, 16:32], layer.values[:, :, 16:32] = other.keys[:, :, 16:32], other.values[:, :, 16:32]
    serve(llama(dtype) if role == "both" else model, ids, cache, new=2)
"""


@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]], ids=["one process", "two processes"])
def test_a_prefill_engine_and_a_decode_engine_line_up_with_one(tmp_path, probe, roles):
    def run(name, roles, *flags):
        commands = " && ".join(f"{sys.executable} program.py {role} {name}" for role in roles)
        ran = probe("run", "--dump-path", name, *flags, "--", "sh", "-c", commands)
        assert ran.status == 0, ran.err
        return tmp_path / name

    (tmp_path / "program.py").write_text(PROGRAM)
    golden = run("golden", ["golden"])
    healthy, faulty = run("healthy", roles, "--follow", golden), run("faulty", roles, "--follow", golden)
    report = compare(healthy, golden)
    assert report and report.to_dict()["coverage"]["attention_bounded"] == 0, report
    assert not check(healthy).to_dict()["findings"]
    assert "for request 0 at positions 16-31" in compare(faulty, golden).summary
    (finding,) = check(faulty).to_dict()["findings"]
    assert finding["request"] == "1" and "for request 0 at positions 16-31" in finding["message"]


def test_engines_that_were_recorded_apart_are_joined(tmp_path, probe):
    (tmp_path / "program.py").write_text(PROGRAM)
    for role in ("golden", "prefill", "decode"):
        words = ["--dump-path", role, *(["--follow", "golden"] if role == "prefill" else [])]
        assert (
            probe("run", *words, "--", sys.executable, "program.py", role, *["faulty"] * (role == "decode")).status == 0
        )
    assert "for request 0 at positions 16-31" in probe("compare", "prefill", "golden", "--engine", "decode").out
    assert "holds what step 0 of rank 0 wrote for request 0" in probe("check", "prefill", "--engine", "decode").out
    assert "is a part of prefill already" in probe("check", "prefill", "--engine", "prefill").err


IDS = torch.randint(1, 200, (1, 32), generator=torch.Generator().manual_seed(0))


def context_parallel(path, parts, forgets=None):
    """Each rank takes some positions, and attends to the keys of all. The rank that `forgets` lacks the first eight."""
    model, known = llama(torch.bfloat16), {}

    def attend(module, q, k, v, _mask, scaling, position_ids, **_):
        at = position_ids[0]
        keys, values = known.setdefault(module.layer_idx, torch.zeros(2, 1, k.shape[1], 32, k.shape[3], dtype=k.dtype))
        keys[:, :, at], values[:, :, at] = k, v
        allowed = (torch.arange(32) <= at[:, None]) & (torch.arange(32) >= first_key)
        result = torch.nn.functional.scaled_dot_product_attention(
            q, keys, values, allowed, scale=scaling, enable_gqa=True
        )
        return result.transpose(1, 2), None

    transformers.AttentionInterface.register("gathered", attend)
    model.set_attn_implementation("gathered")
    first_key = 0
    # The ranks run in turn, so it takes a round for each layer until all have the others' keys.
    for at in [*parts] * len(model.model.layers):
        model(IDS[:, at], position_ids=torch.tensor([at]), use_cache=False)
    debuggers = [PrecisionDebugger(dump_path=path, task="tensor", level="L0") for _ in parts]
    for rank, (debugger, at) in enumerate(zip(debuggers, parts, strict=True)):
        first_key = 8 if rank == forgets else 0
        debugger.start(model, rank_id=rank)
        model(IDS[:, at], position_ids=torch.tensor([at]), use_cache=False)
        debugger.stop()
    for debugger in debuggers:
        debugger.close()
    return path


@pytest.mark.parametrize(
    "parts",
    [[range(16), range(16, 32)], [[*range(8), *range(24, 32)], range(8, 24)], [range(8), range(8, 16), range(16, 32)]],
    ids=["halves", "zigzag", "three ranks"],
)
def test_context_parallel_ranks_line_up_with_one_rank(tmp_path, parts):
    parts, model = [list(part) for part in parts], llama()
    with record(model, tmp_path / "golden"):
        model(IDS, use_cache=False)
    healthy = compare(context_parallel(tmp_path / "healthy", parts), tmp_path / "golden")
    assert healthy and healthy.to_dict()["coverage"]["attention_bounded"] == 0, healthy
    first = compare(context_parallel(tmp_path / "faulty", parts, forgets=1), tmp_path / "golden").first_divergence
    assert (first["rank"], first["module"]) == (1, "model.layers.0.self_attn")
