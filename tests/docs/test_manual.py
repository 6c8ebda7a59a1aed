"""The manual is whole and current, and its snippets run.

The Python blocks of a page are one file, in their order. A block with `title="name"` is a file of its own.
One marked `excerpt` is part of something else, or needs what the tests lack, and is only parsed.
"""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from kernfuzz.cli.commands import app

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]}
TUTORIAL = DOCS / "tutorial.md"
BLOCK = re.compile(r"^```(\w*) ?(.*)\n((?:.*\n)*?)```$", re.MULTILINE)

# Targets of different pages may share a name, which one run does not allow.
RENAMING = """
for _each in globals().get("__kernfuzz_targets__", []):
    _each.name = f"{__name__}.{_each.name}"
"""


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page]))


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def title_of(info):
    return match[1] if (match := re.fullmatch(r'title="(.+)"', info)) else None


def source_of(page):
    return "\n\n".join(
        text for kind, info, text in BLOCK.findall(PAGES[page]) if (kind, info) == ("python", "")
    )


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in links_in(page):
            other = (page.parent / path).resolve() if path else page
            if not other.exists() or (anchor and anchor not in anchors_in(other)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_index_lists_every_page():
    listed = {path for path, _ in links_in(DOCS / "README.md")}
    assert {page.name for page in PAGES} - listed == {"README.md"}


def test_the_api_reference_is_current():
    written = "\n\n".join(runpy.run_path(str(DOCS / "api.py"))["paragraphs"]()) + "\n"
    assert PAGES[DOCS / "api.md"] == written, "run `make docs`"


def test_every_command_in_a_block_parses():
    blocks = [block for text in PAGES.values() for block in BLOCK.findall(text)]
    lines = [
        line
        for *_, text in blocks
        for line in re.findall(r"(?:^|\$ |run: |replay: )kernfuzz (.*)", text, re.MULTILINE)
    ]
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)
    for kind, _, text in blocks:
        if kind == "python":
            ast.parse(text)


def test_the_targets_of_every_page_run(kernfuzz):
    files = []
    for page in PAGES.keys() - {TUTORIAL}:
        for _, info, text in BLOCK.findall(PAGES[page]):
            if title := title_of(info):
                (kernfuzz.path / title).write_text(text, "utf-8")
        if source := source_of(page):
            files.append(f"page_{page.stem.replace('-', '_')}.py")
            (kernfuzz.path / files[-1]).write_text(source + RENAMING, "utf-8")
    run = kernfuzz("run", *sorted(files), "--cases", 4, "--workers", 1, "--engine", "sampler")
    assert run.json["errors"] == [], run.output
    assert {target["name"].partition(".")[0] + ".py" for target in run.json["targets"]} == set(files)
    assert {target["status"] for target in run.json["targets"]} == {"passed"}, run.output


def test_the_tests_on_the_page_about_ci_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page_ci.py").write_text(source_of(DOCS / "ci.md"), "utf-8")
    tests = [value for name, value in runpy.run_path("page_ci.py").items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test()


def without_figures(line):
    """Ids, counts, times and drawn values differ between machines."""
    return " ".join(re.sub(r"\b[0-9a-f]{10}\b|-?\d[\d.,e+-]*", "#", line).split())


def test_the_tutorial_goes_as_it_says(kernfuzz):
    pytest.importorskip("triton")
    codes = []
    for kind, info, text in BLOCK.findall(PAGES[TUTORIAL]):
        file = kernfuzz.path / (title_of(info) or "")
        if kind == "diff":
            before, after = ("".join(re.findall(f"(?m)^[{sign} ](.*\n)", text)) for sign in "-+")
            assert before in file.read_text()
            file.write_text(file.read_text().replace(before, after))
        elif title_of(info):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        elif kind == "console":
            command, *shown = text.splitlines()
            result = kernfuzz(*shlex.split(command.removeprefix("$ kernfuzz")))
            printed = iter(map(without_figures, result.output.splitlines()))
            for start in (without_figures(line) for line in shown if line.strip() != "..."):
                assert any(line.startswith(start) for line in printed), (start, result.output)
            codes.append(result.code)
    assert codes == [1, 1, 0, 0, 0]


def test_the_readme_opens_with_the_tutorial_s_kernel_and_finding():
    shown = [text for kind, _, text in BLOCK.findall(PAGES[ROOT / "README.md"]) if kind in ("python", "text")]
    assert len(shown) == 2
    assert all(text in PAGES[TUTORIAL] for text in shown)
