"""The pytest plugin. Every pytest run loads this, so it imports the engine only under --kernfuzz."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernfuzz")
    group.addoption("--kernfuzz", action="store_true", help="Add a test for each case in the corpus.")
    group.addoption(
        "--kernfuzz-targets",
        action="append",
        metavar="TARGETS",
        help="Only these targets' cases. May be repeated. Default: targets in [tool.kernfuzz].",
    )
    group.addoption("--kernfuzz-corpus", metavar="DIR", help="Default: corpus in [tool.kernfuzz].")
    group.addoption("--kernfuzz-device", metavar="D", help="Default: an accelerator if there is one.")
    group.addoption("--kernfuzz-skips-as-errors", action="store_true", help="Fail a case that cannot run.")
    group.addoption("--kernfuzz-strict", action="store_true", help="As `kernfuzz replay --strict`.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernfuzz: a saved case, collected by --kernfuzz")


# First, so that -k and -m select among the cases too.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    if any(value for name, value in vars(session.config.option).items() if name.startswith("kernfuzz")):
        from kernfuzz.testing.saved_cases import SavedCases

        items.extend(session.genitems(SavedCases.from_parent(session, name="kernfuzz", nodeid="kernfuzz")))
