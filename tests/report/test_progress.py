"""The line that a long run prints now and then."""

from kernfuzz.data import events
from kernfuzz.reports import terminal


def test_a_failure_that_is_still_being_shrunk_is_counted(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", 0)
    report = terminal.Terminal()
    report(events.Progress("scan", 3, 0))
    assert "0 findings; now scan" in capsys.readouterr().out
    report(events.Examining("scan", 4, "mismatch"))
    report(events.Progress("scan", 4, 0))
    assert "0 findings, 1 failure to shrink; now scan" in capsys.readouterr().out
