"""The ledger and `--watch`, on a stand-in for vLLM that has a paged cache."""

import random

import pytest
import spec_reader
import torch
from precision_probe import check, compare
from toys import python

from devicelab import paged_worker
from devicelab.paged_worker import PAGE, page_of

PROMPTS = [[request, *range(20, 60)] for request in range(4)]


@pytest.fixture
def watched(tmp_path):
    def serve(work, **options):
        with paged_worker.server(tmp_path / "dump", PROBE_WATCH="true", **options) as server:
            work(server)
        return check(tmp_path / "dump").to_dict()

    return serve


def findings(report):
    return [(finding["request"], finding["message"]) for finding in report["findings"]]


def test_a_healthy_server_with_prefix_hits_and_preemption_raises_nothing(watched, capfd):
    def work(server):
        draw = random.Random(0)
        for _ in range(40):
            prompts = [
                [draw.randrange(3)] * draw.randrange(30) + [draw.randrange(99) for _ in range(9)] for _ in range(5)
            ]
            server.serve(prompts, draw.randrange(6, 20), {3: lambda: server.preempt(draw.choice(server.running))})

    report = watched(work)
    assert report["summary"].startswith("Nothing wrong: the watch has seen 200 requests"), report
    assert "checked 0" not in report["summary"]
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("first_layer", "layers"), [(0, "all 6 layers"), (4, "layers 4-5")])
def test_a_neighbours_page_is_named_with_its_owner(watched, capfd, first_layer, layers):
    def work(server):
        server.serve(PROMPTS, 6, {2: lambda: server.copy_page(server.running[2], server.running[0], 3, first_layer)})

    report = watched(work)
    said = f"its KV cache at positions 24-31 is not what step 0 wrote, in {layers}: "
    said += "it holds what step 0 wrote for request r0 at positions 24-31"
    assert findings(report) == [("r2", said)]
    assert report["findings"][0]["story"]["prompt"] == PROMPTS[2]
    assert [said in line for line in capfd.readouterr().err.splitlines()] == [True]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda page: page[5, 1, 7, 1, 3:4].view(torch.int32).add_(1),
        lambda page: page.copy_(page.flip(2)),
        lambda page: page.copy_(page.flip(1)),
    ],
    ids=["one bit", "tokens in another order", "keys for values"],
)
def test_a_cached_page_that_is_spoilt_is_named_for_the_request_that_hits_it(watched, spoil):
    def work(server):
        server.serve(PROMPTS[:1], 2)
        spoil(server.worker.cache[:, :, server.cached[tuple(PROMPTS[0][:16])]])
        server.serve(PROMPTS[:2], 2)

    report = watched(work)
    assert [(name, "positions 8-15 is not what step 0 wrote" in said) for name, said in findings(report)] == [
        ("r1", True)
    ]
    assert report["findings"][0]["story"]["reused"] == 40


def rounded_otherwise(text):
    return page_of(text).bfloat16().float()


@pytest.mark.parametrize(
    ("page", "found"),
    [
        (page_of, None),
        (rounded_otherwise, None),
        (lambda text: torch.zeros_like(page_of(text)), "it holds zeros"),
        (lambda text: page_of([1, *text[1:]]), "it holds what step 0 wrote for request r1 at positions 16-23"),
        (lambda text: page_of([9, *text[1:]]), "positions 16-23 is not what step 0 wrote, in all 6 layers"),
    ],
    ids=["the same", "another engine's", "never written", "a neighbour's", "a stranger's"],
)
def test_a_page_that_a_connector_loads(watched, page, found):
    def work(server):
        server.serve(PROMPTS, 2)
        server.forget_prefixes()
        server.load = lambda text: (page if len(text) == 3 * PAGE else page_of)(text)
        server.serve(PROMPTS[:1], 12)

    assert [found in said for _, said in findings(watched(work, has_connector=True))] == ([True] if found else [])


def test_a_late_transfer_onto_pages_that_were_received(watched):
    def work(server):
        server.load = page_of
        server.serve(PROMPTS, 6, {2: lambda: server.copy_page(server.running[1], server.running[3], 2)})

    ((request, said),) = findings(watched(work, has_connector=True))
    assert request == "r1" and "is not what step 0 received" in said and "received for request r3" in said


