"""pytest under `kernfuzz simulate`: a test, or a module, that needs what is not modelled is skipped."""

from collections.abc import Generator
from typing import Any

import pytest

from kernfuzz.declare.options import Skip
from kernfuzz.simulate import inside, journal


def _reason(call: pytest.CallInfo[object] | None, node: str) -> str | None:
    if call is None or call.excinfo is None or isinstance(call.excinfo.value, pytest.skip.Exception):
        return None
    error = call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):  # which stands for an ImportError
        error = error.__cause__ or error
    if reason := inside.why_skipped(error):
        journal.write(journal.Topic.SKIPPED, reason, test=node)
    return reason


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[object]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if reason := _reason(call, item.nodeid):
        skipping = pytest.skip.Exception(f"kernfuzz: {reason}", _use_item_location=True)
        call.excinfo = pytest.CallInfo.from_call(lambda: _throw(skipping), call.when).excinfo
    report = yield
    # A unittest class keeps its exception aside, and it reaches the call only now.
    if report.failed and (reason := _reason(call, item.nodeid)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 1, f"Skipped: kernfuzz: {reason}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: Any, request: Any) -> Generator[None, object, object]:
    """pytest keeps a fixture's failure for its next test, but only one of the kinds that it knows."""
    try:
        return (yield)
    except Skip as reason:
        if int(pytest.version_tuple[0]) >= 9:  # before that, the fixture just runs again
            fixturedef.cached_result = (None, fixturedef.cache_key(request), (reason, reason.__traceback__))
        raise


def _throw(error: BaseException) -> None:
    raise error


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if reason := _reason(getattr(report, "call", None), collector.nodeid):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: kernfuzz: {reason}")
    return report
