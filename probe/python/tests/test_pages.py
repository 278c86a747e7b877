"""What the report shows beside a faulty op, and what it keeps as the reader moves about."""

import json
import re
import shlex
import tarfile

import pytest
import torch
from playwright.sync_api import expect
from precision_probe import open_dump, record
from test_impact import sharpened
from test_msprobe_dumps import ARCHIVE
from test_replay_models import Quantised
from test_viewer import faulty_pair, parts_of, served, zero_tail
from torch import nn
from toy_engine import llama
from toys import IDS, Function, Stack, change_output, run

PHONE = 390


def expect_to_fit(page, width=PHONE):
    page.set_viewport_size({"width": width, "height": 800})
    without_scroll_bar = page.evaluate("document.documentElement.clientWidth")
    # The charts are drawn again a moment later. `wait_for_function` would poll with `eval`, which the page forbids.
    expect(page.locator("html")).to_have_js_property("scrollWidth", without_scroll_bar)


def test_a_match_shows_its_sharpness_and_its_impact(tmp_path, probe, visit):
    dumps = run(sharpened(torch.bfloat16), tmp_path / "target"), run(sharpened(), tmp_path / "golden")
    power = probe("compare", *dumps, "--html", "r.html").json["power"]
    page = visit("r.html")
    expect(page.locator("#impact canvas")).to_be_visible()
    page.locator("#impact .u-over").hover()
    expect(page.locator("#tip")).to_contain_text(re.compile(r"position \d+\s+KL"))
    page.click("#power a")
    expect(page.locator("#panel h2")).to_contain_text(power["weakest_at"]["module"])
    expect_to_fit(page)


def test_an_inconclusive_page_names_what_was_lost_and_blames_nothing(tmp_path, probe, visit):
    target, golden = run(Stack(torch.bfloat16), tmp_path / "target"), run(Stack(), tmp_path / "golden")
    data = target / "rank0" / "data-00000.bin"
    data.write_bytes(data.read_bytes()[:-5000])
    doubts = probe("compare", target, golden, "--html", "r.html").json["doubts"]
    assert [doubt["next"].split(" again")[0] for doubt in doubts[1:]] == ["copy the dump"]
    page = visit("r.html")
    expect(page.locator("#doubts")).to_contain_text(doubts[0]["next"].replace("`", ""))
    page.locator("#lost a").first.click()
    expect(page.locator(".card[aria-pressed=true]")).to_contain_text("not recorded")
    expect(page.locator("#detail .notice")).to_contain_text("have been lost")

    assert probe("compare", target, run(llama(), tmp_path / "other"), "--html", "apart.html").status == 3
    expect(visit("apart.html").locator("#inspect, h1 a")).to_have_count(0)


def quantised_llama(checkpoint):
    """Saves the original there."""
    llama().save_pretrained(checkpoint)
    model = llama()
    for path, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.layers.set_submodule(path, Quantised(module.weight, 8))
    return model


def test_a_replay_shows_harm_a_cause_and_every_fault(tmp_path, probe, visit):
    model = quantised_llama(tmp_path / "model")
    model.model.layers[1].self_attn.scaling *= 2
    change_output(model.model.layers[3].mlp.act_fn, lambda out: -out)
    result = probe("replay", run(model, tmp_path / "target", IDS), "--model", "model", "--html", "r.html").json
    page = visit("r.html")
    expect(page.locator("h1")).to_contain_text("which is 2 times the model's")
    expect(page.locator("#faults a")).to_have_count(2)
    page.locator("#harm a").first.click()
    expect(page.locator("#panel h2")).to_contain_text(result["harm"][0]["module"])
    expect_to_fit(page)


def test_a_wrong_gradient_is_shown_in_its_backward_call(tmp_path, probe, visit):
    for name in ("golden", "target"):
        model = Stack().requires_grad_()
        if name == "target":
            change_output(model.layers[1].act, lambda out: out + (out - out.detach()))
        with record(model, tmp_path / name, backward=True):
            model(IDS).square().mean().backward()
    probe("compare", "target", "golden", "--html", "r.html")
    page = visit("r.html")
    page.click("h1 a")
    expect(page.locator("#panel h2")).to_contain_text(re.compile("layers.1.act.*backward"))
    expect(page.locator(".card[aria-pressed=true]")).to_contain_text("grad_input.0")


def test_the_view_command_gives_the_same_verdict(tmp_path, probe):
    target, golden = faulty_pair(tmp_path)
    target = target.rename(tmp_path / "my target")
    flags = ["--threshold", "layers.*=inf", "--step", "1", "--precision", "bf16"]
    summary = probe("compare", target, golden, *flags, "--html", "r.html").json["summary"]
    command = shlex.split(json.loads(parts_of(tmp_path / "r.html")["overview"])["view_command"])
    assert probe("compare", *command[2:]).json["summary"] == summary != probe("compare", target, golden).json["summary"]
    with served(*command[2:]):
        pass


