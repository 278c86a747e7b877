"""What a report says of rows, shapes and numbers must be so, and must be readable on any screen."""

import re

import pytest
import torch
from playwright.sync_api import expect
from precision_probe import record
from test_caches import compared, copying
from test_pages import expect_to_fit, first_cell, quantised_llama
from test_viewer import faulty_pair, served
from toy_engine import llama
from toys import IDS, Function, Stack, change_output, run, saved

TEXTS = torch.randint(1, 100, (3, 23), generator=torch.Generator().manual_seed(0))
LENGTHS = (23, 23, 16)


def prefill(model, path, *batches):
    with torch.no_grad(), record(model, path):
        for batch in batches:
            model(**batch)
    return path


def rebatched(tmp_path):
    """The target has a padded batch with one row of zeros. The golden run takes two of its texts, one at a time."""

    def zero_a_row(out):
        out[1, 21] = 0
        return out

    model, mask = llama(), torch.arange(23) < torch.tensor(LENGTHS)[:, None]
    change_output(model.model.layers[1].mlp.down_proj, zero_a_row)
    alone = [{"input_ids": TEXTS[[text], : LENGTHS[text]]} for text in (1, 2)]
    batch = {"input_ids": TEXTS, "attention_mask": mask.long()}
    return prefill(model, tmp_path / "target", batch), prefill(llama(), tmp_path / "golden", *alone)


def test_a_rebatched_run_has_its_own_rows_shapes_and_padding(tmp_path, probe, visit):
    probe("compare", *rebatched(tmp_path), "--html", "r.html")
    page = visit("r.html")
    expect(page.locator("#verdict")).to_contain_text("row [1, 21] is all zeros, and the rest is right")
    width = llama().config.hidden_size
    shapes = page.locator("#detail tr", has_text="recorded as").locator("td")
    expect(shapes).to_have_text([f"float32 [3, 23, {width}]", f"float32 [1, 23, {width}], float32 [1, 16, {width}]"])
    canvas = page.locator("#map canvas")
    for row, words in [(5, "not whole in both runs"), (30, "up to"), (66, "padding")]:
        canvas.hover(position={"x": 5, "y": (row + 0.5) * canvas.bounding_box()["height"] / 69})
        expect(page.locator("#tip")).to_contain_text(words)


def test_statistics_leave_the_padding_out(tmp_path, probe, visit):
    x, mask = torch.ones(2, 4, 64), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    x[1, 2:] = 777
    for name, gain in (("target", 2), ("golden", 1)):
        model = Function(lambda x, attention_mask, gain=gain: gain * x)
        with record(model, tmp_path / name):
            model(x, attention_mask=mask)
    probe("compare", "target", "golden", "--html", "r.html")
    largest = visit("r.html").locator("#detail tr:has(th:text-is('max')) td")
    expect(largest).to_have_text(["2", "1"])


def test_the_impact_chart_shows_the_worst_position_and_nan(tmp_path, probe, visit):
    def spoil(logits):
        logits[0, 1502, 3] += 9
        logits[0, 1800:1900] = torch.nan
        return logits

    ids = torch.randint(1, 100, (1, 2100), generator=torch.Generator().manual_seed(0))
    model = llama()
    change_output(model.lm_head, spoil)
    dumps = [prefill(it, tmp_path / name, {"input_ids": ids}) for name, it in [("target", model), ("golden", llama())]]
    impact = probe("compare", *dumps, "--html", "r.html").json["impact"]
    (peak,) = (at for at in impact["by_position"] if at["position"] == 1502)
    page = visit("r.html")
    positions, heights, _, marks = page.evaluate("impactChart.data")
    assert heights[positions.index(1502)] == peak["kl_max"] > 1
    broken = [at for at, position in enumerate(positions) if 1800 <= position < 1900]
    assert broken and all(heights[at] is None and marks[at] for at in broken)
    expect(page.locator("#impact .legend")).to_contain_text("NaN or inf")


def test_complex_elements_and_those_of_the_golden_run_alone_can_be_read(tmp_path, visit):
    waves = torch.tensor([[1 - 2j, 3 + 0.5j]])
    with served(saved(tmp_path / "a", {"waves": waves}), saved(tmp_path / "b", {"waves": 2 * waves})) as url:
        page = visit(url)
        page.fill("#slice input", "0, 0")
        page.keyboard.press("Enter")
        expect(page.locator(".slice td")).to_have_text(re.compile(r"1-2j\s+2-4j"))
        expect(page.locator("#detail .notice")).to_have_count(0)
    with served(run(Stack(), tmp_path / "target", task="statistics"), run(Stack(), tmp_path / "golden")) as url:
        page = visit(url, "#op=layers.0.down")
        expect(page.locator("#detail .notice")).to_contain_text("The target has only a summary")
        page.fill("#slice input", "0, 0, 0")
        page.keyboard.press("Enter")
        expect(page.locator(".slice td")).to_have_text(re.compile(r"–\s+-?\d"))  # noqa: RUF001


