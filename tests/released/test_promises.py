"""What each release offered and stored still works. A folder beside this file holds one release's own files.

docs/architecture.md says how such a folder is made.
"""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest

from kernfuzz.corpus.format import encode_inputs, encode_json
from kernfuzz.corpus.store import Corpus

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
MENDED = os.environ | {"MENDED": "1"}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, kernfuzz):
    """Copies the release's project into the scratch folder, and reads its JSON files."""
    shutil.copytree(request.param, kernfuzz.path, dirs_exist_ok=True)
    return lambda name: json.loads(next(request.param.glob(name)).read_text())


@pytest.fixture(scope="module")
def today():
    from kernfuzz.cli.commands import app

    return runpy.run_path(str(HERE / "surface.py"))["surface"](app)


def breaks(old, new):
    """Whether some call that fits the old parameters would not fit, or not mean the same, with the new."""
    positional = [each for each in old if " POSITIONAL" in each]
    added = [each for each in new if each not in old]
    return (
        new[: len(positional)] != positional
        or not set(old) <= set(new)
        or any(each.endswith(" required") and " VAR_" not in each for each in added)
    )


def lost(old, new, *, values, path=""):
    """The places where a JSON document lacks something of an older one: a key or a type, or else a value."""
    if isinstance(old, dict) and isinstance(new, dict):
        free = not values and path.endswith(("where", "slack", "ratios", "left_out", "refused"))
        keys = () if free else old
        return [p for k in keys for p in lost(old[k], new.get(k, ...), values=values, path=f"{path}.{k}")]
    if isinstance(old, list) and isinstance(new, list) and (len(old) == len(new) or not values):
        return [p for a, b in zip(old, new, strict=False) for p in lost(a, b, values=values, path=path)]
    return [] if (old == new if values else type(old) is type(new)) else [path]


def test_the_comparisons_notice_a_break():
    old = ["a POSITIONAL_OR_KEYWORD required", "b KEYWORD_ONLY 1"]
    assert not breaks(old, [*old, "c KEYWORD_ONLY None"])
    for new in (old[:1], [old[0], "b KEYWORD_ONLY 2"], [*old, "c KEYWORD_ONLY required"]):
        assert breaks(old, new)
    assert lost({"a": [{"b": 1}], "c": 1}, {"a": [{}], "c": 2}, values=False) == [".a.b"]
    assert lost({"a": [1], "c": 1}, {"a": [], "c": 2, "d": 0}, values=True) == [".a", ".c"]


def test_every_public_name_takes_the_arguments_that_it_took(release, today):
    names = release("surface.json")["names"]
    assert not names.keys() - today["names"].keys()
    assert not [name for name, old in names.items() if breaks(old, today["names"][name])]


def test_every_command_flag_and_setting_is_still_there(release, today):
    old = release("surface.json")
    assert not [
        (c, flag) for c, flags in old["flags"].items() for flag in flags if flag not in today["flags"][c]
    ]
    assert set(old["settings"]) <= set(today["settings"])


def test_each_saved_case_opens_whole(release, kernfuzz):
    corpus = Corpus(kernfuzz.path / "corpus")
    findings = [corpus.load(folder) for folder in corpus.folders()]
    for finding, folder in zip(findings, corpus.folders(), strict=True):
        stored = json.loads(next(folder.glob("case*.json")).read_text())
        assert not lost(stored, json.loads(encode_json(finding)), values=True)
        assert encode_inputs(finding) == (folder / "inputs.safetensors").read_bytes()
    assert any(len(finding.calls) > 1 for finding in findings)
    assert any(finding.digests[-1].keys() - finding.victim.case.literals.keys() for finding in findings)
    assert any(finding.known for finding in findings)
    assert any(finding.victim.case.swept for finding in findings)


def test_the_corpus_replays_as_it_did_and_passes_once_mended(release, kernfuzz):
    before, result, old = kernfuzz.files("corpus"), kernfuzz("replay"), release("replay.json")
    assert result.code == old["exit_code"] == 1
    assert not lost(old, result.json, values=False)
    assert not lost(old["cases"], result.json["cases"], values=True)
    mended = kernfuzz("replay", env=MENDED)
    assert mended.code == 0, mended.output
    assert [case["status"] for case in mended.json["cases"]] == [
        {"failed": "passed", "known": "fixed"}[case["status"]] for case in old["cases"]
    ]
    assert kernfuzz.files("corpus") == before


def test_the_report_shows_every_case_and_the_campaign(release, kernfuzz):
    result, campaign = kernfuzz("report"), release("state/campaigns/*.json")
    assert result.code == 0 and "warning" not in result.output, result.output
    page = (kernfuzz.path / "kernfuzz-report.html").read_text()
    assert campaign["id"] in page
    assert all(case["id"] in page for case in release("replay.json")["cases"])
    assert all(f"{target['cases']:,} case" in page for target in campaign["targets"])
    assert "cols at least 65" in page


def test_the_campaign_resumes_and_the_summary_keeps_its_keys(release, kernfuzz):
    old = release("state/campaigns/*.json")
    ids = [folder.name for folder in kernfuzz.path.glob("corpus/*/*")]
    result = kernfuzz("run", "--resume", "--cases", 40, "--max-findings", 1)
    assert result.code == 1 and f"resuming campaign {old['id']}" in result.output, result.output
    new = json.loads((kernfuzz.path / "state" / "campaigns" / f"{old['id']}.json").read_text())
    assert (new["seed"], new["runs"]) == (old["seed"], old["runs"] + 1)
    for was, now in zip(old["targets"], new["targets"], strict=True):
        assert now["cases"] == was["cases"] + result.target(was["name"])["cases"]
        assert now["status"] == was["status"] and now["findings"] == was["findings"]
        assert set(was["classes"]) <= set(now["classes"])
    assert sorted(folder.name for folder in kernfuzz.path.glob("corpus/*/*")) == sorted(ids)
    assert not lost(release("run.json"), result.json, values=False)


def test_a_sweep_gives_the_same_case_and_keys(release, kernfuzz):
    old, result = release("sweep.json"), kernfuzz("sweep", "--json", "summary.json")
    assert result.code == old["exit_code"] == 1
    assert not lost(old, result.json, values=False)
    was, now = old["sweeps"][0], result.json["sweeps"][0]
    assert [each["id"] for each in now["findings"]] == [each["id"] for each in was["findings"]]
    assert not lost(was["criteria"], now["criteria"], values=True)
