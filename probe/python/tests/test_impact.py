"""How far the output moves, and the first bit that differs."""

import math

import pytest
import torch
from precision_probe import compare, record
from toys import IDS, Stack, change_output, run, tiny_llama


def sharpened(dtype=torch.float32):
    """A random model's logits are all but equal, which no trained one's are."""
    model = tiny_llama()
    model.lm_head.weight.mul_(30)
    return model.to(dtype)


def logprobs(model, path, **options):
    with record(model, path, **options):
        return model(input_ids=IDS).logits.double().log_softmax(-1)


@pytest.mark.parametrize("tasks", [("tensor", "tensor"), ("statistics", "tensor"), ("statistics", "statistics")])
def test_the_figures_agree_with_a_calculation_from_the_logits(tmp_path, tasks):
    target = logprobs(sharpened(torch.bfloat16), tmp_path / "target", task=tasks[0])
    golden = logprobs(sharpened(), tmp_path / "golden", task=tasks[1])
    kl = (golden.exp() * (golden - target)).sum(-1)
    report = compare(tmp_path / "target", tmp_path / "golden")
    impact, is_estimate = report.impact, "statistics" in tasks
    assert (impact["tokens"], impact["estimated"], "estimate" in repr(report)) == (24, is_estimate, is_estimate)
    assert impact["top1_agreement"] == (target.argmax(-1) == golden.argmax(-1)).double().mean().item()
    assert math.isclose(impact["kl_mean"], kl.mean(), rel_tol=0.05 if is_estimate else 1e-6)
    if not is_estimate:
        taken = (target - golden)[:, :-1].gather(-1, IDS[:, 1:, None])
        assert math.isclose(impact["logprob_difference_mean"], taken.abs().mean(), rel_tol=1e-5)
        assert [it["kl_max"] for it in impact["by_position"]] == pytest.approx(kl.max(0).values.tolist())


def test_exported_summaries_keep_the_estimate(tmp_path, probe):
    logprobs(sharpened(torch.bfloat16), tmp_path / "target")
    logprobs(sharpened(torch.bfloat16), tmp_path / "recorded", task="statistics")
    logprobs(sharpened(), tmp_path / "golden")
    assert probe("export", "target", "--format", "summaries", "-o", "small").status == 0
    assert probe("compare", "small", "golden").json["impact"] == probe("compare", "recorded", "golden").json["impact"]


def test_max_kl_is_a_gate(tmp_path, probe):
    logprobs(sharpened(torch.bfloat16), tmp_path / "target")
    logprobs(sharpened(), tmp_path / "golden")
    kl = probe("compare", "target", "golden").json["impact"]["kl_mean"]
    assert probe("compare", "target", "golden", "--max-kl", 2 * kl).status == 0
    over = probe("compare", "target", "golden", "--max-kl", kl / 2)
    assert (over.status, over.json["first_divergence"]["kind"]) == (1, "impact")
    run(torch.nn.LayerNorm(8), tmp_path / "norm", torch.rand(8))
    refused = probe("compare", "norm", "norm", "--max-kl", 1)
    assert refused.status == 2 and "needs logits" in refused.err


def test_embeddings_have_a_cosine(tmp_path):
    states = []
    for name, dtype in (("target", torch.bfloat16), ("golden", torch.float32)):
        with record(model := tiny_llama(dtype).model, tmp_path / name):
            states.append(model(input_ids=IDS).last_hidden_state.double())
    impact = compare(tmp_path / "target", tmp_path / "golden").impact
    assert 1 - impact["cosine_min"] == pytest.approx(1 - torch.cosine_similarity(*states, -1).min().item(), rel=1e-3)


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_one_last_bit_is_a_match_and_exact_names_it(tmp_path, task):
    def nudged(out):
        out[0, 0, 0] = out[0, 0, 0].nextafter(torch.tensor(9.0))
        return out

    change_output((model := Stack()).layers[2].up, nudged)
    target, golden = run(model, tmp_path / "target", task=task), run(Stack(), tmp_path / "golden", task=task)
    plain, exact = compare(target, golden), compare(target, golden, exact=True)
    assert plain and plain.first_difference["module"] == "layers.2.up"
    assert (exact.first_divergence["module"], exact.first_divergence["kind"]) == ("layers.2.up", "bits")
    again = compare(run(Stack(), tmp_path / "again", task=task), golden, exact=True)
    assert again and again.first_difference is None


class RowByRow(torch.nn.Module):
    """It has no sum, so nothing in it depends on the batch unless that is planted."""

    def __init__(self, depends_on_the_batch):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(100, 64)
        self.layers = torch.nn.Sequential(*(torch.nn.LeakyReLU(0.3) for _ in range(3)))
        if depends_on_the_batch:
            change_output(self.layers[1], lambda out: out * (1 + 2**-23 * (len(out) > 1)))

    def forward(self, input_ids):
        return self.layers(self.embed(input_ids))


@pytest.mark.parametrize("depends_on_the_batch", [False, True])
def test_a_request_alone_against_the_same_in_a_batch(tmp_path, probe, depends_on_the_batch):
    model = RowByRow(depends_on_the_batch).requires_grad_(False)
    for name, inputs in (("alone", [IDS[1:]]), ("batch", [IDS]), ("both", [IDS[1:], IDS])):
        run(model, tmp_path / name, *inputs)
    for dumps in (["alone", "batch"], ["batch", "alone"], ["both"]):
        ran = probe("compare", *dumps, "--exact")
        assert ran.status == int(depends_on_the_batch), ran.out
        assert not depends_on_the_batch or ran.json["first_divergence"]["module"] == "layers.1"
    refused = probe("compare", "batch", "--exact")
    assert refused.status == 2 and "no two of its requests have the same prompt" in refused.err
