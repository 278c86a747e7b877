import inspect
import json
import re
import sys
from pathlib import Path

import pytest
from precision_probe import ConfigError, PrecisionDebugger, open_dump
from precision_probe._recording.config import OPTIONS, Config, load
from precision_probe._recording.debugger import POSITIONAL_OPTIONS
from toys import IDS, Stack, run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_and_arguments_win(tmp_path, encoding):
    options = {"task": "statistics", "level": "l0", "dump_path": str(tmp_path / "转储 1"), "step": ["1-2"]}
    text = json.dumps(options, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    model, debugger = Stack(), PrecisionDebugger(config_path=tmp_path / "config.json", task="tensor")
    for _ in range(4):
        debugger.start(model)
        model(IDS)
        debugger.step()
    debugger.close()
    dump = open_dump(tmp_path / "转储 1")
    assert dump.steps == [1, 2]
    assert dump.tensor("head").numpy().shape == (2, 12, 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"dump_pth": "x"}', "unknown key 'dump_pth'; did you mean 'dump_path'"),
        ('{"task": "tensors"}', "did you mean 'tensor'"),
        ('{"step": ["6-4"]}', "rising ranges"),
        ('{"rank": [-1]}', "numbers from 0"),
        ('{"queue_bytes": 10}', "at least"),
        ('{"task": "tensor", "task": "statistics"}', "given twice"),
        ('{"task": "tensor"\n"level": "L0"}', "line 2"),
        ("[]", "expected an object"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=f"config.json: .*{message}"):
        PrecisionDebugger(tmp_path / "config.json")


def test_a_misspelt_argument_and_a_missing_model_are_errors(tmp_path):
    with pytest.raises(ConfigError, match="did you mean 'modules'"):
        PrecisionDebugger(module=["mlp"])
    with pytest.raises(TypeError, match="needs the model"):
        PrecisionDebugger(level="L0", dump_path=tmp_path).start()


def test_the_docs_list_every_option():
    page = (Path(__file__).parents[3] / "docs/recording.md").read_text()
    table = page.partition("## Options")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(OPTIONS)


def test_the_debugger_names_only_options():
    assert list(inspect.signature(PrecisionDebugger).parameters) == ["config_path", *POSITIONAL_OPTIONS, "options"]
    assert set(POSITIONAL_OPTIONS) <= set(OPTIONS)


def test_each_flag_of_probe_run_sets_its_option(tmp_path, probe):
    other = run(Stack(), tmp_path / "other")
    values = {"task": "statistics", "level": "mix", "on_full": "block", "request": "7", "modules": "head"}
    values |= {"step": "4-6", "rank": 2, "keep_last": 3, "follow": other}
    values |= {"max_bytes": 1 << 20, "queue_bytes": 2 << 20, "arena_bytes": 3 << 20}
    switches = ["watch", "layers_only", "synchronous", "keep_weights", "kv_cache", "backward", "skip_compiled"]
    conflicting = ["inside_fusions", "replay", "golden", "rows"]
    of_the_launcher = ["dump_path", "config", "off", "if_exists", "as_msprobe", "help"]
    flags = re.findall(r"^ +(?:-\w, )?--([\w-]+)", probe("run", "--help").out, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in flags} == {*values, *switches, *conflicting, *of_the_launcher}

    show = [sys.executable, "-c", "from precision_probe._engines import load_config; print(load_config())"]
    others = [
        {"inside_fusions": True, "replay": other},
        {"golden": other, "task": "statistics", "level": "mix", "rows": "some"},
    ]
    for given in (values | dict.fromkeys(switches, True), *others):
        words = [f"--{name.replace('_', '-')}" + ("" if it is True else f"={it}") for name, it in given.items()]
        expected = load(None, {**given, "dump_path": tmp_path / "dump", "dump_enable": False})
        assert all(getattr(expected, name) != getattr(Config(), name) for name in given if name != "task")
        assert probe("run", "--dump-path", "dump", "--off", *words, "--", *show).out == f"{expected}\n"


def test_each_choice_of_probe_run_is_one_of_its_option(probe):
    described = re.split(r"^ +--", probe("run", "--help").out, flags=re.MULTILINE)
    found = [re.match(r"([\w-]+).*\[possible\s+values:\s+(.*?)\]", flag, re.DOTALL) for flag in described]
    choices = {it[1].replace("-", "_"): re.split(r",\s+", it[2]) for it in found if it}
    assert set(choices) == {"task", "level", "on_full", "if_exists", "rows"}
    for name, listed in choices.items():
        assert list(map(OPTIONS[name], listed)) == listed