def test_the_open_op_its_slot_and_a_slice_outlast_a_move(tmp_path, visit):
    with served(*faulty_pair(tmp_path)) as url:
        page = visit(url)
        copied = page.get_attribute("h1 a", "href")
        page.fill("#search", "1.norm")
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(page.locator(".row[title=embed]")).to_be_visible()
        page.locator(".card", has_text="input.0").click()
        page.select_option("#step", "1")
        expect(page).to_have_url(re.compile("step=1.*op=layers.1.norm&slot=input.0"))
        expect(page.locator("#panel")).to_contain_text("step 1")
        page.fill("#slice input", "0, 0, ::16")
        page.keyboard.press("Enter")
        page.click("#theme")
        expect_to_fit(page)
        expect(page.locator(".card[aria-pressed=true]")).to_contain_text("input.0")
        expect(page.locator(".slice td")).to_have_count(4)
        # In Firefox, `goto` waits for a load that a new fragment never causes.
        for fragment, op in [("#op=layers.0.up", "layers.0.up"), (copied, "layers.2.up")]:
            page.evaluate("fragment => { location.hash = fragment }", fragment)
            expect(page.locator("#panel h2")).to_contain_text(op)


def first_cell(page, index):
    page.fill("#slice input", index)
    page.keyboard.press("Enter")
    return float(page.locator(".slice td").first.inner_text().split()[0])


def test_a_target_is_sliced_against_summaries_and_in_a_step_of_its_own(tmp_path, visit):
    target = run(Stack(), tmp_path / "target")
    with served(target, run(Stack(), tmp_path / "golden", task="statistics", step=[0])) as url:
        for step in (0, 1):
            stored = open_dump(target).tensor("layers.0.down", step=step).torch()[1, 3, 5].item()
            shown = first_cell(visit(url, f"#step={step}&op=layers.0.down"), "1, 3, 5")
            assert shown == pytest.approx(stored, rel=1e-4)


def test_msprobes_names_and_weights(tmp_path, visit):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    pair = next(tmp_path.glob("a-*"))
    with served(pair / "target", pair / "golden") as url:
        page = visit(url)
        page.click("h1 a")
        expect(page.locator(".row[aria-selected=true] .name")).to_have_text(re.compile("^act_fn.SiLU"))
        page.locator(".row", has_text="up_proj").first.click()
        page.locator(".card", has_text="weight").click()
        expect(page.locator("#detail h3").first).to_contain_text("weight")
        assert 0 < abs(first_cell(page, "0, 0")) < 10


def test_nan_fills_the_heat_map_and_marks_do_not_pile_up(tmp_path, probe, visit):
    model = Stack()
    change_output(model.layers[0].act, lambda out: out * torch.nan)
    probe("trace", run(model, tmp_path / "nan"), "nan", "--html", "nan.html")
    expect(visit("nan.html").locator("#heat .heat > i")).to_have_count(0)

    model, inputs = Stack(torch.bfloat16), [(IDS + step) % 100 for step in range(200)]
    change_output(model.layers[2].up, zero_tail)
    probe("compare", run(model, tmp_path / "a", *inputs), run(Stack(), tmp_path / "b", *inputs), "--html", "r.html")
    tops = sorted(mark.bounding_box()["y"] for mark in visit("r.html").locator("#heat a.found").all())
    assert len(tops) > 3 and torch.tensor(tops).diff().min() >= 13


def test_redact_hides_an_element_behind_its_error_and_the_keys_of_a_dictionary(tmp_path, probe):
    x = torch.ones(4, 64)
    x[1, -1] = 4321.25
    for name, change in (("target", zero_tail), ("golden", torch.clone)):
        model = Function(lambda x, _, change=change: {"alice@example.com": change(x.clone()), "logits": x})
        with record(model, tmp_path / name):
            model(x, {"my diagnosis": x, "patient_smith": x, 313131: x})

    def everything(*flags):
        ran = probe("compare", "target", "golden", "--csv", "r.csv", "--html", "r.html", *flags)
        probe("check", "target", "--html", "c.html", *flags)
        pages = [*parts_of(tmp_path / "r.html").values(), *parts_of(tmp_path / "c.html").values()]
        assert ran.status == 1
        return "".join([ran.out, json.dumps(ran.json), (tmp_path / "r.csv").read_text(), *pages])

    secrets, full, redacted = ["4321.25", "alice", "diagnosis", "smith", "313131"], everything(), everything("--redact")
    assert all(secret in full for secret in secrets) and "output.logits" in redacted
    assert [secret for secret in secrets if secret in redacted] == []
