"""Attention that is computed again from the target's own q, k and v, and what is said where it cannot be."""

import sys
from unittest import mock

import pytest
import torch
import transformers
from precision_probe import compare, record, replay
from test_alignment import culprit, generate
from toy_engine import llama, serve

BF16 = torch.bfloat16
PREFILL, LENGTH = 40, 46
IDS = torch.randint(3, 200, (2, LENGTH), generator=torch.Generator().manual_seed(0))
SIZES = dict(vocab_size=200, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
GROUPED = dict(SIZES, num_key_value_heads=2, head_dim=32, pad_token_id=0)
LATENT = dict(SIZES, num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=24)
FORMS = {
    "grouped heads": ("llama", GROUPED),
    "no rope, and fused": ("gpt2", SIZES),
    "fused head by head, and a partial rope": ("gpt_neox", SIZES),
    "a rope of neighbours, and a window": ("cohere2", dict(GROUPED, sliding_window=11)),
    "a cap, and its own scale": ("gemma2", dict(GROUPED, attn_logit_softcapping=1.5, query_pre_attn_scalar=20)),
    "norms on transposed heads": ("gemma3_text", dict(GROUPED, sliding_window=16, query_pre_attn_scalar=48)),
    "sinks": ("gpt_oss", dict(GROUPED, num_local_experts=2, num_experts_per_tok=2, sliding_window=16)),
    "latent heads": ("deepseek_v3", dict(LATENT, q_lora_rank=48)),
    "latent heads, and complex tables": ("deepseek_v2", dict(LATENT, q_lora_rank=None, first_k_dense_replace=2)),
    "a gate": ("qwen3_5_text", dict(GROUPED, layer_types=["full_attention"] * 2)),
}


def build(form="grouped heads", dtype=torch.float32, attention="eager"):
    """Its products keep the size of their inputs, as trained ones do, so its scores are far from level."""
    kind, sizes = FORMS[form]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or "sinks" in name:
            weight.data.copy_((torch.randn(weight.shape) / (128 if weight.ndim > 1 else 1) ** 0.5).bfloat16())
    return model.eval().requires_grad_(False)


def wrong_kernel(model, wrong):
    """In layer 1, `wrong(right, q, k, v)` gives attention's result. `right(q, k, v)` is the model's own kernel."""
    source = sys.modules[type(model).__module__]
    eager = source.eager_attention_forward

    def patched(module, q, k, v, *arguments, **options):
        def right(*operands):
            return eager(module, *operands, *arguments, **options)[0]

        return (wrong(right, q, k, v) if module.layer_idx == 1 else right(q, k, v)), None

    return mock.patch.object(source, "eager_attention_forward", patched)


def kernel(model, change):
    """In layer 1, `change(q, k, v)` gives what the kernel is handed."""
    return wrong_kernel(model, lambda right, *operands: right(*change(*operands)))


def scale_in_decoding(q, k, v):
    return (1.1 * q if q.shape[2] == 1 else q), k, v


def decode(path, model, ids=IDS, prefill=PREFILL, after_prefill=None, **options):
    cache = transformers.DynamicCache(config=model.config)
    with record(model, path, on_full="block", **options):
        for step, chunk in enumerate([ids[:, :prefill], *ids[:, prefill:].split(1, 1)]):
            if after_prefill and step == 1:
                after_prefill(cache)
            model(chunk, past_key_values=cache)
    return path


def overwrite_a_key(cache):
    for stored in (cache.layers[1].keys, cache.layers[1].values):
        stored[-1, :, 20] = stored[-1, :, 3]


def was_recomputed(report):
    coverage = report.to_dict()["coverage"]
    return coverage["attention_recomputed"] > 0 and coverage["attention_bounded"] == 0


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_learnt_and_held_to_its_own_rounding(tmp_path, form):
    golden, model = decode(tmp_path / "golden", build(form)), build(form, BF16)
    healthy = compare(decode(tmp_path / "healthy", model), golden)
    assert healthy and was_recomputed(healthy), healthy
    with kernel(model, scale_in_decoding):
        report = compare(decode(tmp_path / "faulty", model), golden)
    assert ".1." in culprit(report) and report.first_divergence["step"] == 1, report
    assert "own q, k and v" in report.summary and "alone" not in report.summary


def test_an_encoder_that_looks_both_ways(tmp_path):
    def encode(name, dtype):
        torch.manual_seed(0)
        model = transformers.BertModel(transformers.BertConfig(**SIZES, initializer_range=0.1)).eval().bfloat16()
        with record(model.to(dtype), tmp_path / name), torch.no_grad():
            model(IDS, attention_mask=(torch.arange(LENGTH) < torch.tensor([[LENGTH], [9]])).long())
        return tmp_path / name

    report = compare(encode("target", BF16), encode("golden", torch.float32))
    assert report and was_recomputed(report), report


@pytest.mark.parametrize("level", ["L0", "mix", "L1"])
def test_one_overwritten_key_is_named_with_its_request(tmp_path, level):
    golden = decode(tmp_path / "golden", build(attention="sdpa"), level=level)
    model = build(dtype=BF16, attention="sdpa")
    assert compare(decode(tmp_path / "healthy", model, level=level), golden)
    report = compare(decode(tmp_path / "faulty", model, after_prefill=overwrite_a_key, level=level), golden)
    found = report.first_divergence
    assert (culprit(report), found["step"]) == ("model.layers.1.self_attn", 1), report
    if level == "L0":
        assert (found["request"], found["position"], found["alone_among"]) == ("1", PREFILL, 2)
        assert "wrote for itself at position 3; of 2 requests, that one alone" in report.summary


def test_a_window_that_only_decoding_reaches_is_learnt(tmp_path):
    form, short = "a rope of neighbours, and a window", {"ids": IDS[:1, :16], "prefill": 8}
    golden, model = decode(tmp_path / "golden", build(form), **short), build(form, BF16)
    assert compare(decode(tmp_path / "healthy", model, **short), golden)
    model.config.sliding_window = 12
    assert compare(decode(tmp_path / "faulty", model, **short), golden).first_divergence["step"] == 4


def test_a_mask_that_the_form_does_not_know_is_no_alarm(tmp_path):
    """The form is learnt from the first request, and the second also sees its first tokens from both sides."""
    mask = torch.ones(LENGTH, LENGTH).tril().bool().repeat(2, 1, 1, 1)
    mask[1, :, :20, :20] = True
    for name, dtype in (("golden", torch.float32), ("target", BF16)):
        model = build(dtype=dtype, attention="sdpa")
        with record(model, tmp_path / name):
            model(IDS, attention_mask=mask)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report and "only bounded" in str(report), report


def test_a_long_text_is_sampled_and_a_lasting_fault_still_shows(tmp_path):
    long = {"ids": torch.randint(3, 200, (1, 1100)), "prefill": 1000}
    golden, model = decode(tmp_path / "golden", build(), **long), build(dtype=BF16)
    assert compare(decode(tmp_path / "healthy", model, **long), golden)
    with kernel(model, lambda q, k, v: scale_in_decoding(q, k, v) if k.shape[2] > 1050 else (q, k, v)):
        found = compare(decode(tmp_path / "faulty", model, **long), golden).first_divergence
    assert found["module"] == "model.layers.1.self_attn" and 1050 <= found["position"] < 1090


@pytest.mark.parametrize("options", [{}, {"chunk": 9}, {"ranks": 2}])
def test_an_engines_kernel_with_a_small_fault_in_every_layer(tmp_path, options):
    prompts = [list(range(5, 35)), list(range(150, 130, -1))]
    golden = generate(tmp_path / "golden", prompts=prompts, new=1)
    serve(tmp_path / "healthy", prompts, dtype=BF16, new=1, **options)
    healthy = compare(tmp_path / "healthy", golden)
    assert healthy and was_recomputed(healthy), healthy

    def in_every_layer(engine, _rank):
        for block in engine.blocks:
            block.mixer.kernel.scale *= 1.04

    serve(tmp_path / "faulty", prompts, dtype=BF16, new=1, plant=in_every_layer, **options)
    assert culprit(compare(tmp_path / "faulty", golden)) == "blocks.0.mixer.kernel"


def test_beams_read_the_keys_of_their_parents(tmp_path):
    for name, dtype in (("golden", torch.float32), ("target", BF16)):
        model = llama(dtype)
        with record(model, tmp_path / name):
            model.generate(IDS[:, :9], max_new_tokens=6, num_beams=3, do_sample=False, pad_token_id=0)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report and was_recomputed(report), report


def test_keys_that_were_not_recorded_leave_a_bound(tmp_path):
    later = {"step": ["2-6"]}
    golden = decode(tmp_path / "golden", build(), **later)
    report = compare(decode(tmp_path / "target", build(dtype=BF16), **later), golden)
    assert report.verdict != "diverged" and "since it read keys that were not recorded" in str(report), report


def test_a_bound_is_not_loosened_by_the_fault_that_it_lets_pass(tmp_path):
    """In summaries, a fault that grows by half in each step stays under a limit that follows it."""
    summaries, model = {"task": "statistics", "prefill": 30}, build(dtype=BF16)
    golden = decode(tmp_path / "golden", build(), **summaries)
    with kernel(model, lambda q, k, v: (q, k, v + 0.002 * (1.5 ** (k.shape[2] - 30) - 1) * v.roll(1, -1))):
        report = compare(decode(tmp_path / "faulty", model, **summaries), golden)
    assert culprit(report) == "model.layers.1.self_attn" and report.first_divergence["step"] < 12, report


def with_larger_scores(dtype, factor):
    model = build(dtype=dtype)
    for part in (model.model.layers[1].self_attn.q_proj, model.model.layers[1].self_attn.k_proj):
        part.weight *= factor
    return model


def test_a_loose_bound_is_a_doubt_that_tensors_settle(tmp_path):
    reports = {}
    for task in ("statistics", "tensor"):
        target, golden = (
            decode(tmp_path / f"{task}{it}", with_larger_scores(it, 8), task=task) for it in (BF16, torch.float32)
        )
        reports[task] = compare(target, golden)
    doubt = reports["statistics"].to_dict()["doubts"][0]
    assert doubt["kind"] == "loose_attention" and 'task="tensor"' in doubt["next"]
    assert reports["tensor"], reports["tensor"]


def one_wrong_row(model, position, size):
    """Layer 1's attention is off by this share, for one token of the last request."""

    def wrong(right, q, k, v):
        result, row = right(q, k, v), position - (k.shape[2] - q.shape[2])
        if 0 <= row < q.shape[2]:
            result[-1, row] += size * result[-1, row].roll(1, -1)
        return result

    return wrong_kernel(model, wrong)


@pytest.mark.parametrize(
    ("position", "size", "scores", "kind"),
    [
        (PREFILL, 0.15, 4, "loose_attention"),
        (PREFILL, 0.1, 4, "loose_attention"),
        (20, 0.2, 2, "lone_row"),
        (20, 0.25, 4, "loose_attention"),
    ],
)
def test_one_wrong_row_under_a_loose_bound_is_no_match(tmp_path, position, size, scores, kind):
    model, ids = with_larger_scores(BF16, scores), IDS[:, : PREFILL + 1]
    golden = decode(tmp_path / "golden", with_larger_scores(torch.float32, scores), ids, task="statistics")
    assert compare(decode(tmp_path / "healthy", model, ids, task="statistics"), golden)
    with one_wrong_row(model, position, size):
        report = compare(decode(tmp_path / "faulty", model, ids, task="statistics"), golden)
    doubt = report.to_dict()["doubts"][0]
    assert doubt["kind"] == kind and "layers.1.self_attn" in doubt["message"] and 'task="tensor"' in doubt["next"]


def test_a_cache_that_the_engine_quantises_is_allowed_its_rounding(tmp_path):
    def through_fp8(q, k, v):
        return q, *(x.to(torch.float8_e4m3fn).to(x.dtype) if q.shape[2] == 1 else x for x in (k, v))

    golden, model = decode(tmp_path / "golden", build()), build(dtype=BF16)
    with kernel(model, through_fp8):
        target = decode(tmp_path / "target", model)
    assert culprit(compare(target, golden)) == "model.layers.1.self_attn"
    manifest = target / "rank0/manifest.json"
    manifest.write_text(manifest.read_text().replace('"settings": {', '"settings": {"kv_cache_dtype": "fp8", '))
    assert compare(target, golden), compare(target, golden)


def test_the_power_of_a_match_holds_in_a_single_decode_step(tmp_path):
    golden, model = decode(tmp_path / "golden", build()), build(dtype=BF16)
    power = compare(decode(tmp_path / "healthy", model), golden).to_dict()["power"]
    assert power["weakest_at"]["step"] > 0

    def spoil(_module, _args, out):
        calls.append(None)
        noise = 1.1 * power["weakest"] * out.square().mean(-1, keepdim=True).sqrt() * torch.randn_like(out).sign()
        return out + noise if len(calls) == step + 1 else out

    for step in range(1, LENGTH - PREFILL + 1):
        calls = []
        with model.model.layers[1].mlp.up_proj.register_forward_hook(spoil):
            assert compare(decode(tmp_path / f"faulty{step}", model), golden).first_divergence["step"] == step


def test_a_replay_is_as_sharp_and_lists_a_page_once(tmp_path):
    config = transformers.LlamaConfig(**dict(GROUPED, num_hidden_layers=6), initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config).bfloat16().eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "model")

    def overwrite_a_page(cache):
        for stored in (x for layer in cache.layers for x in (layer.keys, layer.values)):
            stored[:, :, 16:32] = stored[:, :, :16]

    healthy = decode(tmp_path / "healthy", model, IDS[:1])
    report = replay(healthy, tmp_path / "model")
    assert report and was_recomputed(report) and report.to_dict()["power"]["weakest"] < 0.1, report
    assert replay(healthy, tmp_path / "model", layers="4")
    faulty = decode(tmp_path / "faulty", model, IDS[:1], after_prefill=overwrite_a_page)
    (fault,) = replay(faulty, tmp_path / "model").to_dict()["faults"]
    assert (fault["step"], fault["looks_like"], len(fault["also_in"])) == (1, None, 5)


def test_one_token_near_the_bound_is_a_doubt_in_summaries(tmp_path):
    golden = decode(tmp_path / "golden", build(), IDS[:1], task="statistics")
    model = build(dtype=BF16)
    healthy = compare(decode(tmp_path / "healthy", model, IDS[:1], task="statistics"), golden)
    assert healthy and "attention was only bounded" in healthy.summary, healthy

    def spoil_one_step(q, k, v):
        return q, k, v + 0.15 * v.roll(1, -1) if v.shape[2] == PREFILL + 2 else v

    with kernel(model, spoil_one_step):
        report = compare(decode(tmp_path / "faulty", model, IDS[:1], task="statistics"), golden)
    assert report.verdict == "inconclusive" and "model.layers.1.self_attn is off by" in report.summary, report
