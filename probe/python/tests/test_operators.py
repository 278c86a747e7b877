import inspect

import pytest
import torch
from precision_probe import PrecisionDebugger, compare, open_dump, record
from torch import nn
from toys import IDS, Function, Stack, change_output, run, tiny_llama


@torch.library.custom_op("toys::double_into", mutates_args=["target"])
def double_into(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(2 * source)


def ops_of(path):
    return list(dict.fromkeys(entry.op for entry in open_dump(path).entries()))


@pytest.mark.parametrize("level", ["L1", "mix"])
@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad])
def test_results_are_bit_identical_with_operators_recorded(tmp_path, level, context):
    fused = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, batch_first=True), 2).eval()
    llama, x = tiny_llama(torch.bfloat16, "sdpa"), torch.randn(2, 9, 64)
    with context():
        plain = llama(IDS).logits, fused(x)
        with record([llama, fused], tmp_path, level=level):
            recorded = llama(IDS).logits, fused(x)
    assert all(map(torch.equal, plain, recorded))
    assert "Functional.scaled_dot_product_attention" in ops_of(tmp_path)
    assert torch._C._len_torch_function_stack() == 0


def test_in_place_out_views_copies_and_custom_ops_need_no_model(tmp_path, probe):
    x, y = torch.ones(4), torch.zeros(4)
    debugger = PrecisionDebugger(task="tensor", dump_path=tmp_path / "dump")
    debugger.start()
    x.add_(1)
    line = inspect.currentframe().f_lineno - 1
    torch.mul(x, 3, out=y)
    y.view(2, 2)[0] = 5
    double_into(y.clone(), x)
    assert x.shape == x.size() and x.is_contiguous()
    debugger.close()
    names = ["Tensor.add_", "Torch.mul", "Tensor.view", "Tensor.__setitem__", "Tensor.clone", "toys.double_into"]
    assert ops_of(tmp_path / "dump") == names
    dump = open_dump(tmp_path / "dump")
    assert [dump.tensor("add_", slot).numpy()[0] for slot in ("input.0", "output.0")] == [1, 2]
    assert dump.tensor("__setitem__", "written.0").numpy().tolist() == [[5, 5], [6, 6]]
    assert dump.tensor("double_into", "written.1").numpy().tolist() == [10, 10, 12, 12]
    assert f"test_operators.py:{line}" in probe("show", "dump", "add_").out


def test_a_filter_zooms_into_one_module_and_weights_are_not_copied(tmp_path):
    dump = run(Stack(), tmp_path, level="mix", modules="layers.2.up")
    assert ops_of(dump) == ["layers.2.up", "Functional.linear"]
    assert (open_dump(dump).tensor("linear", "input.1").shape, open_dump(dump).gaps) == ((128, 64), 0)
    with pytest.raises(LookupError):
        open_dump(dump).tensor("linear", "input.1").numpy()


def test_recorders_do_not_record_each_other_and_leave_other_modes_alone(tmp_path):
    model = Stack()
    alone = run(model, tmp_path / "alone", level="mix")
    with record(model, tmp_path / "a", level="mix"), record(model, tmp_path / "b", level="L1"):
        run(model, tmp_path / "c")
    assert [op for op in ops_of(tmp_path / "a") if op != "Tensor.add"] == [
        op for op in ops_of(alone) if op != "Tensor.add"
    ]

    debugger = PrecisionDebugger(dump_path=tmp_path / "d")
    debugger.start()
    with torch.device("meta"):
        debugger.close()
        assert torch.empty(1).is_meta
    assert torch._C._len_torch_function_stack() == 0


def test_a_compiled_function_still_compiles_whole(tmp_path):
    model = Stack()
    with record(model, tmp_path, level="mix"):
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(IDS), model(IDS))


def split_products(model):
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        w, b = linear.weight, linear.bias
        linear.forward = lambda x, w=w, b=b: x[..., :32] @ w[:, :32].T + (x[..., 32:] @ w[:, 32:].T + b)
    return model


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_ops_that_are_decomposed_differently_match_and_a_fault_is_still_found(tmp_path, level):
    golden = run(Stack(), tmp_path / "golden", level=level)
    model = Stack(torch.bfloat16)
    split_products(model.layers[1])
    report = compare(run(model, tmp_path / "healthy", level=level), golden)
    assert report, report
    change_output(model.layers[2].act, lambda y: y * 1.5)
    found = compare(run(model, tmp_path / "faulty", level=level), golden).first_divergence
    # At L1 the error shows only as it reaches the next op that both sides have.
    assert found["module"] == ("layers.2.act" if level == "mix" else "layers.2")


def test_the_verdicts_zoom_settings_lead_to_the_operator(tmp_path):
    faulty = Stack()
    faulty.layers[2].norm.eps = 0.1
    report = compare(run(faulty, tmp_path / "target"), run(Stack(), tmp_path / "golden"))
    assert "both runs with `probe run --level mix --modules layers.2.norm --step 0 -- COMMAND`" in str(report)
    settings = {"level": "mix", "modules": ["layers.2.norm"], "step": [0]}
    zoomed = compare(run(faulty, tmp_path / "t2", **settings), run(Stack(), tmp_path / "g2", **settings))
    found = zoomed.first_divergence
    assert (found["module"], found["op"], found["kind"]) == ("layers.2.norm", "Functional.layer_norm", "scalar")


def test_uninitialised_memory_is_no_difference(tmp_path):
    def fill(x):
        buffer = torch.empty(2, 4096)
        buffer[0] = x
        return buffer[0] * 2

    for name in "ab":
        torch.randn(2, 4096)
        run(Function(fill), tmp_path / name, torch.ones(4096), level="mix")
    assert compare(tmp_path / "a", tmp_path / "b")


def decode_one_token(model, path, damage=None, **options):
    """After a prompt of 200 tokens, which is not recorded."""
    with torch.no_grad():
        cache = model(torch.arange(200)[None] % 97).past_key_values
        if damage:
            damage(cache.layers[1].keys)
        with record(model, path, **{"level": "L1", "task": "statistics", **options}):
            model(torch.tensor([[5]]), past_key_values=cache)
    return path


@pytest.mark.parametrize("golden_options", [{}, {"task": "tensor"}, {"modules": ["*"]}])
def test_the_folded_sketch_of_a_cache_still_shows_one_wrong_key(tmp_path, golden_options):
    golden = decode_one_token(tiny_llama(), tmp_path / "golden", **golden_options)
    healthy = compare(decode_one_token(tiny_llama(torch.bfloat16), tmp_path / "healthy"), golden)
    assert healthy.verdict == "match"
    assert healthy.to_dict()["coverage"]["not_comparable"] == 0
    target = decode_one_token(tiny_llama(), tmp_path / "target", lambda keys: keys[0, 1, 150].zero_())
    assert compare(target, golden).first_divergence["module"] == "model.layers.1.self_attn"


def test_sketches_of_heads_are_folded_unless_a_filter_zooms_in(tmp_path):
    def size(name, **options):
        return (decode_one_token(tiny_llama(), tmp_path / name, **options) / "rank0/data-00000.bin").stat().st_size

    assert size("folded") < size("zoomed", modules=["*"]) / 4