def test_two_values_that_differ_do_not_read_alike(tmp_path, probe, visit):
    ones = torch.ones(2, 40)
    dumps = saved(tmp_path / "target", {"x": ones.nextafter(2 * ones)}), saved(tmp_path / "golden", {"x": ones})
    assert "is 1.0000001 and should be 1.0" in probe("compare", *dumps, "--exact", "--html", "r.html").out
    expect(visit("r.html").locator("#worst tbody tr").first).to_contain_text("1.0000001")
    with served(*dumps) as url:
        assert first_cell(visit(url), "0, 0") > 1


def test_labels_keep_their_size_on_a_dense_screen(tmp_path, probe, browser):
    probe("compare", *faulty_pair(tmp_path), "--html", "r.html")
    with browser.new_context(device_scale_factor=2) as context:
        page = context.new_page()
        page.goto((tmp_path / "r.html").as_uri())
        page.wait_for_selector("#histogram canvas")
        assert {axis[0] for axis in page.evaluate("chart.axes.map((axis) => axis.font)")} == {
            "24px system-ui, sans-serif"
        }


BROKEN_NUMBERS = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
  for (let node; (node = walker.nextNode()); ) {
    for (const found of node.data.matchAll(/(?<![\\w.])\\d[\\d.]+(?!\\w)/g)) {
      const range = new Range();
      range.setStart(node, found.index);
      range.setEnd(node, found.index + found[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(found[0]);
    }
  }
  return broken;
}"""


@pytest.mark.parametrize("width", [1280, 390])
def test_no_number_is_broken_and_no_name_is_cut_off(tmp_path, probe, visit, width):
    probe("compare", *rebatched(tmp_path), "--html", "r.html")
    page = visit("r.html")
    expect_to_fit(page, width)
    expect(page.locator("#worst")).to_be_visible()
    assert page.evaluate(BROKEN_NUMBERS) == []
    assert width < 1280 or page.eval_on_selector("#worst", "table => table.scrollWidth <= table.clientWidth")
    assert (
        page.eval_on_selector_all(".row .name", "names => names.filter((it) => it.scrollWidth > it.clientWidth).length")
        == 0
    )


def test_a_zoomed_chart_has_a_way_back(tmp_path, probe, visit):
    probe("compare", *faulty_pair(tmp_path), "--html", "r.html")
    page = visit("r.html")
    whole, area = page.evaluate("chart.scales.x.max"), page.locator("#chart .u-over")
    area.drag_to(area, source_position={"x": 40, "y": 50}, target_position={"x": 200, "y": 50})
    back = page.locator("#chart-legend button")
    expect(back).to_be_visible()
    assert page.evaluate("chart.scales.x.max") < whole
    back.click()
    expect(back).to_have_count(0)
    assert page.evaluate("chart.scales.x.max") == whole


def test_search_takes_stars_and_a_weight_is_in_the_address(tmp_path, probe, visit):
    probe("compare", *faulty_pair(tmp_path), "--html", "r.html")
    page = visit("r.html")
    page.locator(".card", has_text="bias").click()
    again = visit("r.html", "#" + page.url.split("#")[1])
    expect(again.locator(".card[aria-pressed=true]")).to_contain_text("bias")
    page.fill("#search", "layers.*.up")
    expect(page.locator(".row .name")).to_have_text([f"layers.{n}.up" for n in range(len(Stack().layers))])


def test_the_page_of_harm_shows_its_modules_and_blames_no_quantised_weight(tmp_path, probe, visit):
    model = quantised_llama(tmp_path / "model")
    probe("replay", run(model, tmp_path / "target", IDS), "--model", "model", "--html", "r.html")
    page = visit("r.html")
    expect(page.locator(".words")).to_have_count(0)
    page.locator("#harm a").first.click()
    expect(page.locator("#map canvas")).to_be_visible()
    expect(page.locator(".card", has_text="int8").first).to_contain_text("not compared")
    expect(page.locator("#settings")).not_to_contain_text("none differs")
    expect_to_fit(page)


@pytest.mark.parametrize(
    ("command", "past_the_ledger"),
    [("compare target golden", True), ("compare target golden", False), ("check target", False)],
)
def test_a_damaged_cache_is_drawn_as_its_pages(tmp_path, probe, visit, command, past_the_ledger):
    compared(tmp_path, copying(slice(32, 64), slice(0, 32), past_the_ledger=past_the_ledger))
    probe(*command.split(), "--html", "r.html")
    page = visit("r.html")
    expect(page.locator("#cache .wrong")).to_have_text(["32", "48"])
    expect(page.locator("#cache .source")).to_have_text(["0", "16"])
    expect(page.locator("#cache")).to_contain_text("is wrong at positions 32–63, in 2 of 2 layers")  # noqa: RUF001
    expect_to_fit(page)
