"""What a KV cache holds in the place of a request's own keys and values."""

import copy
import pickle

import pytest
import torch
import transformers
from precision_probe import check, compare, record
from precision_probe._watch import ledger
from test_attention import BF16, FORMS, build, decode, was_recomputed

IDS = torch.randint(1, 100, (3, 84), generator=torch.Generator().manual_seed(0))
PREFILL = 80


def copying(to, source, *, request=0, first_layer=0, past_the_ledger=True):
    """A write through `.data` moves no version counter, so the ledger does not look, and only the tensors show it."""

    def overwrite(cache):
        for layer in cache.layers[first_layer:]:
            for stored in (layer.keys, layer.values):
                (stored.data if past_the_ledger else stored)[2, :, to] = stored[request, :, source]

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
            stored.data[2, :, 16:32] = stored[2, :, 16:32].flip(-1)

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


def findings_after(tmp_path, change, *, ids=IDS, mode=torch.no_grad, **options):
    """What `check` finds in a dump of summaries, if the cache is changed between a prompt and the next token."""
    model = build()
    cache = transformers.DynamicCache(config=model.config)
    with mode(), record(model, tmp_path / "dump", task="statistics", **options):
        model(ids[:, :PREFILL], past_key_values=cache)
        cache = change(cache) or cache
        model(ids[: len(cache.layers[0].keys), PREFILL : PREFILL + 1], past_key_values=cache)
    return [(finding["request"], finding["message"]) for finding in check(tmp_path / "dump").to_dict()["findings"]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_ledger_names_foreign_pages_with_no_golden_run_and_no_tensors(tmp_path, mode):
    ((request, said),) = findings_after(
        tmp_path, copying(slice(32, 64), slice(0, 32), first_layer=1, past_the_ledger=False), mode=mode
    )
    assert request == "2"
    assert said.endswith(
        "32-63 is not what step 0 wrote, in layer 1: it holds what step 0 wrote for request 0 at positions 0-31"
    )


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        lambda cache: cache.reorder_cache(torch.tensor([2, 0, 1])),
        lambda cache: cache.batch_select_indices(torch.tensor([2, 0])),
        lambda cache: cache.crop(-5),
    ],
    ids=["copied", "pickled", "reordered", "narrowed", "cropped"],
)
def test_what_healthy_programs_do_to_a_cache_is_no_finding(tmp_path, change):
    assert findings_after(tmp_path, change) == []


def test_an_overwritten_position_that_no_query_heeds_is_no_match(tmp_path):
    def nudge(cache):
        cache.layers[1].values[2, 0, 40, 0] *= 1.02

    report = compared(tmp_path, nudge)
    assert (report.first_divergence["kind"], report.first_divergence["module"]) == ("state", "model.layers.1.self_attn")
    assert "its KV cache at position 40 is not what step 0 wrote, in layer 1" in report.summary


def test_a_cache_that_both_runs_edit_is_a_match(tmp_path):
    golden = decode(
        tmp_path / "golden", build(), IDS, PREFILL, copying(slice(16, 32), slice(16, 32), past_the_ledger=False)
    )
    target = decode(
        tmp_path / "target", build(), IDS, PREFILL, copying(slice(16, 32), slice(16, 32), past_the_ledger=False)
    )
    assert compare(target, golden)


def test_the_ledgers_word_takes_the_place_of_the_best_fit(tmp_path):
    report = compared(tmp_path, copying(slice(19, 45), slice(19, 45), past_the_ledger=False))
    assert (
        "the limit; its KV cache at positions 19-44 is not what step 0 wrote, in layers 0-1: it holds" in report.summary
    )
    assert report.first_divergence["looks_like"]["kind"] == "foreign_keys" and "it reads" not in str(report)


def mamba():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=3, eos_token_id=None)
    return transformers.MambaForCausalLM(config).eval()


def test_the_ledger_names_recurrent_state_that_is_another_requests(tmp_path):
    model = mamba()
    cache = transformers.DynamicCache(config=model.config)
    with record(model, tmp_path / "dump", task="statistics"):
        model(IDS[:, :9], cache_params=cache, use_cache=True)
        for state in (*cache.layers[1].conv_states.values(), *cache.layers[1].recurrent_states.values()):
            state[2] = state[0]
        model(IDS[:, 9:10], cache_params=cache, use_cache=True)
    (finding,) = check(tmp_path / "dump").findings
    assert finding["request"] == "2"
    assert finding["message"].endswith(
        "state is not what step 0 wrote, in layer 1: it holds what step 0 wrote for request 0"
    )


@pytest.mark.parametrize("factor", [0.5, -1.0, 256.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_checksum_changes_with_the_sign_or_the_exponent_of_every_element(dtype, factor):
    state = torch.randn(1, 1, 32 * 128 * 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    before, after = (ledger.measure(1, page.nbytes, lambda _, page=page: [page]) for page in (state, factor * state))
    assert before.checksums != after.checksums


def test_recurrent_state_is_placed_at_the_token_that_reads_it(tmp_path):
    model = mamba()
    for name, factor in (("golden", 1.0), ("target", 0.5)):
        cache = transformers.DynamicCache(config=model.config)
        with record(model, tmp_path / name, task="statistics"):
            model(IDS[:, :9], cache_params=cache, use_cache=True)
            cache.layers[1].recurrent_states[0][2] *= factor
            model(IDS[:, 9:10], cache_params=cache, use_cache=True)
    summary = compare(tmp_path / "target", tmp_path / "golden").summary
    assert summary.startswith("diverged at step 1 (request 2, position 9)")
    assert "its recurrent state is not what step 0 wrote, in layer 1" in summary


def test_recurrent_state_that_is_rolled_back_for_a_draft_is_no_finding(tmp_path):
    model = mamba()
    with record(model, tmp_path / "dump", task="statistics"):
        model.generate(IDS[:1, :9].repeat(1, 2), max_new_tokens=6, do_sample=False, prompt_lookup_num_tokens=2)
    assert check(tmp_path / "dump")


def test_recurrent_state_that_an_unrecorded_pass_has_moved_on_is_no_finding(tmp_path):
    model = mamba()
    with record(model, tmp_path / "dump", task="statistics", step=[0, 3]):
        model.generate(IDS[:1, :9], max_new_tokens=5, do_sample=False)
    assert check(tmp_path / "dump")
