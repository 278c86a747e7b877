"""The HTML report and `probe view`, in headless Chromium."""

import base64
import contextlib
import gzip
import http.client
import json
import re
import subprocess
import sys
from collections import OrderedDict
from urllib.parse import urlsplit

import pytest
import torch
from playwright.sync_api import expect
from precision_probe import open_dump, record
from torch import nn
from toys import IDS, Function, Stack, change_output, run, saved


@contextlib.contextmanager
def served(*arguments):
    words = [sys.executable, "-m", "precision_probe", "view", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = "".join(iter(server.stdout.readline, "Ctrl-C stops the server.\n"))
            url = re.search(r"http://127\.0\.0\.1:(\d+)/\w+/", said)
            assert f"-L {url[1]}:127.0.0.1:{url[1]} " in said
            yield url[0]
        finally:
            server.terminate()


def zero_tail(out):
    out[..., -16:] = 0
    return out


def faulty_pair(tmp_path, **options):
    model = Stack(torch.bfloat16)
    change_output(model.layers[2].up, zero_tail)
    return run(model, tmp_path / "target", **options), run(Stack(), tmp_path / "golden", **options)


def parts_of(path):
    data = json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])
    packed = {"overview": data["overview"], **data["parts"]}
    return {key: gzip.decompress(base64.b64decode(part)).decode() for key, part in packed.items()}


def test_from_the_verdict_to_an_ops_detail(tmp_path, probe, visit):
    target, golden = faulty_pair(tmp_path)
    summary = probe("compare", target, golden, "--html", "r.html").json["summary"]
    page = visit("r.html")
    expect(page.locator("h1")).to_have_text(summary)
    expect(page.locator("#heat a.found").first).to_have_attribute("aria-label", re.compile("layers.2, step 0"))
    page.click("h1 a")
    expect(page.locator("#panel h2")).to_have_text("layers.2.up Linearmade error")
    expect(page.locator("#panel")).to_be_in_viewport()
    expect(page.locator(".row[aria-selected=true]")).to_have_attribute("title", "layers.2.up")
    expect(page.locator(".card")).to_contain_text(["input.0", "weight", "bias", "output.0"])
    expect(page.locator("#histogram canvas")).to_be_visible()

    actual, wanted = (open_dump(side).tensor("layers.2.up").numpy() for side in (target, golden))
    index = [int(at) for at in torch.unravel_index(torch.tensor(abs(actual - wanted).argmax()), wanted.shape)]
    cells = page.locator("#worst tbody tr").first.locator("th, td").all_inner_texts()
    bits = int(wanted[tuple(index)].view("uint32"))
    assert [cells[0], cells[2], cells[4]] == [str(index), "0x0000", f"0x{bits:08X}"]

    reds = page.eval_on_selector("#map canvas", "c => [...c.getContext('2d').getImageData(0, 0, 128, 24).data]")[::4]
    columns = torch.tensor(reds).reshape(24, 128).float().mean(0)
    assert columns[-16:].max() < columns[:-16].min()


def test_search_filters_keys_and_links(tmp_path, probe, visit):
    probe("compare", *faulty_pair(tmp_path), "--html", "r.html")
    page = visit("r.html")
    title = page.locator("#panel h2")
    page.keyboard.press("/")
    page.keyboard.type("3.dow")
    expect(page.locator(".row")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(title).to_contain_text("layers.3.down")
    expect(visit("r.html", page.evaluate("location.hash")).locator("#panel h2")).to_contain_text("layers.3.down")

    page.fill("#search", "")
    page.get_by_role("button", name="made error").first.click()
    expect(page.locator(".row")).to_have_text([re.compile("layers.2.up")])
    page.keyboard.press("n")
    expect(page.locator("#step")).to_have_value("1")
    page.keyboard.press("p")
    expect(page.locator("#step")).to_have_value("0")
    page.go_back()
    expect(page.locator("#step")).to_have_value("1")

    background = lambda: page.evaluate("getComputedStyle(document.body).backgroundColor")  # noqa: E731
    light = background()
    page.keyboard.press("t")
    assert background() != light

    linked = visit("r.html", "#step=1&op=1.norm&slot=input.0")
    expect(linked.locator(".card[aria-pressed=true]")).to_contain_text("input.0")
    expect(linked.locator("#panel h2")).to_contain_text("layers.1.norm")
    expect(visit("r.html", "#op=nothing").locator("#panel")).to_contain_text("No op of this step is named nothing")


def test_the_link_names_the_op_before_its_panel_has_loaded(tmp_path, probe, visit):
    probe("compare", *faulty_pair(tmp_path), "--html", "r.html")
    page = visit("r.html")
    page.evaluate("() => { showPanel = () => new Promise(() => {}); }")
    page.fill("#search", "3.dow")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("op=layers.3.down"))


