"""The variables and the engine's options that a dump holds, and which of them a comparison shows."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from precision_probe import compare, record
from toy_engine import llama
from toys import IDS, Stack, change_output, run, tiny_llama

from devicelab import paged_worker


def differences(target, golden):
    listed = compare(target, golden).to_dict()["differing_settings"]
    return {setting["name"]: (setting["target"], setting["golden"]) for setting in listed}


def test_only_known_variables_are_stored_and_each_is_compared(tmp_path, monkeypatch):
    monkeypatch.setenv("HCCL_ALGO", "level0:NA; level1:ring")
    monkeypatch.delenv("HCCL_DETERMINISTIC", raising=False)
    golden = run(Stack(), tmp_path / "golden")
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    monkeypatch.setenv("HCCL_ALGO", "level0:NA; level1:NHR")
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    target = run(Stack(), tmp_path / "target")
    assert differences(target, golden) == {
        "HCCL_ALGO": ("level0:NA;level1:NHR", "level0:NA;level1:ring"),
        "HCCL_DETERMINISTIC": ("true", None),
    }
    assert "hunter2" not in Path(target, "rank0/manifest.json").read_text()


def test_an_engines_options_are_compared_where_both_runs_have_them(tmp_path, monkeypatch):
    start = paged_worker.Worker.__init__

    def served(name, **configs):
        def with_configs(worker, *arguments):
            start(worker, *arguments)
            vars(worker.vllm_config).update(configs)

        monkeypatch.setattr(paged_worker.Worker, "__init__", with_configs)
        with paged_worker.server(tmp_path / name) as server:
            server.serve([[1, 2, 3]], 2)
        return tmp_path / name

    ngram = SimpleNamespace(method="ngram", num_speculative_tokens=3)
    target = served("target", speculative_config=ngram, cache_config=SimpleNamespace(enable_prefix_caching=True))
    assert differences(target, served("golden", speculative_config=None)) == {
        "engine.speculation": ("ngram with 3 drafts", "off")
    }


def checkpoint(folder, **config):
    """A tiny Llama whose tokens are ` w0`, ` w1` and so on."""
    model = tiny_llama()
    model.config.update({"hf_token": "hunter2", **config})
    model.save_pretrained(folder)
    vocabulary = {f"▁w{token}": token for token in range(100)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    (folder / "chat_template.jinja").write_text(folder.name)
    return type(model).from_pretrained(folder)


def test_the_config_and_the_chat_template_are_compared(tmp_path):
    golden = run(checkpoint(tmp_path / "a"), tmp_path / "golden")
    target = run(checkpoint(tmp_path / "b", rms_norm_eps=0.01), tmp_path / "target")
    found = differences(target, golden)
    assert found.keys() == {"config.rms_norm_eps", "chat_template"} and found["config.rms_norm_eps"][0] == "0.01"
    assert "hunter2" not in probe_shows(target) and "config" in probe_shows(target)


def probe_shows(dump):
    return subprocess.run(
        [sys.executable, "-m", "precision_probe", "show", dump], capture_output=True, text=True
    ).stdout


def test_tokens_are_words_only_with_the_very_tokenizer_and_never_when_redacted(tmp_path):
    model = checkpoint(tmp_path / "model")
    golden = run(model, tmp_path / "golden", torch.tensor([[5, 6, 7]]))
    target = run(model, tmp_path / "target", torch.tensor([[5, 9, 7]]))
    said = 'The target\'s prompt reads " w5 w9 w7", and the golden run\'s " w5 w6 w7".'
    assert said in compare(target, golden).to_dict()["notes"]
    assert "w9" not in str(compare(target, golden, redact=True).to_dict())
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"w9": 9}}}))
    assert "w9" not in str(compare(target, golden).to_dict())


def test_a_fork_is_told_in_words(tmp_path):
    model = checkpoint(tmp_path / "model")
    for name, banned in (("golden", []), ("target", range(50))):
        with record(model, tmp_path / name):
            model.generate(IDS[:1] + 3, max_new_tokens=4, suppress_tokens=list(banned) or list(range(50, 100)))
    fork = compare(tmp_path / "target", tmp_path / "golden").to_dict()["forks"][0]
    assert fork["words"] == [f" w{token}" for token in fork["tokens"]]


def test_a_module_that_layers_share_is_named_in_the_layer_that_called_it(tmp_path):
    model = Stack()
    for layer in model.layers:
        layer.act = model.layers[0].act
    golden, calls = run(model, tmp_path / "golden"), itertools.count()
    change_output(model.layers[0].act, lambda result: result * (2 if next(calls) == 2 else 1))
    report = compare(run(model, tmp_path / "target"), golden).to_dict()
    place = report["first_divergence"]
    assert place["module"] == place["golden_module"] == "layers.2.act" and "layers.2.act (GELU)" in report["summary"]
    assert report["next_steps"][0]["module"] == "layers.0.act"


def test_a_shared_module_has_that_layer_in_a_golden_run_of_other_batches_too(tmp_path):
    model = llama()
    for layer in model.model.layers:
        layer.mlp.act_fn = model.model.layers[0].mlp.act_fn
    golden, calls = run(model, tmp_path / "golden", *IDS.split(1)), itertools.count()
    change_output(model.model.layers[0].mlp.act_fn, lambda result: result * (2 if next(calls) == 2 else 1))
    report = compare(run(model, tmp_path / "target", IDS), golden).to_dict()
    place = report["first_divergence"]
    assert place["module"] == place["golden_module"] == "model.layers.2.mlp.act_fn"
    assert [step["module"] for step in report["next_steps"] if step["action"] == "record"] == ["model.layers.2"] * 2
