import pytest
import torch
from precision_probe import PrecisionDebugger
from toys import Function, Stack, run


def traced(probe, path, value, program, **options):
    debugger = PrecisionDebugger(dump_path=path, **{"task": "tensor", **options})
    debugger.start()
    debugger.save(program(), "result")
    debugger.close()
    return probe("trace", path, value)


@pytest.mark.parametrize("value", ["-1082130432", "0xBF800000"])
def test_the_walk_goes_through_casts_copies_and_views(tmp_path, probe, value):
    def program():
        decoy = torch.full((4,), -1.0)
        source = torch.tensor([2.0, 3.0]) - 4
        ids = torch.cat([torch.zeros(3), source.half().float()]).view(torch.int32)
        return ids.flip(0).long().tolist(), decoy.sum()

    ran = traced(probe, tmp_path / "dump", value, program)
    ops = ["sub", "half", "float", "cat", "view", "flip", "long", "tolist", "result"]
    assert [hop["op"].split(".")[-1] for hop in ran.json["path"]] == ops
    assert (ran.status, ran.json["origin"]["op"]) == (0, "Tensor.sub")
    assert [hop["op"] for hop in ran.json["path"] if hop["reinterpreted"]] == ["Tensor.view"]
    assert [(hop["op"], hop["evidence"]) for hop in ran.json["candidates"]] == [("Torch.full", "equal_bits")]
    assert {"dtype": "float32", "value": -1.0} in ran.json["readings"]
    assert {"dtype": "bfloat16", "value": [0.0, -1.0]} in ran.json["readings"]


def test_memory_that_empty_hands_out_again_leads_to_its_last_writer(tmp_path, probe):
    def program():
        # The allocator may prefer holes that earlier tests have left, so those are filled and held.
        held = []
        for _ in range(1000):
            freed = [torch.full((100,), 0.7) for _ in range(50)]
            holes = [tensor.data_ptr() for tensor in freed[::2]]
            del freed[::2]
            reused = [torch.empty(100, dtype=torch.int32) for _ in range(25)]
            held += freed + reused
            for ids in reused:
                if ids.data_ptr() in holes and ids[50] == 1060320051:
                    return ids
        pytest.fail("the allocator never handed out the same memory")

    ran = traced(probe, tmp_path / "dump", "1060320051", program)
    assert [hop["op"] for hop in ran.json["path"]][:2] == ["Torch.full", "Torch.empty"]
    assert ran.json["path"][1]["evidence"] == "same_memory"


def test_halves_written_by_different_ops_lead_to_the_last(tmp_path, probe):
    def program():
        halves = torch.zeros(4, dtype=torch.bfloat16)
        halves[1::2].fill_(-1.0)
        return halves.view(torch.int32)

    assert traced(probe, tmp_path / "dump", "-1082130432", program).json["origin"]["op"] == "Tensor.fill_"


def test_memory_that_lay_untouched_for_many_steps_leads_to_its_last_writer(tmp_path, probe):
    buffer, other, fills = torch.zeros(4), torch.zeros(4), {3: -1.0, 7: 2.0, 12: -1.0}
    debugger = PrecisionDebugger(dump_path=tmp_path / "dump", task="tensor")
    for step in range(40):
        debugger.start()
        (buffer if step in fills else other).fill_(fills.get(step, 5.0))
        debugger.stop()
        debugger.step()
    debugger.save(buffer.view(torch.int32), "ids")
    debugger.close()
    origin = probe("trace", "dump", "-1082130432", "--step", "40").json["origin"]
    assert (origin["op"], origin["step"]) == ("Tensor.fill_", 12)


def test_a_value_from_outside_has_no_origin_and_a_pattern_is_named(tmp_path, probe):
    given = torch.tensor([0xDEADBEEF])
    ran = probe("trace", run(Function(torch.clone), tmp_path / "dump", given, level="mix"), "0xDEADBEEF")
    assert (ran.status, ran.json["origin"]) == (0, None)
    assert "nothing that was recorded wrote it" in ran.out and "well-known pattern" in ran.out


@pytest.mark.parametrize("value", ["-1.25", "nan", "-inf", "123456789"])
def test_a_value_that_is_not_there_exits_1_and_says_what_to_record(tmp_path, probe, value):
    ran = probe("trace", run(Stack(), tmp_path / "dump", task="statistics"), value)
    assert (ran.status, ran.json["origin"], ran.json["path"]) == (1, None, [])
    assert 'record with task="tensor", level="mix"' in ran.out


def test_a_word_that_is_no_value_is_refused(probe):
    ran = probe("trace", "dump", "minus-one")
    assert ran.status == 2 and "expected a number" in ran.err
