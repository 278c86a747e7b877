"""Drafts, beams, packed texts, encoders and towers: ways to decode whose steps do not line up."""

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, record
from test_alignment import culprit, double
from toy_engine import llama
from toys import change_output

REPETITIVE = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 7, 30, 31, 5, 6, 7, 8, 40, 5, 6]])
GREEDY = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def generated(path, model, ids=REPETITIVE, new=12, **options):
    with record(model, path):
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, **GREEDY, **options)
    return path


def smol(dtype=torch.float32):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)


def test_prompt_lookup_matches_plain_decoding_both_ways(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer("one two three four, one two five six, one two three four, one two", return_tensors="pt").input_ids
    model = smol()
    plain = generated(tmp_path / "plain", model, ids)
    drafted = generated(tmp_path / "drafted", model, ids, prompt_lookup_num_tokens=4)
    for report in (compare(drafted, plain), compare(plain, drafted)):
        assert report and "paired by token" in str(report), report
    double(model.model.layers[3].mlp.up_proj)
    faulty = generated(tmp_path / "faulty", model, ids, prompt_lookup_num_tokens=4)
    assert culprit(compare(faulty, plain)) == "model.layers.3.mlp.up_proj"


@pytest.mark.parametrize(("word", "times"), [("the", 5), ("the", 8), ("and", 12)])
def test_a_repeated_word_has_the_same_luck_each_time(tmp_path, word, times):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer(" ".join([word] * times), return_tensors="pt").input_ids
    runs = [generated(tmp_path / str(dtype), smol(dtype), ids, new=1) for dtype in (torch.bfloat16, torch.float32)]
    assert compare(*runs).verdict != "diverged"


def test_beams_that_part_at_near_ties(tmp_path):
    model, reports = llama(torch.bfloat16), []
    for seed in range(6):
        ids = torch.randint(1, 200, (2, 9), generator=torch.Generator().manual_seed(seed))
        golden = generated(tmp_path / f"golden{seed}", llama(), ids, num_beams=4)
        reports.append(compare(generated(tmp_path / f"healthy{seed}", model, ids, num_beams=4), golden))
    assert all(reports), reports
    assert any("the search keeps another" in str(report) for report in reports)
    double(model.model.layers[1].mlp.up_proj)
    faulty = generated(tmp_path / "faulty", model, ids, num_beams=4)
    assert culprit(compare(faulty, golden)) == "model.layers.1.mlp.up_proj"


def test_a_beam_that_goes_on_where_the_golden_run_has_dropped_it(tmp_path):
    def search(path, model, last_parents, last_ids):
        debugger, cache = PrecisionDebugger(dump_path=path, task="tensor", level="L0"), transformers.DynamicCache()
        for position, (ids, parents) in enumerate([([5, 5], [0, 0]), ([6, 7], last_parents), (last_ids, [0, 1])]):
            debugger.start(model)
            positions = torch.full((2, 1), position)
            model(input_ids=torch.tensor(ids)[:, None], position_ids=positions, past_key_values=cache)
            debugger.save(torch.tensor(parents), "beam_parents")
            debugger.stop()
            debugger.step()
            cache.reorder_cache(torch.tensor(parents))
        debugger.close()
        return path

    golden = search(tmp_path / "golden", llama(), [0, 0], [8, 9])
    report = compare(search(tmp_path / "target", llama(torch.bfloat16), [0, 1], [8, 10]), golden)
    assert report.verdict != "diverged" and "paired by token" in str(report), report


def test_a_cache_that_is_not_reordered_with_its_beams_is_named(tmp_path, monkeypatch):
    golden = generated(tmp_path / "golden", llama(), num_beams=4)
    monkeypatch.setattr(transformers.cache_utils.CacheLayerMixin, "reorder_cache", lambda *_: None)
    faulty = generated(tmp_path / "faulty", llama(), num_beams=4)
    assert culprit(compare(faulty, golden)) == "model.layers.0.self_attn"


def t5(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=200, decoder_start_token_id=0, tie_word_embeddings=False, **sizes)
    return transformers.T5ForConditionalGeneration(config).to(dtype).eval().requires_grad_(False)


def bloom():
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=200, hidden_size=64, n_layer=3, n_head=4, initializer_range=0.2)
    return transformers.BloomForCausalLM(config).eval().requires_grad_(False)


