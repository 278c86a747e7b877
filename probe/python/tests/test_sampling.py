"""Following another run's tokens, and holding a sampler to its settings."""

import pytest
import torch
import transformers
from precision_probe import ConfigError, check, compare, open_dump, record
from test_impact import sharpened
from test_run import launch
from toys import IDS, change_output

MASK = torch.ones_like(IDS)
MASK[0, :3] = 0
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 5, "top_p": 0.8}


def generate(model, path, seed=0, ids=IDS, recording=None, **settings):
    torch.manual_seed(seed)
    settings = {"max_new_tokens": 12, "pad_token_id": 0, "eos_token_id": None} | settings
    with record(model, path, **(recording or {})):
        return model.generate(ids, attention_mask=MASK, **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.3}, {"use_cache": False}, {"eos_token_id": range(15)}]
)
def test_a_run_that_samples_follows_the_golden_one_to_its_end(tmp_path, settings):
    settings = SAMPLING | {name: list(it) if isinstance(it, range) else it for name, it in settings.items()}
    golden = generate(sharpened(), tmp_path / "golden", **settings)
    own = generate(sharpened(torch.bfloat16), tmp_path / "own", 1, **settings)
    report = compare(tmp_path / "own", tmp_path / "golden")
    assert not own.equal(golden) and report.verdict == "inconclusive", report
    assert "temperature 1.5" in report.summary and "--follow" in report.doubts[0]["next"]

    following = {"follow": tmp_path / "golden"}
    assert generate(sharpened(torch.bfloat16), tmp_path / "target", 1, recording=following, **settings).equal(golden)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report and report.to_dict()["coverage"]["steps"] == golden.shape[1] - 12, report
    assert "made to follow" in repr(report) and check(tmp_path / "target")
    chosen = open_dump(tmp_path / "target").tensor("probe.sampling", "output.chosen").numpy()
    assert chosen.flatten().tolist() == own[:, 12].tolist()


def test_recording_changes_no_token_unless_it_follows(tmp_path):
    model = sharpened()
    torch.manual_seed(0)
    plain = model.generate(IDS, attention_mask=MASK, max_new_tokens=12, pad_token_id=0, eos_token_id=None, **SAMPLING)
    assert generate(model, tmp_path / "dump", **SAMPLING).equal(plain)


def test_what_cannot_be_followed_is_an_error(tmp_path):
    generate(sharpened(), tmp_path / "golden")
    following = {"follow": tmp_path / "golden"}
    with pytest.raises(ConfigError, match="give both runs the same prompts"):
        generate(sharpened(), tmp_path / "target", ids=IDS + 1, recording=following)
    with pytest.raises(ConfigError, match="beams"):
        generate(sharpened(), tmp_path / "target", recording=following, num_beams=2)
    with pytest.raises(ConfigError, match=r"follow: .*nowhere"):
        generate(sharpened(), tmp_path / "target", recording={"follow": tmp_path / "nowhere"})


def test_a_script_follows_under_probe_run(tmp_path):
    golden = generate(sharpened(), tmp_path / "golden", **SAMPLING)
    script = """
        from test_sampling import IDS, MASK, sharpened
        ids = sharpened().generate(IDS, attention_mask=MASK, max_new_tokens=12, do_sample=True, eos_token_id=None)
        print(ids.tolist())
    """
    done = launch(tmp_path, script, "--follow", "golden")
    assert done.stdout.strip() == str(golden.tolist()) and "following" in done.stderr
    assert compare(tmp_path / "dump", tmp_path / "golden")


def ignored(_processor, _ids, scores):
    return scores


@pytest.mark.parametrize(
    ("settings", "broken", "said"),
    [
        ({"top_k": 2}, "TopKLogitsWarper", "top_k is 2"),
        ({"top_p": 0.3, "top_k": 0}, "TopPLogitsWarper", "top_p is 0.3"),
    ],
)
def test_check_finds_a_setting_that_is_ignored(tmp_path, monkeypatch, settings, broken, said):
    settings = {"do_sample": True, "temperature": 4.0, **settings}
    generate(sharpened(), tmp_path / "healthy", **settings)
    monkeypatch.setattr(getattr(transformers, broken), "__call__", ignored)
    generate(sharpened(), tmp_path / "faulty", **settings)
    generate(sharpened(), tmp_path / "following", recording={"follow": tmp_path / "healthy"}, **settings)
    finding = check(tmp_path / "faulty").findings[0]
    assert check(tmp_path / "healthy") and finding["kind"] == "sampler" and said in finding["message"]
    assert compare(tmp_path / "following", tmp_path / "healthy").first_divergence["kind"] == "sampler"


class Sampler(torch.nn.Module):
    def forward(self, logits, temperature, allowed_token_ids_mask, rank):
        return logits.topk(2).indices[:, rank]


@pytest.mark.parametrize(("rank", "is_masked", "said"), [(0, False, None), (1, False, "greedy"), (0, True, "masked")])
def test_an_engines_own_sampler_is_checked(tmp_path, rank, is_masked, said):
    logits, sampler = torch.randn(3, 50), Sampler()
    mask = (logits == logits.max()) & is_masked
    with record(holder := torch.nn.ModuleDict({"sampler": sampler}), tmp_path):
        holder.sampler(logits, temperature=torch.zeros(3), allowed_token_ids_mask=mask, rank=rank)
    assert said in check(tmp_path).summary if said else check(tmp_path)


@pytest.mark.parametrize("broken", ["TemperatureLogitsWarper", "RepetitionPenaltyLogitsProcessor", None])
def test_processed_logits_are_compared_at_any_temperature(tmp_path, monkeypatch, broken):
    generate(sharpened(), tmp_path / "golden", repetition_penalty=1.5)
    if broken:
        monkeypatch.setattr(getattr(transformers, broken), "__call__", ignored)
    following = {"follow": tmp_path / "golden"}
    generate(sharpened(torch.bfloat16), tmp_path / "target", recording=following, repetition_penalty=1.5, **SAMPLING)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert "process the logits differently" in report.summary if broken else report, report


@pytest.mark.parametrize(("second", "verdict"), [(8, "match"), (9, "diverged")])
def test_saved_tokens_may_differ_at_a_near_tie_only(tmp_path, second, verdict):
    def with_a_tie(leader):
        def change(logits):
            logits[0, -1, [7, 8]] = 20.0
            logits[0, -1, leader] += 1e-5
            return logits

        return change

    for name, leader, saved in (("golden", 7, 7), ("target", 8, second)):
        change_output((model := sharpened()).lm_head, with_a_tie(leader))
        with record(model, tmp_path / name) as recording:
            model(input_ids=IDS[:1])
            recording.save([*IDS[0].tolist(), saved], "tokens")
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report.verdict == verdict and ("near-tie" in repr(report)) == bool(report), report
