"""Tallies over many runs of one call: who won each contested row, and how many results there were."""

import collections
from collections.abc import Sequence

from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Verdict
from kernfuzz.triage.experiments import Experiments

RUNS, SECONDS = 100, 2.0
SHOWN_ROWS = 4
_NO_WINNER = {-1: "mixed", -2: "none"}
Winners = dict[int, dict[str, int]]


def many_runs(experiments: Experiments, call: Call) -> list[Verdict]:
    """Half of them under stress, which reorders what can be reordered."""
    other = Call(call.target, call.case.with_recipe(stress=not call.case.recipe.stress))
    return [
        *experiments.series(call, RUNS // 2, SECONDS / 2),
        *experiments.series(other, RUNS // 2, SECONDS / 2),
    ]


def tally_winners(verdicts: Sequence[Verdict]) -> Winners:
    tally: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for verdict in verdicts:
        for row, update in verdict.winners.items():
            tally[int(row)][_NO_WINNER.get(update, f"update {update}")] += 1
    return {row: dict(counts.most_common()) for row, counts in sorted(tally.items())}


def describe_winners(winners: Winners) -> list[str]:
    rows = sorted(winners, key=lambda row: ("mixed" not in winners[row], -len(winners[row])))
    lines = [
        f"row {row} in {sum(winners[row].values())} runs: "
        + ", ".join(
            f"{winner} × {count}"
            for winner, count in ({"mixed": 0} | winners[row]).items()
            if winner != "mixed"
        )
        + f"{', ' * (winners[row].keys() != {'mixed'})}mixed × {winners[row].get('mixed', 0)}"
        for row in rows[:SHOWN_ROWS]
    ]
    return lines + [f"and {len(rows) - SHOWN_ROWS} more contested rows"] * (len(rows) > SHOWN_ROWS)


def describe_variation(experiments: Experiments, call: Call, outputs: Sequence[str]) -> str:
    """The note for repeats that differ and are each legal."""
    verdicts = [verdict for verdict in many_runs(experiments, call) if verdict.digest and not verdict.failure]
    results = len({verdict.digest for verdict in verdicts})
    count = (
        f"{results} results in {len(verdicts)} runs"
        if results > 1
        else f"once, and not in {len(verdicts)} more runs"
    )
    names = ", ".join(outputs)
    note = f"legal reordering: {names} differs between identical calls ({count}), always within the budget"
    return "\n".join([note, *describe_winners(tally_winners(verdicts))])
