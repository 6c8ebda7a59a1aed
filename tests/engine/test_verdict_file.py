"""The file through which a worker's verdicts reach the main process."""

import os

import pytest

from kernfuzz.data.verdict import Failure, Kind, Outcome, Verdict, failed
from kernfuzz.workers.process import _scratch_file
from kernfuzz.workers.verdicts import VerdictFile


@pytest.fixture
def descriptor(tmp_path):
    with open(tmp_path / "verdicts", "a+b", buffering=0) as file:
        yield file.fileno()


def passed(seconds, ratio=0.5):
    return Verdict(Outcome.PASSED, ratio=ratio, seconds=seconds)


def test_verdicts_arrive_once_and_in_order_whether_or_not_they_repeat(descriptor):
    writer, reader = VerdictFile(descriptor), VerdictFile(descriptor)
    sent = [passed(1.0), passed(2.0), passed(3.0, 0.7), failed(Failure(Kind.RACE, "race", "")), passed(0.0)]
    taken = []
    for verdict in sent:
        writer.add(verdict)
        taken += reader.take()
    assert (taken, reader.take()) == (sent, [])


@pytest.mark.parametrize("in_memory", [True, False], ids=["as installed", "as in conda's Python"])
def test_a_second_batch_arrives_after_the_first_was_cleared(monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with _scratch_file() as file:
        writer, reader = VerdictFile(file.fileno()), VerdictFile(file.fileno())
        for seconds in (1.0, 2.0):
            reader.clear()
            writer.begin()
            writer.add(passed(seconds))
            assert reader.take() == [passed(seconds)]


def test_a_change_to_a_verdict_does_not_reach_its_repeats(descriptor):
    writer, reader = VerdictFile(descriptor), VerdictFile(descriptor)
    writer.add(passed(1.0))
    reader.take()[0].outcome = Outcome.FAILED
    writer.add(passed(2.0))
    assert reader.take() == [passed(2.0)]


def test_a_verdict_that_is_cut_off_anywhere_waits_for_its_end(descriptor):
    writer, reader = VerdictFile(descriptor), VerdictFile(descriptor)
    sent = [passed(1.0), passed(2.0), passed(3.0, 0.7)]
    for verdict in sent:
        writer.add(verdict)
    content, taken = os.pread(descriptor, 2**16, 0), []
    reader.clear()
    for byte in content:
        os.write(descriptor, bytes([byte]))
        taken += reader.take()
    assert taken == sent


def test_a_batch_does_not_lean_on_the_unread_end_of_the_one_before(descriptor):
    writer, reader = VerdictFile(descriptor), VerdictFile(descriptor)
    writer.add(passed(1.0))
    assert reader.take() == [passed(1.0)]
    writer.add(passed(2.0, 0.7))
    reader.clear()
    writer.begin()
    writer.add(passed(3.0, 0.7))
    assert reader.take() == [passed(3.0, 0.7)]
