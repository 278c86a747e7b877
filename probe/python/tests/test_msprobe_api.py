"""msprobe's config.json and its debugger's calls."""

import json
import types

import pytest
import torch
from precision_probe import PrecisionDebugger, compare, open_dump, seed_all
from toys import IDS, Stack


@pytest.fixture
def configured(tmp_path):
    """Records one step under a config whose task section holds these keys."""

    def record(level="L0", task="statistics", model=None, **section):
        config = {
            "task": task,
            "dump_path": str(tmp_path / "dump"),
            "level": level,
            "rank": [],
            "step": [],
            task: section,
        }
        (tmp_path / "config.json").write_text(json.dumps({**config, "async_dump": False}))
        debugger, model = PrecisionDebugger(tmp_path / "config.json"), model or Stack()
        debugger.start(model)
        model(IDS)
        debugger.close()
        return debugger.dump_path

    return record


def ops(path):
    return list(dict.fromkeys(entry.op for entry in open_dump(path).entries()))


def test_list_takes_parts_of_msprobes_names(configured):
    assert ops(configured(list=["layers.1.up", "Embedding"], summary_mode="md5")) == ["embed", "layers.1.up"]
    assert ops(configured("mix", list=["layers.2.act"])) == ["layers.2.act", "Functional.gelu"]
    entries = open_dump(configured("L1", list=["Tensor.__mul__.2."])).entries("Tensor.*")
    assert {(entry.op, entry.call) for entry in entries} == {("Tensor.mul", 0)}


def test_scope_runs_from_one_op_to_another(configured):
    scope = ["Module.layers.0.down.Linear.forward.0", "Module.layers.1.up.Linear.forward.0"]
    assert ops(configured(scope=scope)) == ["layers.0.down", "layers.1", "layers.1.norm", "layers.1.up"]


def test_tensor_list_keeps_the_elements_of_some(configured):
    dump = open_dump(configured(tensor_list=["head"]))
    assert dump.tensor("head").numpy().shape == (2, 12, 100)
    with pytest.raises(LookupError):
        dump.tensor("layers.0.up").numpy()


@pytest.mark.parametrize("side", ["input", "output"])
def test_data_mode_keeps_one_side_which_still_compares(configured, side):
    paths = [
        configured(model=Stack(dtype, 12), data_mode=["forward", side]) for dtype in (torch.bfloat16, torch.float32)
    ]
    assert {entry.slot.startswith("output") for entry in open_dump(paths[0]).entries()} == {side == "output"}
    assert compare(*paths)


def test_keys_without_effect_are_named_once(configured, capsys):
    configured(bench_path="old", diff_nums=1)
    assert capsys.readouterr().err.count("these have no effect: bench_path, diff_nums") == 1


def test_calls_on_the_class_with_a_token_range_a_rank_and_a_first_step(tmp_path):
    model = Stack()
    PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path)
    PrecisionDebugger.set_init_step(40)
    PrecisionDebugger.start(model, [1, 2], 3)
    for shift in range(5):
        model(IDS + shift)
    PrecisionDebugger.stop()
    PrecisionDebugger.step()
    PrecisionDebugger.close()
    dump = open_dump(tmp_path)
    assert (dump.steps, dump.ranks) == ([40], [3])
    assert [entry.value.numpy()[0, 0] for entry in dump.entries("embed") if entry.slot == "input.0"] == [1, 2]


def test_a_step_that_is_not_dumped_is_taken_back(tmp_path):
    model, debugger = Stack(), PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path)
    for shift, is_real in enumerate([False, True, False]):
        debugger.start(model)
        model(IDS + shift)
        debugger.stop()
        debugger.step(dump=is_real)
    debugger.close()
    dump = open_dump(tmp_path)
    assert dump.steps == [0] and [entry.value.numpy()[0, 0] for entry in dump.entries("embed")][:1] == [1]
    assert len(dump.entries("embed")) == 2


def test_a_custom_api_is_recorded_until_it_is_restored(tmp_path):
    kernels, debugger = types.ModuleType("kernels"), PrecisionDebugger(task="tensor", dump_path=tmp_path)
    kernels.triple = original = lambda x: 3 * x
    debugger.register_custom_api(kernels, "triple", "Mine")
    debugger.start()
    kernels.triple(torch.ones(2))
    debugger.close()
    assert kernels.triple is original
    assert open_dump(tmp_path).tensor("Mine.triple").numpy().tolist() == [3, 3]


def test_seed_all_repeats_a_run():
    def draw():
        import random

        import numpy

        seed_all(7)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    assert draw() == draw()
