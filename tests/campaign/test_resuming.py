"""The stored campaign, and going on with it."""

import json
import shutil

import attrs
import pytest

from kernfuzz import config
from kernfuzz.campaign.checkpoint import Checkpoint
from kernfuzz.errors import HarnessError
from kernfuzz.state.folder import KEPT_BRIEF, StateFolder
from kernfuzz.state.record import CampaignRecord, TargetRecord

# As the first release wrote it. Later ones must read it, so it never changes.
FORMAT_1 = """{"format":1,"id":"first","seed":7,"runs":1,"updated":1798187761.853,"seconds":7.4,
"seconds_left":52.6,"finished":false,"corpus":"../corpus","targets":[{"name":"good","status":"failed",
"reason":"","cases":777,"unjudged":19,"seconds":1.9,"judged_share":0.97,"where":{"cpu":777},
"ratios":{"-12":758},"classes":["dtype: float32","layout x: dense"],"missed":["size n: 1"],"pairs":["2","0"],
"possible_pairs":3,"elites":[{"ratio":0.5,"recipe":{"dtype":"float32","dims":{"n":6,"d":128},"options":{},
"arrays":{"x":{"pattern":"integers","seed":21,"scale":0,"layout":"dense","special":"none"}},"poison":"nan",
"guard":"nan","reuse":false,"stress":false}}],
"findings":[{"id":"9848f0125b","kind":"mismatch","case":15,"seconds":0.4}]}]}"""


@pytest.fixture
def state(kernfuzz):
    return StateFolder(kernfuzz.path / ".kernfuzz")


@pytest.fixture
def resume(state, monkeypatch):
    monkeypatch.chdir(state.root.parent)

    def checkpoint(names=("good",), campaign=None, **flags):
        options = attrs.evolve(config.resolve(**flags), resume=True, campaign=campaign)
        return Checkpoint(options, names, lambda event: None, 0)

    return checkpoint


def store(state, text, name="first"):
    (state.root / "campaigns").mkdir(parents=True, exist_ok=True)
    (state.root / "campaigns" / f"{name}.json").write_text(text)


def test_a_resumed_campaign_adds_new_cases_to_its_totals(kernfuzz, declare, logged, state):
    first = kernfuzz("run", declare(), "--cases", 60, "--seed", 5)
    before, (campaign,) = logged(clear=True), state.ids()
    pairs = state.load(campaign).targets[0].met_pairs()
    second = kernfuzz("run", "kernels.py", "--cases", 40, "--resume")
    assert len(set(before) & set(logged())) < 10
    assert state.ids() == [campaign]
    record = state.load(campaign)
    assert (record.seed, record.runs, record.finished) == (5, 2, True)
    assert [target.cases for target in record.targets] == [100, 100]
    assert record.targets[0].met_pairs() > pairs
    assert (second.finding("bad")["id"], second.finding("bad")["found_at"]) == (first.finding("bad")["id"], 1)
    assert len(record.targets[1].findings) == 1


RARE = """
CALLS = []

@kf.target(double, backend="numpy", max_elements=2**14, examples=EXAMPLES)
def rare(x):
    CALLS.append(x.shape == (437, 3))
    return x * 2 + (CALLS[-1] and FAULT)
"""


def rare(fault, *, met=False):
    """Wrong at one size, which only an example meets."""
    examples = '[kf.Example(dims={"n": 437, "d": 3})] * 4' if met else "[]"
    return RARE.replace("EXAMPLES", examples).replace("FAULT", fault)