def test_names_stay_text(tmp_path, probe, visit):
    names = ["</script><img src=x onerror=alert(1)>", "注意力层"]
    build = lambda function: nn.Sequential(OrderedDict(zip(names, [Function(function), nn.Tanh()], strict=True)))  # noqa: E731
    x = torch.randn(8, 64)
    dumps = run(build(torch.neg), tmp_path / "<b>t", x), run(build(torch.abs), tmp_path / "g", x)
    probe("compare", *dumps, "--html", "r.html")
    page = visit("r.html")
    expect(page.locator("h1")).to_contain_text(names[0])
    expect(page.locator(".row")).to_contain_text(names)
    assert names[0] in page.title() and page.locator("img").count() == 0
    page.get_by_title(names[1]).last.click()
    expect(page.locator("#panel h2")).to_contain_text(names[1])
    expect(visit("r.html", page.evaluate("location.hash")).locator("#panel h2")).to_contain_text(names[1])


def test_summaries_and_what_was_not_compared(tmp_path, probe, visit):
    models = {"target": Stack(torch.bfloat16), "golden": Stack()}
    models["target"].layers[1].act = nn.Sequential(nn.GELU(), nn.Identity())
    models["golden"].layers[1].act = nn.Sequential(nn.GELU())
    target, golden = (run(model, tmp_path / name, task="statistics") for name, model in models.items())
    assert probe("compare", target, golden, "--html", "r.html").status == 0
    page = visit("r.html")
    expect(page.locator("#map")).to_contain_text("estimated from sketches")
    expect(page.locator("#coverage")).to_contain_text("only in the target")
    page.locator("#coverage a").first.click()
    expect(page.locator("#panel h2")).to_have_text("layers.1.act.1 Identityunmatched")


def test_check_and_trace(tmp_path, probe, visit):
    model = Stack()
    change_output(model.layers[1].act, torch.Tensor.log)
    dump = run(model, tmp_path / "dump", level="mix")
    assert probe("check", dump, "--html", "check.html").status == 1
    page = visit("check.html")
    expect(page.locator("#panel h2")).to_have_text("Tensor.log finding")
    expect(page.locator("#source")).to_contain_text("toys.py:")
    expect(page.locator("#worst")).to_contain_text("NaN")

    path = probe("trace", dump, "nan", "--html", "trace.html").json["path"]
    page = visit("trace.html")
    expect(page.locator(".station")).to_contain_text([hop["op"] for hop in path])
    page.locator(".station").nth(1).click()
    expect(page.locator("#panel h2")).to_contain_text(path[1]["op"])


def test_reports_with_no_step_to_show(tmp_path, probe, visit):
    probe("check", run(Stack(), tmp_path / "quiet", keep_last=2), "--html", "quiet.html")
    expect(visit("quiet.html").locator("h1")).to_contain_text("saw no failure")
    dumps = (run(Stack(), tmp_path / str(step), step=[step]) for step in (0, 1))
    probe("compare", *dumps, "--html", "apart.html")
    expect(visit("apart.html").locator("h1")).to_contain_text("no step of the same rank in common")


def test_the_demo_writes_a_report(tmp_path, probe, visit):
    assert "demo/target.html" in probe("demo", "--dump-path", "demo").out
    expect(visit("demo/target.html").locator("#panel h2")).to_contain_text("layers.2.mlp.up_proj")