def test_two_engines_ledgers_are_laid_side_by_side(tmp_path, probe):
    """The decode engine is sent the page of a request that it never sees."""
    script = f"""
from devicelab.paged_worker import *
import os
os.environ["PROBE_LAUNCH"] = "both"
with server("dump", has_connector=True) as engine:
    if ROLE == "decode":
        engine.load = lambda text: page_of([3, *text[1:]] if len(text) == 16 and text[0] == 1 else text)
    engine.serve({PROMPTS}[: 2 if ROLE == "decode" else 4], 1 if ROLE == "prefill" else 3)
"""
    for role in ("prefill", "decode"):
        done = python(
            f"sys.path.insert(0, {paged_worker.__file__.rpartition('/devicelab')[0]!r}); ROLE = {role!r}\n{script}",
            tmp_path,
        )
        assert done.returncode == 0, done.stderr
    ((request, said),) = findings(check(tmp_path / "dump").to_dict())
    assert request == "r1" and "holds what step 0 of rank 0 wrote for request r3 at positions 8-15" in said


@pytest.mark.parametrize(
    ("token", "best_logit", "said"),
    [
        (7, 10.0, "one token comes 48 times"),
        (None, 1.0, "looks like garbage from position 41"),
        (None, torch.nan, "NaN"),
    ],
)
def test_a_text_that_goes_wrong_is_told_once(watched, capfd, token, best_logit, said):
    def work(server):
        server.worker.best_logit = best_logit
        if token:
            server.worker.choose = lambda _: token
        server.serve(PROMPTS[:1], 60)

    (finding,) = watched(work)["findings"]
    assert finding["kind"] == "garbage" and said in finding["message"] and finding["story"]["generated"]
    assert len(capfd.readouterr().err.splitlines()) == 1


def test_the_disk_stays_bounded_when_every_request_fails(tmp_path, capfd):
    def size_after(rounds):
        with paged_worker.server(tmp_path / str(rounds), PROBE_WATCH="true", PROBE_KEEP_LAST="4") as server:
            server.worker.best_logit = torch.nan
            for _ in range(rounds):
                server.serve([[1, 2]] * 4, 1)
        return sum(file.stat().st_size for file in (tmp_path / str(rounds)).rglob("*.bin"))

    assert size_after(400) < size_after(50) + 2000
    assert len(capfd.readouterr().err.splitlines()) == 2 * 101
    assert "raised 1,500 further alarms" in check(tmp_path / "400").to_dict()["notes"][0]


def test_a_cache_of_unknown_layout_is_named_and_texts_are_still_watched(watched, capfd):
    def work(server):
        for layer in server.worker.model:
            layer.kv_cache = [torch.zeros(3)]
        server.worker.best_logit = torch.nan
        server.serve(PROMPTS[:1], 2)

    report = watched(work)
    assert "whose layout we do not know" in report["notes"][0] and len(report["findings"]) == 1
    assert capfd.readouterr().err.count("the ledger does not cover") == 1


def test_steps_that_are_not_recorded_raise_nothing(tmp_path):
    with paged_worker.server(tmp_path / "dump", PROBE_WATCH="true", PROBE_STEP="0-2,9-20,30-99") as server:
        for turn in range(6):
            server.serve([[turn % 2, *prompt] for prompt in PROMPTS], 8)
    assert not check(tmp_path / "dump").to_dict()["findings"]


def test_an_alarm_is_written_as_the_format_says(tmp_path, watched):
    watched(lambda server: server.serve(PROMPTS, 4, {2: lambda: server.copy_page(*server.running[1::-1], 1, 5)}))
    ((_, request, (cause, objection), story),) = spec_reader.read(tmp_path / "dump/rank0")[0]["Alarm"]
    assert (request, cause, objection[1:4], story[3]) == ("r1", "State", ([(8, 16)], [(5, 6)], 6), PROMPTS[1])


def test_runs_that_were_only_watched_are_no_match(tmp_path):
    for name in ("target", "golden"):
        with paged_worker.server(tmp_path / name, PROBE_WATCH="true") as server:
            server.worker.best_logit = torch.nan
            server.serve(PROMPTS, 2)
    assert (
        "inconclusive because the target was only watched" in compare(tmp_path / "target", tmp_path / "golden").summary
    )


def test_a_server_can_be_checked_while_it_runs(tmp_path, probe):
    with paged_worker.server(tmp_path / "dump", PROBE_WATCH="true") as server:
        server.serve(PROMPTS, 2)
        ran = probe("check", "dump")
    assert ran.status == 3 and ran.out.startswith("Nothing wrong so far"), ran.out
