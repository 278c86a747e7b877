"""The variables and the engine's options that a dump holds, and which of them a comparison shows."""

from pathlib import Path
from types import SimpleNamespace

from precision_probe import compare
from toys import Stack, run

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
