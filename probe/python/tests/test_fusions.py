"""A compiler applies the same fusions with and without recording."""

import contextlib

import pytest
import torch
from precision_probe import compare, record
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import pattern_matcher

LAYERS = 3


@torch.library.custom_op("fusions::reduce", mutates_args=())
def reduce(x: Tensor) -> Tensor:
    ran.append("reduce")
    return x * 2


@torch.library.custom_op("fusions::norm", mutates_args=())
def norm(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:])


@torch.library.custom_op("fusions::both", mutates_args=())
def both(x: Tensor, gain: float) -> Tensor:
    ran.append("both")
    return gain * nn.functional.rms_norm(x * 2, x.shape[-1:])


ran = []
for op in (reduce, norm, both):
    op.register_fake(lambda x, *_: torch.empty_like(x))


class Reduced(nn.Linear):
    def forward(self, x):
        return reduce(super().forward(x))


class Norm(nn.Module):
    def forward(self, x):
        return norm(x)


def stack(dtype):
    """The sum at the end of each layer is fused with the norm at the start of the next, as in vLLM."""
    torch.manual_seed(0)
    layers = [nn.Sequential(Norm(), nn.Linear(64, 64), Reduced(64, 64)) for _ in range(LAYERS)]
    return nn.Sequential(*layers, Norm()).to(dtype).requires_grad_(False)


def compiled(compiler, dtype, gain):
    torch.compiler.reset()
    patterns = pattern_matcher.PatternMatcherPass()
    # Older versions refuse a pattern that any pass has had.
    getattr(pattern_matcher, "_seen_patterns", set()).clear()
    pattern_matcher.register_replacement(
        lambda x: norm(reduce(x)),
        lambda x: both(x, gain),
        [torch.empty(16, 64, dtype=dtype)],
        pattern_matcher.fwd_only,
        patterns,
    )
    if compiler == "inductor":
        return torch.compile(stack(dtype), options={"post_grad_custom_post_pass": patterns.apply}, fullgraph=True)
    return torch.compile(stack(dtype), backend=applying(patterns), fullgraph=True)


def applying(patterns):
    def fuse(graph, _inputs):
        patterns.apply(graph.graph)
        graph.recompile()
        return graph.forward

    return aot_autograd(fw_compiler=fuse)


@pytest.mark.parametrize(("compiler", "dtype"), [("own", torch.float32), ("inductor", torch.bfloat16)])
def test_the_same_kernels_run_and_a_wrong_one_is_named(tmp_path, compiler, dtype):
    x = torch.randn(16, 64).bfloat16()
    with record(eager := stack(torch.float32), tmp_path / "golden"):
        eager(x.float())
    for name, gain in ((None, 1.0), ("healthy", 1.0), ("faulty", 1.3)):
        model = compiled(compiler, dtype, gain)
        ran.clear()
        with record(model, tmp_path / name) if name else contextlib.nullcontext():
            model(x.to(dtype))
        assert ran == ["both"] * LAYERS
    report = compare(tmp_path / "healthy", tmp_path / "golden")
    assert report, report
    report = compare(tmp_path / "faulty", tmp_path / "golden")
    assert (report.first_divergence["module"], report.first_divergence["op"]) == ("1", "1.0"), report


def test_a_pattern_may_erase_a_recorded_value_by_itself(tmp_path):
    patterns, ops = pattern_matcher.PatternMatcherPass(), torch.ops.fusions
    inner = pattern_matcher.CallFunction(ops.reduce.default, pattern_matcher.Arg())

    @pattern_matcher.register_graph_pattern(pattern_matcher.CallFunction(ops.norm.default, inner), pass_dict=patterns)
    def fuse(match, x):
        outer = match.output_node()
        swallowed, outer.target, outer.args = outer.args[0], ops.both.default, (x, 1.0)
        match.graph.erase_node(swallowed)

    torch.compiler.reset()
    ran.clear()
    with record(model := torch.compile(stack(torch.float32), backend=applying(patterns)), tmp_path):
        model(torch.randn(16, 64))
    assert ran == ["both"] * LAYERS


def test_seeing_inside_fusions_turns_them_off_and_the_verdict_says_so(tmp_path):
    x = torch.randn(16, 64)
    with record(eager := stack(torch.float32), tmp_path / "golden"):
        eager(x)
    model = compiled("own", torch.float32, 1.3)
    ran.clear()
    with record(model, tmp_path / "target", inside_fusions=True):
        model(x)
    assert ran == ["reduce"] * LAYERS
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report.verdict == "inconclusive" and "fused kernels did not run" in report.summary