@pytest.mark.parametrize("command", ["compare", "check"])
def test_redact_leaves_out_values_prompts_and_ids(tmp_path, probe, command):
    def service(ids, prompt, x):
        if ids.max() > 10**9:
            raise ValueError(f"cannot serve {prompt}")
        return x * 1

    for name, last in [("target", 1060320051), ("golden", 424242)]:
        model = Function(service)
        with record(model, tmp_path / name), contextlib.suppress(ValueError):
            model(torch.tensor([313131, 5, last]), "my diagnosis", torch.tensor([1234.5, 1.0]))
    secrets = ["1060320051", "my diagnosis", "1234.5", *(["424242"] if command == "compare" else [])]

    def everything(*flags):
        more = ["golden", "--csv", "r.csv"] if command == "compare" else []
        ran = probe(command, "target", *more, "--html", "r.html", *flags)
        assert ran.status == 1
        files = [file.read_text() for file in tmp_path.glob("r.*")]
        return "".join([ran.out, json.dumps(ran.json), *files, *parts_of(tmp_path / "r.html").values()])

    full, redacted = everything(), everything("--redact")
    assert [secret for secret in secrets if secret in full] == secrets
    assert [secret for secret in [*secrets, "313131"] if secret in redacted] == []


def test_a_redacted_report_still_shows_the_faults_map(tmp_path, probe, visit):
    # `up` is as wide as this vocabulary would be with an engine's padding, so it would have no map.
    change_output((model := Stack()).layers[2].down, lambda out: 2 * out)
    probe("compare", run(model, tmp_path / "target"), run(Stack(), tmp_path / "golden"), "--html", "r.html", "--redact")
    page = visit("r.html")
    expect(page.locator("#map canvas")).to_be_visible()
    expect(page.locator("#worst, #histogram")).to_have_count(0)


def test_view_reads_any_slice(tmp_path, visit):
    target, golden = faulty_pair(tmp_path)
    with served(target, golden) as url:
        page = visit(url, "#step=1&op=layers.0.down")
        page.fill("#slice input", "1, 3, -2:")
        page.keyboard.press("Enter")
        expect(page.locator(".slice td")).to_have_count(2)
        shown = [[float(word) for word in cell.split()] for cell in page.locator(".slice td").all_inner_texts()]
        stored = [
            open_dump(side).tensor("layers.0.down", step=1).torch()[1, 3, -2:].float() for side in (target, golden)
        ]
        torch.testing.assert_close(torch.tensor(shown).T, torch.stack(stored), rtol=1e-4, atol=0)
        page.click("#map canvas", position={"x": 1, "y": 1})
        expect(page.locator("#slice input")).to_have_value("0, 0:4, 0:8")


def test_view_answers_only_as_localhost_and_only_under_its_path(tmp_path):
    with served(saved(tmp_path / "dump", {"ids": IDS})) as url:
        address = urlsplit(url)

        def get(path, host=address.netloc):
            with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=30)) as connection:
                connection.request("GET", path, headers={"Host": host})
                response = connection.getresponse()
                return response.status, response.read().decode()

        assert get(address.path, "localhost:9000")[0] == 200
        assert get(address.path, "localhost.example.com")[0] == 403
        assert [get(path)[0] for path in ("/", "/table/0/0/0", f"{address.path}../rank0/manifest.json")] == [404] * 3
        assert get(f"{address.path}table/0/7/0") == (400, "there is no step 7")
        assert get(f"{address.path}picture/0/0/99")[0] == 400
        assert get(f"{address.path}slice/0/0/0?index=2") == (400, "index 2 is outside axis 0 of the shape [2, 12]")


@pytest.mark.parametrize(("dimensions", "title"), [(2, "Error over height and width"), (1, "Error over time")])
def test_a_convolutions_error_is_drawn_by_place(tmp_path, probe, visit, dimensions, title):
    model = nn.Sequential(getattr(nn, f"Conv{dimensions}d")(3, 32, 3, padding=1))
    given = torch.randn(1, 3, *[24] * dimensions)
    golden = run(model, tmp_path / "golden", given)
    change_output(model[0], lambda out: out.index_fill(-1, torch.tensor([23]), 0))
    probe("compare", run(model, tmp_path / "target", given), golden, "--html", "r.html")
    page = visit("r.html")
    assert page.eval_on_selector("h1 a", "link => link.previousSibling.textContent").endswith("at step 0: ")
    page.click("h1 a")
    expect(page.locator("#map h3")).to_contain_text(title)
    colours = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    columns = torch.tensor(page.eval_on_selector("#map canvas", colours)[::4]).reshape(-1, 24).float().mean(0)
    assert columns[-1] < columns[:-1].min()
