"""Weights that change during a run: by an optimiser, a load or a sync."""

import copy

import pytest
import torch
from precision_probe import PrecisionDebugger, compare, record
from toy_engine import Engine, Group, llama, serve

IDS = torch.randint(1, 200, (1, 12), generator=torch.Generator().manual_seed(0))


def trained(steps=1):
    model, noise = llama(), torch.Generator().manual_seed(steps)
    for weight in model.model.layers.parameters():
        weight.add_(0.002 * torch.randn(weight.shape, generator=noise))
    return model


def rollouts(path, syncs, dtype=torch.float32):
    """Each sync comes after two passes."""
    model = llama(dtype)
    with record(model, path):
        for sync in [*syncs, lambda _: None]:
            model(IDS)
            model(IDS + 0)
            sync(model)
    return path


def loading(steps):
    return lambda model: model.load_state_dict(trained(steps).state_dict())


def copying(model):
    for weight, new in zip(model.parameters(), trained().parameters(), strict=True):
        weight.copy_(new)


def nothing(_model):
    pass


@pytest.mark.parametrize("sync", [loading(1), copying])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sync_that_both_runs_make_is_a_match(tmp_path, sync, dtype):
    assert compare(rollouts(tmp_path / "target", [sync], dtype), rollouts(tmp_path / "golden", [loading(1)]))


@pytest.mark.parametrize(
    ("syncs", "step", "words"),
    [
        ([nothing, nothing], 2, "before its step 2, and the target was not seen to change those that it began with"),
        ([lambda model: model.load_state_dict(llama().state_dict()), nothing], 2, "still has those that it began with"),
        ([loading(1), loading(1)], 4, "before its step 4, and the target still has those of its step 2"),
        ([loading(1), loading(3)], 4, "both runs changed them, the target before step 4"),
    ],
)
def test_a_sync_that_is_lost_or_wrong_is_named_with_its_step(tmp_path, syncs, step, words):
    report = compare(rollouts(tmp_path / "target", syncs), rollouts(tmp_path / "golden", [loading(1), loading(2)]))
    assert (report.first_divergence["kind"], report.first_divergence["step"]) == ("weight", step), report
    assert words in report.summary


def test_one_tensor_that_a_sync_leaves_out_is_named_although_no_result_shows_it(tmp_path):
    def partly(model):
        state = trained().state_dict()
        del state["model.layers.3.post_attention_layernorm.weight"]
        model.load_state_dict(state, strict=False)

    golden = rollouts(tmp_path / "golden", [loading(1)], torch.bfloat16)
    report = compare(rollouts(tmp_path / "target", [partly], torch.bfloat16), golden)
    assert report.first_divergence["module"] == "model.layers.3.post_attention_layernorm", report


def train(path, attention, *, marks_steps, skips=None):
    model = llama().requires_grad_()
    model.set_attn_implementation(attention)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    debugger = PrecisionDebugger(dump_path=path, task="tensor", level="L0")
    for step in range(4):
        debugger.start(model)
        with torch.enable_grad():
            model(IDS, labels=IDS).loss.backward()
        if marks_steps == "before":
            debugger.stop()
            debugger.step()
        if step != skips:
            optimiser.step()
        optimiser.zero_grad()
        if marks_steps == "after":
            debugger.stop()
            debugger.step()
    debugger.close()
    return path


@pytest.mark.parametrize("marks_steps", ["before", "after"])
def test_two_trainers_that_round_otherwise_match_and_a_skipped_step_is_named(tmp_path, marks_steps):
    golden = train(tmp_path / "golden", "eager", marks_steps="after")
    healthy = compare(train(tmp_path / "healthy", "sdpa", marks_steps=marks_steps), golden)
    assert healthy, healthy
    report = compare(train(tmp_path / "faulty", "sdpa", marks_steps=marks_steps, skips=1), golden)
    assert (report.first_divergence["kind"], report.first_divergence["step"]) == ("weight", 2), report


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("changed", "named"), [("self_attn.k_proj", "mixer.fused"), ("mlp.down_proj", "ffn.back"), (None, None)]
)
def test_a_trainers_weights_are_held_against_fused_and_sharded_ones(tmp_path, ranks, dtype, changed, named):
    trainer = llama()
    if changed:
        trainer.model.layers[2].get_submodule(changed).weight.add_(1e-5 if dtype is torch.float32 else 4e-3)
    (text,) = serve(tmp_path / "engine", IDS.tolist(), dtype=dtype, ranks=ranks, new=1)
    with record(trainer, tmp_path / "trainer"):
        trainer(torch.tensor([text[:-1]]))
    report = compare(tmp_path / "engine", tmp_path / "trainer")
    if named:
        assert (report.first_divergence["kind"], report.first_divergence["module"]) == (
            "weight",
            f"blocks.2.{named}",
        ), report
    else:
        assert report, report


def test_a_model_still_copies_and_a_flight_recorder_writes_no_updates(tmp_path):
    model = llama()
    with record(model, tmp_path / "dump", keep_last=2):
        for _ in range(20):
            copy.deepcopy(model)(IDS)
            model(IDS)
            copying(model)
    assert (tmp_path / "dump/rank0/index.bin").stat().st_size < 8000


def test_a_sync_that_no_hook_sees_is_a_doubt_and_no_fault(tmp_path):
    def through_data(model):
        for weight, new in zip(model.parameters(), trained().parameters(), strict=True):
            weight.data.copy_(new)

    report = compare(rollouts(tmp_path / "target", [through_data]), rollouts(tmp_path / "golden", [loading(1)]))
    assert (report.verdict, report.doubts[0]["kind"]) == ("inconclusive", "unseen_update"), report


def test_a_run_whose_recorder_did_not_follow_updates_still_matches(tmp_path):
    model = llama()
    with record(model, tmp_path / "target", keep_last=8) as recording:
        for sync in (nothing, loading(1), nothing, nothing):
            model(IDS)
            sync(model)
        recording.flush()
    assert compare(tmp_path / "target", rollouts(tmp_path / "golden", [loading(1)]))


def test_a_weight_that_only_one_run_has_may_change(tmp_path):
    def with_a_spare(path):
        model = llama()
        model.spare = torch.nn.Parameter(torch.ones(4), requires_grad=False)
        with record(model, path):
            for _ in range(2):
                model(IDS)
                model.spare.add_(1)
        return path

    assert compare(with_a_spare(tmp_path / "target"), rollouts(tmp_path / "golden", []))


def test_a_fused_weight_that_is_synced_wrongly_is_named_although_no_result_shows_it(tmp_path):
    """Many weights are synced alike, so the runs have not drifted apart as two trainers do."""
    engine, trainer = Engine(torch.bfloat16, Group(1), 0), llama(torch.bfloat16)
    ids = IDS[0].tolist()
    engine.batch.extend(tuple(ids[: end + 1]) for end in range(len(ids)))
    with record(engine, tmp_path / "engine"):
        for number, block in enumerate(engine.blocks):
            for product in (block.mixer.fused, block.mixer.out, block.ffn.both, block.ffn.back):
                product.weight.mul_(0.5 * (1.004 if (number, product) == (2, block.mixer.fused) else 1))
        engine(input_ids=IDS[0], positions=torch.arange(len(ids)))
    with record(trainer, tmp_path / "trainer"):
        for name, weight in trainer.model.layers.named_parameters():
            if "proj" in name:
                weight.mul_(0.5)
        trainer(IDS)
    first = compare(tmp_path / "engine", tmp_path / "trainer").first_divergence
    assert first and (first["kind"], first["module"]) == ("weight", "blocks.2.mixer.fused")
