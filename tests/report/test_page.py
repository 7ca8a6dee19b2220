"""The figure and the HTML page."""

import base64
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from lightning_gradkit import load_run
from tests.report.runs import write_record

NAME = '_<script>x</script>$\\frac{$"&'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def panels(figure):
    return {ax.get_title("left").split(",")[0]: ax for ax in figure.axes}


def test_recorded_families_get_panels_on_one_axis_with_incidents():
    keys = ["loss/mean", "grad/norm", "grad/norm_clipped", "lr/group0", "grad/layer/a", "balance/weight/gan"]
    keys += ["precision/loss_scale", "speed/step_seconds", "data/wait_seconds"]
    columns = {key: [place + 1, place + 2] for place, key in enumerate(keys)}
    write_record("out", [4, 9], columns, [{"step": 7, "kind": "spike", "message": ""}])
    figure = load_run("out").plot()
    lines = {line.get_label(): line.get_xydata().tolist() for ax in figure.axes for line in ax.lines}
    assert lines == {key: [[4, a], [9, b]] for key, (a, b) in columns.items() if "layer" not in key}
    assert len(figure.axes) == 7 and len({ax.get_xlim() for ax in figure.axes}) == 1
    assert panels(figure)["Loss"].collections[0].get_segments()[0][0][0] == 7
    assert panels(figure)["Gradient norm by layer"].collections[0].get_array().tolist() == [[5, 6]]


@pytest.mark.parametrize(("scale", "effective"), [([1, 0.25], [[[4, 2], [9, 1]]]), ([1, 1], [])])
def test_a_lowered_rate_is_drawn_beside_the_schedule(scale, effective):
    write_record("out", [4, 9], {"lr/group0": [2, 4], "rollback/lr_scale": scale})
    lines = panels(load_run("out").plot())["Learning rate"].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[4, 2], [9, 4]], *effective]


def test_a_rate_that_decays_to_zero_does_not_flatten_its_panel():
    write_record("out", range(101), {"lr/group0": [*np.linspace(1, 0.01, 100), 1e-12]})
    low, high = panels(load_run("out").plot())["Learning rate"].get_ylim()
    assert 1e-3 < low < 0.01 and 1 < high < 2


def test_one_row_among_twenty_thousand_stays_visible():
    steps, flat = np.arange(49, 1_000_000, 50), np.ones(20_000)
    spiked = np.where(steps == 617_249, 1e3, flat)
    write_record("out", steps, {"grad/norm": flat, "grad/norm_max": spiked, "grad/layer/a": spiked})
    figure = load_run("out").plot()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3].astype(int)

    def near(title, step, height):
        x, y = panels(figure)[title].transData.transform((step, height)).round().astype(int)
        return pixels[y, x - 3 : x + 4]

    assert near("Gradient norm", 617_249, 300).min() < 230 < near("Gradient norm", 500_000 + 30_000, 300).min()
    red = [near("Gradient norm by layer", step, 0.5)[:, 0].max() for step in (617_249, 530_000)]
    assert red[0] > 240 and red[1] < 100  # viridis ends in yellow


def test_the_page_is_self_contained_and_names_stay_text():
    columns = {f"grad/layer/{NAME}": [0] * 4, "grad/layer/b": [1] * 4, f"balance/weight/{NAME}": [1] * 4}
    write_record("<b>", range(4), columns, [{"step": 1, "kind": NAME, "message": NAME, "details": {NAME: NAME}}])
    run = load_run("<b>")
    run.save_html(Path("new/report.html"))
    html = Path("new/report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert html.startswith("<!DOCTYPE html>") and not page.tags & {"script", "link", "iframe"}
    assert f"layer {NAME} vanished" in page.text and "/<b>/" in page.text
    (picture,) = page.links
    assert base64.b64decode(picture.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    figure = run.plot()
    assert panels(figure)["Gradient norm by layer"].get_yticklabels()[0].get_text() == NAME
    assert figure.legends[0].get_texts()[0].get_text() == f"{NAME} (1)"


@pytest.mark.parametrize("values", [[], [0], [math.inf, math.inf], [0, -1, math.inf, 1e308, 1e-320, 0]])
@pytest.mark.filterwarnings("error", "ignore:'.*' (argument is )?deprecated")  # pyparsing's, to an older matplotlib
def test_a_notebook_shows_any_values(values):
    keys = ["loss/mean", "grad/norm", "grad/norm_max", "grad/layer/a", "lr/max"]
    write_record("out", range(len(values)), dict.fromkeys(keys, values))
    page = Page(load_run("out")._repr_html_())
    assert "Diagnosis" in page.text and "img" in page.tags and "html" not in page.tags