def mamba():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=200, hidden_size=64, num_hidden_layers=3, initializer_range=0.3)
    return transformers.MambaForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("make", "site"),
    [
        (llama, "model.layers.1.mlp.up_proj"),
        (t5, "decoder.block.1.layer.2.DenseReluDense.wi"),
        (bloom, "transformer.h.1.mlp.dense_h_to_4h"),
        (mamba, "backbone.layers.1.mixer.in_proj"),
    ],
)
def test_with_a_cache_against_without(tmp_path, make, site):
    ids, model = torch.cat([REPETITIVE[:, :6], REPETITIVE[:, 8:14]]), make()
    cached, whole = (generated(tmp_path / str(use), model, ids, 8, use_cache=use) for use in (True, False))
    for report in (compare(cached, whole), compare(whole, cached)):
        assert report and "paired by token" in str(report), report
    module, calls = model.get_submodule(site), iter(range(100))
    module.register_forward_hook(lambda _module, _args, out: out * (2 if next(calls) == 3 else 1))
    found = compare(generated(tmp_path / "faulty", model, ids, 8), whole).first_divergence
    assert (found["module"], found["step"]) == (site, 3)


def test_an_encoders_texts_in_another_order_are_no_other_inputs(tmp_path):
    ids = torch.cat([REPETITIVE[:, :6], REPETITIVE[:, 8:14]])
    report = compare(generated(tmp_path / "a", t5(), ids, 4), generated(tmp_path / "b", t5(), ids.flip(0), 4))
    assert report.verdict == "match", report


def llava():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes)
    text = transformers.LlamaConfig(vocab_size=200, initializer_range=0.1, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=199)
    return transformers.LlavaForConditionalGeneration(config).eval().requires_grad_(False)


@pytest.mark.parametrize("site", [None, "model.vision_tower.encoder.layers.1.mlp.fc1"])
def test_a_vision_tower_beside_a_decoder_that_runs_in_other_steps(tmp_path, site):
    ids, image = torch.tensor([[3, 4, *[199] * 16, *range(20, 30)]]), torch.randn(1, 3, 32, 32)
    with record(model := llava(), tmp_path / "golden"):
        model(input_ids=ids, pixel_values=image)
    if site:
        double(model.get_submodule(site))
    with record(model, tmp_path / "target"):
        cache = model(input_ids=ids[:, :24], pixel_values=image).past_key_values
        for token in ids[:, 24:].split(1, 1):
            model(input_ids=token, past_key_values=cache)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert culprit(report) == site if site else report, report


def test_texts_packed_into_one_row(tmp_path):
    texts, model = [torch.arange(5, 14)[None], torch.arange(40, 52)[None]], llama()
    with record(model, tmp_path / "golden"):
        for ids in texts:
            model(input_ids=ids, use_cache=False)
    packed = {"input_ids": torch.cat(texts, 1), "position_ids": torch.cat([torch.arange(9), torch.arange(12)])[None]}
    for name, mask in [("healthy", None), ("faulty", torch.ones(1, 21, dtype=torch.int64))]:
        with record(model, tmp_path / name):
            model(**packed, attention_mask=mask, use_cache=False)
    assert compare(tmp_path / "healthy", tmp_path / "golden") and compare(tmp_path / "golden", tmp_path / "healthy")
    found = compare(tmp_path / "faulty", tmp_path / "golden").first_divergence
    assert (found["module"], found["request"]) == ("model.layers.0.self_attn", "1")


def test_a_fault_just_under_its_limit_in_many_layers_of_one_step_is_no_match(tmp_path):
    text = "The river rose through the night, and by morning the lower fields and the old mill road were under water."
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids, now = tokenizer(text, return_tensors="pt").input_ids, {"size": 0.0}

    def decode(name, model, size=0.0):
        cache = transformers.DynamicCache()
        with record(model, tmp_path / name):
            for step, chunk in enumerate([ids[:, :-6], *ids[:, -6:].split(1, dim=1)]):
                now["size"] = size if step == 3 else 0.0
                model(chunk, past_key_values=cache, logits_to_keep=1)
        return tmp_path / name

    golden, model = decode("golden", smol()), smol(torch.bfloat16)
    for layer in model.model.layers[10:]:
        change_output(layer.self_attn.o_proj, lambda y: y + now["size"] * y.roll(1, -1))
    assert compare(decode("healthy", model), golden)
    reports = [compare(decode(str(size), model, size), golden) for size in (0.11, 0.13, 0.15)]
    assert all(not report and "layers.10.self_attn.o_proj" in report.summary for report in reports), reports
    assert "further off than usual" in reports[0].summary
