"""A prompt of over 1,024 tokens, of which `probe run` keeps only some rows whole."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, open_dump, record
from spec_reader import block_sums_of, read_tensors
from toys import change_output

TOKENS, SKETCHED = 1300, 700
IDS = torch.randint(10, 500, (1, TOKENS), generator=torch.Generator().manual_seed(0))


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 640, "intermediate_size": 1600, "num_attention_heads": 10, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, initializer_range=0.04, **sizes)
    return in_dtype(transformers.LlamaForCausalLM(config), dtype)


def in_dtype(model, dtype):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    return model.eval()


def prefill(model, path, chunks=(TOKENS,), **options):
    with torch.no_grad(), record(model, path, **{"rows": "some", "on_full": "block", **options}):
        cache, start = transformers.DynamicCache(), 0
        for ids in IDS.split(list(chunks), 1):
            model(ids, position_ids=torch.arange(start, start := start + ids.shape[1])[None], past_key_values=cache)
    return path


def size_of(dump):
    return sum(file.stat().st_size for file in dump.rglob("data-*.bin"))


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return prefill(llama(), tmp_path_factory.mktemp("long") / "golden")


def in_rows(rows, change):
    def spoil(out):
        out[:, rows] = change(out[:, rows])
        return out

    return spoil


@pytest.mark.parametrize("options", [{}, {"rows": "all"}, {"chunks": (500, 600, 200)}], ids=str)
def test_a_healthy_run_matches_however_it_was_kept_and_chunked(tmp_path, golden, options):
    report = compare(prefill(llama(torch.bfloat16), tmp_path / "target", **options), golden).to_dict()
    assert report["verdict"] == "match" and "a long prompt was mostly sketched" in report["summary"]
    assert report["coverage"]["attention_bounded"] == 0 < report["coverage"]["from_some_rows"]
    assert report["impact"]["tokens"] == TOKENS


def test_it_is_small_and_keys_stay_whole_and_no_part_of_a_tensor_is_read_back(tmp_path, golden):
    whole = prefill(llama(), tmp_path / "whole", rows="all")
    assert size_of(golden) < 0.17 * size_of(whole)
    assert compare(whole, golden).to_dict()["summary"].startswith("match exactly")
    keys = [open_dump(dump).tensor("layers.1.self_attn.k_proj").torch() for dump in (golden, whole)]
    assert torch.equal(*keys)
    with pytest.raises(LookupError, match="--rows all"):
        open_dump(golden).tensor("layers.1.mlp.up_proj").numpy()


@pytest.mark.parametrize("chunks", [(TOKENS,), (500, 600, 200)], ids=str)
@pytest.mark.parametrize("change", [torch.zeros_like, lambda row: row.roll(32, -1), lambda row: row * torch.nan])
def test_one_sketched_row_that_is_wrong_is_named(tmp_path, golden, chunks, change):
    model = llama(torch.bfloat16)
    is_its_chunk = lambda out: out.shape[1] in (TOKENS, 600)  # noqa: E731
    spoil = in_rows(SKETCHED - (0 if len(chunks) == 1 else 500), change)
    change_output(model.model.layers[1].mlp.up_proj, lambda out: spoil(out) if is_its_chunk(out) else out)
    found = compare(prefill(model, tmp_path / "target", chunks), golden).to_dict()["first_divergence"]
    assert (found["module"], found["position"]) == ("model.layers.1.mlp.up_proj", SKETCHED)


SIZES = {"vocab_size": 600, "hidden_size": 640, "num_hidden_layers": 2, "initializer_range": 0.06}
HEADS = {"intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 80}
LATENT = {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 576, "first_k_dense_replace": 2}
GATED = {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1]}


@pytest.mark.parametrize(
    ("config", "verdict"),
    [
        (transformers.MistralConfig(**SIZES, **HEADS, sliding_window=400), "diverged"),
        (transformers.Qwen3Config(**SIZES, **HEADS), "diverged"),
        (transformers.Phi3Config(**SIZES, intermediate_size=64, num_attention_heads=8, pad_token_id=0), "diverged"),
        (transformers.DeepseekV3Config(**SIZES, **LATENT, intermediate_size=64), "diverged"),
        (transformers.Qwen3NextConfig(**SIZES, **HEADS, **GATED), "inconclusive"),
    ],
    ids=["window", "norm of q", "fused", "latent", "gated"],
)
def test_attention_that_is_wrong_in_one_sketched_row_is_no_match(tmp_path, monkeypatch, config, verdict):
    fused = transformers.AttentionInterface()["sdpa"]

    def spoiled(module, *arguments, **options):
        result, weights = fused(module, *arguments, **options)
        return in_rows(SKETCHED, lambda row: 1.15 * row)(result) if module.layer_idx == 1 else result, weights

    def recorded(name, dtype):
        torch.manual_seed(0)
        model = in_dtype(transformers.AutoModelForCausalLM.from_config(config), dtype)
        with torch.no_grad(), record(model, tmp_path / name, rows="some", on_full="block"):
            model(IDS)
        return tmp_path / name

    golden = recorded("golden", torch.float32)
    assert compare(recorded("healthy", torch.bfloat16), golden).to_dict()["verdict"] == "match"
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", spoiled)
    report = compare(recorded("faulty", torch.bfloat16), golden).to_dict()
    assert report["verdict"] == verdict and "layers.1.self_attn" in report["summary"], report["summary"]
    assert verdict == "inconclusive" or report["first_divergence"]["position"] == SKETCHED


def test_against_summaries_most_rows_go_unseen_so_there_is_no_match(tmp_path, golden):
    report = compare(prefill(llama(torch.bfloat16), tmp_path / "target", task="statistics"), golden).to_dict()
    assert report["verdict"] == "inconclusive" and "unseen_rows" in [doubt["kind"] for doubt in report["doubts"]]


def test_a_replay_judges_the_whole_rows_and_calls_nothing_a_match(tmp_path, probe):
    llama().save_pretrained(tmp_path / "model")
    model = llama(torch.bfloat16)
    ran = probe("replay", prefill(model, tmp_path / "right"), "--model", "model")
    assert ran.status == 3 and "--rows all" in ran.out, ran.out + ran.err
    model.model.layers[1].self_attn.scaling *= 2
    ran = probe("replay", prefill(model, tmp_path / "wrong"), "--model", "model")
    assert ran.status == 1 and "2 times the model's" in ran.out, ran.out + ran.err


def test_a_programs_own_replay_is_given_the_whole_rows(tmp_path):
    target = prefill(llama(torch.bfloat16), tmp_path / "target")
    report = compare(target, prefill(llama(), tmp_path / "replay", replay=target, rows="all")).to_dict()
    assert [doubt["kind"] for doubt in report["doubts"]] == ["unseen_rows"] and report["verdict"] == "inconclusive"


def test_only_probe_run_thins_by_default(tmp_path, probe):
    script = "import torch; torch.nn.Embedding(9, 640)(torch.arange(1300)[None] % 9)"
    for name, flags in [("some", []), ("all", ["--rows", "all"]), ("all", ["--backward"])]:
        probe("run", "--dump-path", name, "--if-exists", "replace", *flags, "--", sys.executable, "-c", script)
        assert json.loads((tmp_path / name / "rank0" / "manifest.json").read_text())["rows"] == name
    assert size_of(tmp_path / "some") < size_of(tmp_path / "all") / 5
    debugger = PrecisionDebugger(task="tensor", level="debug", dump_path=tmp_path / "own")
    debugger.save(1, "one")
    debugger.close()
    assert json.loads((tmp_path / "own" / "rank0" / "manifest.json").read_text())["rows"] == "all"


def test_the_first_step_says_how_fast_the_dump_grows(tmp_path):
    script = """if True:
        import torch, precision_probe
        model = torch.nn.Embedding(5000, 1000)
        with precision_probe.record(model, "dump"):
            model(torch.arange(5000)[None]), model(torch.arange(2)[None])
    """
    said = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "the first step took 20.0 MB for its 5000 tokens, and there is room for" in said


def test_a_reader_written_from_the_specification_agrees(golden):
    embedded = llama().model.embed_tokens(IDS)[0].detach().numpy()
    thinned = next(tensor for tensor in read_tensors(golden / "rank0") if "sums" in tensor)
    kept = sorted({*range(32), *range(0, TOKENS, 509), *range(TOKENS - 8, TOKENS)})
    assert thinned["whole_rows"].tolist() == kept and thinned["their_elements"] == embedded[kept].tobytes()
    assert thinned["sums"] == pytest.approx(block_sums_of(embedded), abs=1e-6)


def test_that_reader_also_finds_the_queries_and_the_sums_of_bfloat16(tmp_path):
    model, queries = llama(torch.bfloat16), []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, __, q: queries.append(q[0].float().numpy()))
    tensors = read_tensors(prefill(model, tmp_path / "target") / "rank0")
    rough = [tensor for tensor in tensors if tensor.get("rough_copy") is not None]
    assert len(rough) == len(model.model.layers)
    assert abs(rough[0]["rough_copy"] - queries[0]).max() < abs(queries[0]).max() / 250
    sums = block_sums_of(queries[0])
    assert abs(rough[0]["sums"] - sums).max() < abs(sums).max() / 2000