def test_a_resumed_campaign_forgets_no_finding_that_still_fails(kernfuzz, declare, state):
    def resumed(source, name="rare"):
        return kernfuzz("run", f"{declare(source)}::{name}", "--campaign", state.ids()[0], "--cases", 20)

    found = kernfuzz("run", f"{declare(rare('1', met=True))}::rare", "--cases", 20).finding("rare")["id"]
    shutil.rmtree(kernfuzz.path / "corpus")  # as in a new checkout
    assert resumed(rare("0")).code == 0 and not list(kernfuzz.path.glob("corpus/*/*"))
    assert resumed(rare("1")).finding("rare")["id"] == found

    (saved,) = kernfuzz.path.glob("corpus/rare/*/*.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"repeats": 12}))
    assert kernfuzz("corpus", "rename", "rare", "scarce").code == 0
    late = rare("sum(CALLS) > 9").replace("def rare", "def scarce")
    assert resumed(late, "scarce").code == 1

    narrowed = resumed(late.replace("examples=[]", 'dims={"n": kf.Dim("n", 1, 9)}'), "scarce")
    assert any(f"finding {found}" in gap for gap in narrowed.target("scarce")["unexamined"])


def test_the_record_has_the_status_that_strict_gave(kernfuzz, declare, state):
    assert kernfuzz("run", f"{declare()}::good", "--cases", 3, "--strict").code == 2
    assert state.load(state.ids()[0]).targets[0].status == "inconclusive"


def test_the_record_grows_while_the_run_goes_on(declare, start, state, resume):
    run = start(f"{declare()}::good", "--time", "1h")
    run.until(lambda: state.ids() and state.load(state.ids()[0]).targets[0].cases)
    (campaign,) = state.ids()
    assert state.is_running(campaign) and 3000 < state.load(campaign).seconds_left < 3600
    assert resume().earlier.id != campaign
    with pytest.raises(HarnessError, match="still running"):
        resume(campaign=campaign)


def test_format_1_opens_and_resumes(kernfuzz, declare, state):
    store(state, FORMAT_1)
    assert state.load("first").targets[0].met_pairs() == {("dtype: float32", "layout x: dense")}
    assert kernfuzz("run", f"{declare()}::good", "--campaign", "fir", "--cases", 23).code == 0
    (target,) = state.load("first").targets
    assert (target.cases, target.elites[0].ratio, target.findings[0].case) == (800, 0.5, 15)


def test_the_time_left_goes_before_the_project_but_not_before_a_flag(state, resume):
    store(state, FORMAT_1)
    (state.root.parent / "pyproject.toml").write_text("[tool.kernfuzz]\ntime = '1h'")
    assert resume().options.seconds == 52.6
    assert resume(time="2m").options.seconds == 120
    store(state, FORMAT_1.replace("52.6", "null"))
    assert resume().options.seconds == 3600


def test_resume_takes_a_campaign_of_the_same_targets(state, resume):
    for name in ("good", "other"):
        state.save(CampaignRecord(id=f"of-{name}", seed=1, runs=1, targets=[TargetRecord(name=name)]))
    assert resume(["good"]).earlier.id == "of-good"
    assert resume(["new"]).earlier.runs == 0
    with pytest.raises(HarnessError, match="several campaigns"):
        resume(campaign="of-")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FORMAT_1[:100], "not valid JSON"),
        ("[]", "not a kernfuzz campaign"),
        (json.dumps({"format": 2}), "upgrade"),
        (FORMAT_1.replace('"seed":7', '"seed":"x"'), "malformed"),
        (FORMAT_1.replace('["2","0"]', '["2"]'), "pairs do not fit"),
    ],
    ids=range(5),
)
def test_a_damaged_record_is_named(state, resume, text, complaint):
    store(state, text)
    with pytest.raises(HarnessError, match=rf"first\.json .*{complaint}"):
        resume()


def test_only_old_and_brief_campaigns_are_pruned(state):
    state.save(CampaignRecord(id="long", seed=1, seconds=3600))
    for number in range(KEPT_BRIEF + 5):
        state.save(CampaignRecord(id=f"brief-{number:02}", seed=1, seconds=1))
    state.prune()
    assert "long" in state.ids() and KEPT_BRIEF - 1 <= len(state.ids()) - 1 <= KEPT_BRIEF
