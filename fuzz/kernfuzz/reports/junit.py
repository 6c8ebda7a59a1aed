"""JUnit XML: a suite for each target, and a test for each saved case or for a candidate's verdict."""

import re
from xml.etree import ElementTree

from kernfuzz.data.events import ERROR, FAILED, INCONCLUSIVE, KNOWN, SKIPPED, Replayed, Summary, TargetResult
from kernfuzz.reports import text

_ELEMENTS = {FAILED: "failure", ERROR: "error", SKIPPED: "skipped", KNOWN: "skipped"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
# XML forbids these two beside the control characters, even as references.
_NONCHARACTERS = re.compile("[\ufffe\uffff]")


def failure_text(case: Replayed) -> str:
    if case.status != FAILED or case.finding is None:
        return "\n".join([case.detail, *text.unguarded_lines([case])])
    body = (f"  {line}" for line in text.finding_body(case.finding))
    return "\n".join([case.detail, "", f"as saved: {text.headline(case.finding)}", *body])


def _legal(content: str) -> str:
    return _NONCHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.printable(content))


def _add(parent: ElementTree.Element, tag: str, body: str = "", **attributes: str) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {key: _legal(value) for key, value in attributes.items()})
    element.text = _legal(body) or None
    return element


def _as_case(result: TargetResult) -> Replayed:
    return Replayed(
        id="check",
        target=result.name,
        status=ERROR if result.status == INCONCLUSIVE else result.status,
        detail=": ".join(filter(None, [result.verdict, result.reason])),
        finding=result.findings[0].finding if result.findings else None,
        seconds=result.seconds,
        warnings=tuple(result.warnings),
    )


def junit_xml(summary: Summary) -> str:
    """What stopped the replay as a whole is a test with an error, so that a broken job is never green."""
    root = ElementTree.Element("testsuites", name="kernfuzz", time=f"{summary.seconds:.3f}")
    suites: dict[str, ElementTree.Element] = {}
    command = "check" if summary.replayed is None else "replay"
    problems = [
        Replayed(f"{command} {n}", "kernfuzz", ERROR, why) for n, why in enumerate(summary.problems, 1)
    ]
    cases = map(_as_case, summary.targets) if summary.replayed is None else summary.replayed
    for case in [*cases, *problems]:
        if case.target not in suites:
            suites[case.target] = _add(root, "testsuite", name=case.target)
        test = _add(
            suites[case.target], "testcase", classname=case.target, name=case.id, time=f"{case.seconds:.3f}"
        )
        warnings = text.warning_lines(case.warnings)
        if summary.strict and warnings and case.status not in (FAILED, ERROR):
            _add(test, "error", text.strict_warnings(case), message=warnings[0], type="warning")
        elif case.status in _ELEMENTS:
            kind = case.finding.kind if case.status == FAILED and case.finding else case.status
            message = f"{'known: ' * (case.status == KNOWN)}{case.detail}".partition("\n")[0]
            _add(test, _ELEMENTS[case.status], failure_text(case), message=message, type=kind)
        if warnings or case.status not in _ELEMENTS:
            _add(test, "system-out", "\n".join([text.replayed_line(case), *warnings]))
    for group in (root, *suites.values()):
        group.attrib |= {name: str(len(group.findall(f".//{tag}"))) for name, tag in _COUNTS.items()}
    del root.attrib["skipped"]  # JUnit's schema allows it on a suite only
    for suite in suites.values():
        suite.set("time", f"{sum(float(test.attrib['time']) for test in suite):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
