import base64
import re
from html.parser import HTMLParser
from itertools import takewhile
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import t

import covstep
from support import FIXTURES, overlap, overlap_plan

HOSTILE = "<script>alert(1)</script> $\\x$ {{7*7}}"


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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    data = overlap().rename(columns={"weight": HOSTILE})
    plan = overlap_plan(folder, data, [HOSTILE, "height", "size_score"], search={"shortcut": True})
    covstep.compare(plan, folder / "out", report=False)
    covstep.stability(plan, folder / "out", replicates=5)
    return folder / "out"


def test_the_report_is_one_file_that_opens_with_the_answer(folder):
    page = Page((folder / "report.html").read_text())
    assert [link[:5] for link in page.links] == ["data:"] * 7
    order = ["Selected:", "response ~ week", "adjusted for the search", "How large", "Parameters"]
    order += ["another method", "another sample", "In a stepwise search", "the path may differ"]
    order += ["Every comparison", "The data", "SHA-256 of data.csv"]
    places = [page.text.index(text) for text in order]
    assert places == sorted(places)


def test_users_text_stays_text_in_the_page_its_figures_and_a_notebook(folder):
    html = (folder / "report.html").read_text()
    for page in (Page(html), Page(covstep.load(folder)._repr_html_())):
        assert "script" not in page.tags
        assert HOSTILE in page.text
    drawings = [ElementTree.fromstring(base64.b64decode(x)) for x in re.findall(r'64,(.*?)"', html)]
    assert not [node for svg in drawings for node in svg.iter() if "script" in node.tag]
    assert HOSTILE in "".join(drawings[0].itertext())


def test_the_report_is_written_again_from_the_folder_alone(folder):
    before = (folder / "report.html").read_bytes()
    (folder / "report.html").unlink()
    assert covstep.report(folder).read_bytes() == before


def test_the_forest_plot_shows_the_change_from_the_median_to_each_percentile(folder):
    result = covstep.load(folder)
    slope, se = result.estimates.set_index("name").loc["height", ["value", "se"]]
    low, high = overlap()["height"].quantile([0.05, 0.95], interpolation="lower")
    middle, df = overlap()["height"].median(), overlap()["subject"].nunique() - 3
    rows = result.table("contrasts").query("effect == 'height'")
    assert list(rows["value"]) == pytest.approx([slope * (low - middle), slope * (high - middle)])
    assert rows["plain_high"].iloc[1] == pytest.approx(
        (slope + t.ppf(0.975, df) * se) * (high - middle)
    )
    figure = result.figures()["forest"]
    assert isinstance(figure, Figure)
    assert set(rows["value"]) <= {x for line in figure.axes[0].lines for x in line.get_xdata()}


def test_a_backend_without_estimates_leaves_those_parts_out():
    plan = FIXTURES / "typed/lost-support"
    result = covstep.run(plan / "search.toml")
    assert list(result.figures()) == ["path", "support"]
    text = Page(result.html()).text
    assert "unverified" in text
    assert not re.search(r"Base and final|How well it fits|\bnan\b|None", text)
    options = {"candidates": ["BMI", "WT", "HT"], "method": "best_subset", "criterion": "aic"}
    assert list(covstep.search(plan / "likelihoods.csv", **options).figures()) == ["criterion"]


def test_a_long_search_shows_each_steps_nearest_tests_and_says_where_the_rest_are():
    rng = np.random.default_rng(0)
    data = overlap()
    noise = pd.DataFrame(rng.normal(size=(len(data), 150))).add_prefix("n")
    result = covstep.search("response ~ week + (1 | subject)", data.join(noise), ["weight", *noise])
    first, html = result.comparisons.query("step == 1").sort_values("p_value"), result.html()
    assert len(result.comparisons) > 1000
    assert len(html) < 1.5e6
    shown = html[html.index("Step 1:") : html.index("Step 2:")]
    assert [f"<td>{name}</td>" in shown for name in first["effect"]] == [True] * 12 + [False] * 139
    assert "139 more, further from moving, are in comparisons.csv" in shown
    figures = result.figures()
    assert max(figure.get_figheight() for figure in figures.values()) < 9
    labels = {text.get_text() for text in figures["support"].axes[0].texts}
    assert set(result.selected) <= labels


def test_a_residual_plot_puts_each_record_where_its_scales_say(folder):
    result = covstep.load(folder)
    axes = result.figures()["residuals"].axes[0]
    dots = next(line for line in axes.lines if line.get_linestyle() == "None")
    numbers = [t for t in axes.texts if re.fullmatch(r"[-\d.]+", t.get_text())]
    # The first panel's numbers come first, and those along its foot share a height.
    foot = list(takewhile(lambda t: t.get_position()[1] == numbers[0].get_position()[1], numbers))
    scale = np.polyfit([t.get_position()[0] for t in foot], [float(t.get_text()) for t in foot], 1)
    drawn = np.polyval(scale, dots.get_xdata()[: result.records])
    assert drawn == pytest.approx(result.residuals["population"].to_numpy())
