"""`kernfuzz report`, read as a document. No browser is needed."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest

from kernfuzz.cli.report import report as write_report
from kernfuzz.errors import HarnessError
from kernfuzz.reports import charts
from kernfuzz.state.record import Milestone

HOSTILE = '<script>alert("x")</script><img src=//a.invalid>{{ 7 * 7 }}'
KERNELS = f"""
N = kf.Dim("n", 1, 8)
double = kf.op(x=kf.Tensor(N))(lambda x: 2 * x)

@kf.op(table=kf.Tensor(1, 2), rows=kf.Indices(2, below=1), updates=kf.Tensor(2, 2))
def scatter(table, rows, updates):
    return kf.any_winner(table, rows, updates)

@kf.target(double, backend="numpy")
def good(x):
    return 2 * x

@kf.target(double, backend="numpy", dims={{"n": 4}})
def tail(x):
    return np.append(2 * x[:-1], np.float32("nan"))

@kf.target(double, backend="numpy", setup=lambda n: {{}})
def stale(x, state):
    return state.setdefault(0, 2 * x).copy()

@kf.target(scatter, backend="numpy")
def mixing(table, rows, updates):
    return np.array([[updates[0, 0], updates[1, 1]]])

@kf.target(double, backend="numpy", name={HOSTILE!r})
def hostile(x):
    raise ValueError({HOSTILE!r} + "\\x1b")

@kf.target(double, backend="numpy", requires="cuda")
def on_a_gpu(x):
    return 2 * x
"""


class Page(HTMLParser):
    """Every tag; and the text and the tags of each card, by its id."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.cards, self._card = [], "", {}, None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "article":
            self._card = self.cards[dict(attributes)["id"]] = {"text": "", "tags": []}
        elif self._card:
            self._card["tags"].append((tag, dict(attributes)))

    def handle_endtag(self, tag):
        self._card = None if tag == "article" else self._card

    def handle_data(self, data):
        self.text += data
        if self._card:
            self._card["text"] += data

    def target(self, name):
        cards = (card for key, card in self.cards.items() if key.startswith("target-"))
        return next(card for card in cards if card["text"].split()[0] == name)


def report(project):
    with contextlib.chdir(project.path):
        write_report()
    return Page(project.path / "kernfuzz-report.html")


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    flags = ["--cases", 40, "--max-findings", 1, "--engine", "sampler"]
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), *flags)


@pytest.fixture(scope="module")
def page(run, shared_kernfuzz):
    assert shared_kernfuzz("report", "-o", "page.html").code == 0
    return Page(shared_kernfuzz.path / "page.html")


def test_the_page_loads_nothing_and_a_kernels_text_stays_text(page):
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe", "object"}
    links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
    assert links and links <= {f"#{card}" for card in page.cards}
    assert "url(" not in page.text and "@import" not in page.text
    assert f"ValueError: {HOSTILE}\\x1b" in page.text


def test_a_finding_has_its_heat_map_its_culprit_or_its_winners(run, page):
    tail, stale, mixing = (page.cards[f"finding-{run.finding(n)['id']}"] for n in ("tail", "stale", "mixing"))
    cells = [(a["x"], a["width"], a["class"]) for tag, a in tail["tags"] if tag == "rect"]
    assert cells == [("0", "3", "heat0"), ("3", "1", "heat5")]
    assert [a.get("class") for tag, a in stale["tags"] if tag == "li"] == [None, "victim"]
    assert "Winners of contested rows" in mixing["text"] and "mixed ×" in mixing["text"]
    assert "Culprit" not in tail["text"] and "Winners" not in tail["text"]


def test_a_target_shows_what_its_pass_is_worth(run, page):
    good = page.target("good")
    assert "40 cases on cpu" in good["text"]
    assert f"{run.target('good')['judged_share']:.0%} of elements judged" in good["text"]
    bars = [int(count) for count in re.findall(r"(\d+) cases? up to", good["text"])]
    assert len(bars) == 13 and sum(bars) == 40 - run.target("good")["unjudged"]
    assert "classes met" in good["text"]
    assert "missed: " in page.target("tail")["text"]
    assert [[tag for tag, _ in page.target(name)["tags"]].count("circle") for name in ("good", "tail")] == [
        0,
        1,
    ]
    assert "needs a cuda device" in page.text


def test_a_corpus_alone_gives_a_report_that_names_a_damaged_case(run, shared_kernfuzz, kernfuzz):
    with pytest.raises(HarnessError, match="there is no corpus"):
        report(kernfuzz)
    shutil.copytree(shared_kernfuzz.path / "corpus", kernfuzz.path / "corpus")
    next(kernfuzz.path.glob("corpus/tail/*/case*.json")).write_text("{")
    page = report(kernfuzz)
    assert len(page.cards) == 3 and "No campaign" in page.text and "is not valid JSON" in page.text


def test_a_running_campaign_is_reported_as_far_as_it_has_got(kernfuzz):
    command = [sys.executable, "-m", "kernfuzz", "run", f"{kernfuzz.write(KERNELS)}::good", "--time", "10m"]
    with subprocess.Popen(
        [*command, "--engine", "sampler"], cwd=kernfuzz.path, stdout=subprocess.PIPE
    ) as run:
        try:
            while run.poll() is None and not any(
                json.loads(file.read_text())["targets"][0]["cases"]
                for file in kernfuzz.path.glob(".kernfuzz/campaigns/*.json")
            ):
                time.sleep(0.1)
            page = report(kernfuzz)
        finally:
            run.terminate()
    assert "still running" in page.text and "elements judged" in page.target("good")["text"]


def test_the_heat_map_turns_hot_exactly_beyond_the_budget():
    patches = charts.heat_map([[0.0, 1.0, 1.01, 1e6]]).patches
    assert [patch.level for patch in patches] == [0, 1, 2, 5] and charts.heat_map([]) is None


def test_findings_are_drawn_in_the_order_of_time():
    steps = charts.staircase([Milestone("b", "race", 9, 30.0), Milestone("a", "race", 1, 10.0)], 40.0)
    assert [(x, y, each.id) for x, y, each in steps] == [(0.25, 0.5, "a"), (0.75, 1.0, "b")]
