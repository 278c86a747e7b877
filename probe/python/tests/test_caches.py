"""What a KV cache holds in the place of a request's own keys and values."""

import pytest
import torch
import transformers
from precision_probe import compare, record
from test_attention import BF16, FORMS, build, decode, was_recomputed

IDS = torch.randint(1, 100, (3, 84), generator=torch.Generator().manual_seed(0))
PREFILL = 80


def copying(to, source, *, request=0, first_layer=0):
    def overwrite(cache):
        for layer in cache.layers[first_layer:]:
            for stored in (layer.keys, layer.values):
                stored[2, :, to] = stored[request, :, source]

    return overwrite


def compared(tmp_path, fault, form="grouped heads", dtype=BF16, ids=IDS):
    golden = decode(tmp_path / "golden", build(form), ids, PREFILL)
    return compare(decode(tmp_path / "target", build(form, dtype), ids, PREFILL, fault), golden)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(
    ("fault", "at", "whose"),
    [
        (copying(slice(16, 32), slice(16, 32)), "positions 16-31", "request 0's keys and values, in 2 of 2"),
        (copying(slice(32, 80), slice(32, 80), request=1), "positions 32-79", "request 1's keys and values, in 2"),
        (copying(slice(32, 64), slice(0, 32)), "positions 32-63", "request 0's keys and values of positions 0-31"),
        (copying(slice(48, 64), slice(16, 32), request=2), "positions 48-63", "its own keys and values of positions"),
        (
            copying(slice(0, 16), slice(0, 16), first_layer=1),
            "positions 0-15",
            "request 0's keys and values, in 1 of 2",
        ),
    ],
)
def test_foreign_pages_are_named_with_their_owner(tmp_path, dtype, fault, at, whose):
    report = compared(tmp_path, fault, dtype=dtype)
    assert (report.first_divergence["request"], report.first_divergence["looks_like"]["kind"]) == ("2", "foreign_keys")
    assert f"at {at} of its KV cache it reads {whose}" in report.summary


@pytest.mark.parametrize(
    "form", [form for form, (_, sizes) in FORMS.items() if not {"sliding_window", "kv_lora_rank"} & set(sizes)]
)
def test_foreign_pages_are_found_in_each_form(tmp_path, form):
    report = compared(tmp_path, copying(slice(64, 80), slice(64, 80)), form)
    assert "at positions 64-79 of its KV cache it reads request 0's" in report.summary


def test_requests_that_begin_alike_are_no_rivals(tmp_path):
    report = compared(tmp_path, copying(slice(16, 32), slice(16, 32)), ids=IDS[[0, 0, 2]])
    assert "at positions 16-31 of its KV cache it reads request" in report.summary


def test_keys_that_the_dump_does_not_hold_are_nobodys(tmp_path):
    def scramble(cache):
        for stored in (cache.layers[0].keys, cache.layers[0].values):
            stored[2, :, 16:32] = stored[2, :, 16:32].flip(-1)

    assert "its kernel or its KV cache is wrong" in compared(tmp_path, scramble).summary


def test_a_kernel_that_skips_a_page_reads_nobodys_keys(tmp_path):
    def skip(_module, args, kwargs):
        if kwargs["hidden_states"].shape[1] == 1:
            return args, kwargs | {"attention_mask": kwargs["attention_mask"].index_fill(-1, torch.arange(16), -1e4)}

    golden, model = decode(tmp_path / "golden", build(), IDS, PREFILL), build(dtype=BF16)
    model.model.layers[1].self_attn.register_forward_pre_hook(skip, with_kwargs=True)
    report = compare(decode(tmp_path / "target", model, IDS, PREFILL), golden)
    assert "its kernel or its KV cache is wrong" in report.summary


def test_a_chats_next_turn_is_no_rejected_draft(tmp_path):
    def chat(name, model):
        cache = transformers.DynamicCache(config=model.config)
        options = {"past_key_values": cache, "max_new_tokens": 2, "do_sample": False, "eos_token_id": None}
        with record(model, tmp_path / name):
            answered = model.generate(IDS[:1, :20], **options)
            model.generate(torch.cat([answered, IDS[1:2, :20]], 1), **options)
        return tmp_path / name

    report = compare(chat("target", build(attention="sdpa")), chat("golden", build()))
    assert report and was_recomputed(report), report
