"""Gradients: recorded without changing them, and judged as values are."""

import pytest
import torch
from precision_probe import PrecisionDebugger, check, compare, open_dump, record
from toys import IDS, change_output, python, tiny_llama

SITE = "model.layers.1.mlp.act_fn"


def trainable(dtype=torch.float32, checkpointing=None, fault=None):
    model = tiny_llama(dtype, layers=3).requires_grad_().train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if fault:
        change_output(model.get_submodule(SITE), fault)
    return model


def doubling(out):
    return out + (out - out.detach())


def train(model):
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def recorded(model, path, **options):
    with record(model, path, **{"backward": True, **options}):
        train(model)
    return path


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "plain"])
def test_no_gradient_changes_and_a_wrong_one_is_named(tmp_path, checkpointing, task):
    model = trainable(torch.bfloat16, checkpointing)
    healthy = recorded(model, tmp_path / "healthy", task=task)
    unrecorded = train(trainable(torch.bfloat16, checkpointing))
    assert all(parameter.grad.equal(other) for parameter, other in zip(model.parameters(), unrecorded, strict=True))
    golden = recorded(trainable(), tmp_path / "golden")
    report = compare(healthy, golden)
    assert report and open_dump(healthy).steps == [0] and check(healthy), report
    faulty = recorded(trainable(torch.bfloat16, checkpointing, doubling), tmp_path / "faulty", task=task)
    found = compare(faulty, golden).first_divergence
    assert (found["module"], found["phase"], found["slot"]) == (SITE, "backward", "grad_input.0")


def test_a_parameters_gradient_is_the_one_that_torch_has(tmp_path):
    dump = open_dump(recorded(model := trainable(), tmp_path))
    recorded_gradient = dump.tensor("layers.2.mlp.up_proj", "grad_parameters.weight", call=1).torch()
    assert recorded_gradient.equal(model.model.layers[2].mlp.up_proj.weight.grad)


def test_a_loss_outside_the_model_and_an_op_in_place(tmp_path):
    for name, dtype in (("golden", torch.float32), ("target", torch.bfloat16)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(inplace=True), torch.nn.Linear(256, 64))
        with record(model.to(dtype), tmp_path / name, backward=True):
            model(torch.randn(40, 64).to(dtype)).float().square().mean().backward()
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report and open_dump(tmp_path / "target").tensor("1", "grad_input.0", call=1).shape == (40, 256), report


def test_check_finds_where_a_nan_gradient_is_born(tmp_path):
    finding = check(recorded(trainable(fault=lambda out: out + 0 * (0 * out).sqrt()), tmp_path)).findings[0]
    assert (finding["module"], finding["phase"], finding["kind"]) == (SITE, "backward", "non_finite")


@pytest.mark.parametrize("checkpointing", [None, "plain"])
def test_a_backward_pass_that_is_not_recorded_is_named(tmp_path, checkpointing):
    target = recorded(trainable(checkpointing=checkpointing, fault=doubling), tmp_path / "target", backward=False)
    for backward in (False, True):
        report = compare(target, recorded(trainable(), tmp_path / f"golden-{backward}", backward=backward))
        assert "backward pass was not recorded" in report.summary and open_dump(target).steps == [0], report


@pytest.mark.parametrize(
    ("data_mode", "slots"),
    [
        (["all"], {"input", "output", "grad_output", "grad_input", "grad_parameters"}),
        (["forward"], {"input", "output"}),
        (["backward", "output"], {"grad_input", "grad_parameters"}),
    ],
)
def test_msprobes_data_mode(tmp_path, data_mode, slots):
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path, data_mode=data_mode)
    debugger.start(model := trainable())
    train(model)
    debugger.close()
    entries = open_dump(tmp_path).entries("layers.0.mlp.up_proj")
    assert {entry.slot.partition(".")[0] for entry in entries if entry.value is not None} == slots


DDP = """
    import os, torch, torch.multiprocessing
    from test_backward import IDS, record, trainable

    def summed(_state, bucket):
        return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda it: it.value()[0])

    def work(rank):
        torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
        for name, dtype in (("golden", torch.float32), ("healthy", torch.bfloat16), ("faulty", torch.bfloat16)):
            model = torch.nn.parallel.DistributedDataParallel(trainable(dtype))
            if name == "faulty":
                model.register_comm_hook(None, summed)
            os.environ["PROBE_RUN_ID"] = name
            with record(model, name, backward=True):
                model(input_ids=IDS + 30 * rank, labels=IDS + 30 * rank, use_cache=False).loss.backward()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_gradients_that_ranks_sum_and_do_not_average(tmp_path):
    done = python(DDP, tmp_path)
    assert done.returncode == 0, done.stderr
    report = compare(tmp_path / "healthy", tmp_path / "golden")
    assert report and report.to_dict()["coverage"]["ranks"] == 2, report
    found = compare(tmp_path / "faulty", tmp_path / "golden").first_divergence
    assert found["op"].endswith(".parameters_grad") and found["phase"] == "backward"
