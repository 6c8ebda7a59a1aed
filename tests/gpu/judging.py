"""From a command's JSON summary to what is wrong with it. A skip is never a pass."""

from plan import Check

FAULTY = "faulty_"


def _name(entry: dict) -> str:
    return entry.get("target", entry["name"])  # a sweep has a name of its own


def entries(summary: dict) -> list[dict]:
    return summary.get("targets") or summary.get("sweeps") or []


def errors(summary: dict) -> list[str]:
    """What is broken whatever the device."""
    own = [f"{_name(entry)}: {entry['error']}" for entry in entries(summary) if entry.get("error")]
    return own if entries(summary) else summary["errors"] or ["no target was selected"]


def _places(entry: dict) -> list[str]:
    where = entry["where"]  # a run counts cases by place, and a sweep gives the place of each path
    return list(where.values() if "target" in entry else where)


def _faulty(check: Check, entry: dict) -> list[str]:
    if not entry["findings"]:
        return [f"no finding; it is {entry['status']} after {entry['cases']} cases. {entry['reason']}"]
    finding, kinds, need = (
        entry["findings"][0],
        check.kinds.get(entry["name"]),
        check.needs.get(entry["name"]),
    )
    problems = []
    if not finding["where"].startswith(check.where):
        problems.append(f"found on {finding['where']}")
    if kinds and finding["kind"] not in kinds:
        problems.append(f"found as {finding['kind']}, not as {' or '.join(kinds)}: {finding['message']}")
    if need and not any(need in text for text in finding["needs"]):
        problems.append(f"its needs are {finding['needs']}, with no word of {need!r}")
    return problems


def _correct(check: Check, entry: dict) -> list[str]:
    if entry["status"] != "passed":
        found = [f"{finding['kind']}: {finding['message']}" for finding in entry["findings"]]
        return [f"{entry['status']}: {'; '.join(found) or entry.get('reason') or entry['left_out']}"]
    problems = []
    if not (places := _places(entry)) or not all(place.startswith(check.where) for place in places):
        problems.append(f"ran on {sorted(set(places))}")
    if check.command == "run" and entry["cases"] < check.fewest:
        problems.append(f"only {entry['cases']} of {check.fewest} cases ran")
    if (check.whole or check.command == "sweep") and entry["left_out"]:
        problems.append(f"left out {entry['left_out']}")
    if any(each["required"] and each["status"] == "skipped" for each in entry.get("criteria", ())):
        problems.append("a required criterion was skipped")
    return problems


def _candidate(check: Check, entry: dict) -> list[str]:
    if entry["verdict"] != entry["name"].replace("_", "-"):
        return [f"it is called {entry['verdict']}: {entry['reason']}"]
    return _correct(check, entry) if entry["verdict"] == "right" else []


def disappointments(check: Check, summary: dict) -> list[str]:
    problems = list(summary["errors"])
    for entry in entries(summary):
        judge = _candidate if "verdict" in entry else _faulty if _name(entry).startswith(FAULTY) else _correct
        problems += [f"{_name(entry)}: {problem}" for problem in judge(check, entry)]
    return problems
