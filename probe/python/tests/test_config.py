import json

import pytest
from precision_probe import ConfigError, PrecisionDebugger, open_dump
from toys import IDS, Stack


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
