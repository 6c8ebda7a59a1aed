"""Each way of sharing memory between programs, done wrongly and done right, under several schedules."""

import itertools
import linecache
import random
import re

import pytest
import torch

from kernfuzz.simulator.contests import FIRST_CELLS

triton = pytest.importorskip("triton")
tl = triton.language

SCHEDULES = range(8)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def only(watch):
    (fault,) = watch.faults
    assert fault.kind == "race"
    return fault.message


@triton.jit
def add_at(table, rows, ATOMIC: tl.constexpr):
    place = table + tl.load(rows + tl.program_id(0)) * 4 + tl.arange(0, 4)
    if ATOMIC:
        tl.atomic_add(place, 1.0)
    else:
        old = tl.load(place)
        tl.store(place, old + 1)


def test_a_lost_update_names_both_accesses_and_the_schedule(launch):
    table = torch.zeros(3, 4)
    message = only(launch(add_at, 3, table, torch.tensor([2, 0, 2]), False))
    store = add_at.fn.__code__.co_firstlineno + 7
    assert "program 0 stores table[2, 0] at" in message
    assert f"test_races.py:{store}, and program 2 loads it at" in message
    assert f"test_races.py:{store - 1}; nothing orders them" in message
    assert "the update of program 0 is lost when program 2 loads before it and stores after it" in message
    assert table[:, 0].tolist() == [1, 0, 1]


@triton.jit
def store_at(place, value):
    tl.store(place, value)


@triton.jit
def put_twice(own, shared, STRAY: tl.constexpr):
    store_at(own + tl.program_id(0), tl.program_id(0))
    store_at(shared + STRAY, tl.program_id(0))


@pytest.mark.parametrize(("stray", "kind"), [(0, "race"), (1, "out-of-bounds")])
def test_a_fault_in_a_helper_names_the_call_that_led_to_it(launch, stray, kind):
    (fault,) = launch(put_twice, 2, ints(2), ints(1), stray).faults
    store, call = store_at.fn.__code__.co_firstlineno + 2, put_twice.fn.__code__.co_firstlineno + 3
    assert fault.kind == kind and fault.place.endswith(f":{store}")
    assert re.search(rf"test_races.py:{store} \(called from \S*test_races.py:{call}\)", fault.message)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scatter_races_only_with_duplicates_and_without_atomics(launch, schedule):
    rows, table = torch.tensor([1, 0, 1]), torch.zeros(3, 4)
    assert only(launch(add_at, 3, table.clone(), rows, False, schedule=schedule))
    assert not launch(add_at, 3, table.clone(), torch.tensor([1, 0, 2]), False, schedule=schedule).faults
    assert not launch(add_at, 3, table, rows, True, schedule=schedule).faults
    assert table[:, 3].tolist() == [1, 2, 0]


@triton.jit
def store_pairs(out, values, N: tl.constexpr):
    lane = tl.arange(0, N)
    tl.store(out + lane, tl.load(values + tl.program_id(0) * N + lane))


@pytest.mark.parametrize("cell", [0, FIRST_CELLS - 1, FIRST_CELLS, 4 * FIRST_CELLS - 1])
def test_one_race_is_found_anywhere_among_many_harmless_contests(launch, cell):
    size = 4 * FIRST_CELLS
    values = ints(2, size)
    assert not launch(store_pairs, 2, ints(size), values, size).faults
    values[1, cell] = 1
    assert f"stores out[{cell}] at" in only(launch(store_pairs, 2, ints(size), values, size))


def test_programs_that_never_run_together_still_race(launch):
    rows = torch.arange(40_000)
    assert not launch(add_at, len(rows), torch.zeros(len(rows), 4), rows, False).faults
    rows[-1], table = 0, torch.zeros(len(rows), 4)
    assert "program 39999" in only(launch(add_at, len(rows), table, rows, False))
    assert table[0, 0] == 2  # the result is right


@triton.jit
def locked_add(total, lock, TAKE: tl.constexpr, GIVE: tl.constexpr, SCOPE: tl.constexpr):
    group = tl.program_id(0) % 3
    place = total + group * 8 + tl.arange(0, 8)
    while tl.atomic_cas(lock + group, 0, 1, sem=TAKE, scope=SCOPE) == 1:
        pass
    new = tl.load(place) + 1
    if GIVE == "early":
        tl.atomic_xchg(lock + group, 0)
    tl.store(place, new)
    tl.debug_barrier()
    if GIVE == "store":
        tl.store(lock + group, 0)
    elif GIVE != "early":
        tl.atomic_xchg(lock + group, 0, sem=GIVE, scope=SCOPE)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("orders", [("acq_rel", "acq_rel"), ("acquire", "release")])
def test_a_lock_is_quiet(launch, schedule, orders):
    total = ints(3, 8)
    assert not launch(locked_add, 150, total, ints(3), *orders, "gpu", schedule=schedule).faults
    assert (total == 50).all()


@pytest.mark.parametrize(
    ("flaw", "lacking"),
    [
        (("relaxed", "release", "gpu"), ["acquire"]),
        (("acquire", "relaxed", "gpu"), ["release"]),
        (("acquire", "release", "cta"), ["release", "acquire"]),
        (("acq_rel", "early", "gpu"), []),
        (("acq_rel", "store", "gpu"), []),
    ],
)
def test_a_flawed_lock_races_and_its_weak_atomics_are_named(launch, flaw, lacking):
    for schedule in SCHEDULES:
        faults = launch(locked_add, 6, ints(3, 8), ints(3), *flaw, schedule=schedule).faults
        (message,) = (fault.message for fault in faults if "total[" in fault.message)
        named = re.findall(r'sem="(\w+)" at \S+:(\d+)', message)
        assert [duty for duty, _ in named] == lacking, message
        for duty, line in named:
            assert ("cas" if duty == "acquire" else "xchg") in linecache.getline(__file__, int(line))


@triton.jit
def last_one_sums(parts, counter, out, ORDER: tl.constexpr, ATOMIC: tl.constexpr):
    me, count = tl.program_id(0), tl.num_programs(0)
    if ATOMIC:
        tl.atomic_add(parts, me + 1, sem="relaxed")
    else:
        tl.store(parts + me, me + 1)
    if tl.atomic_add(counter, 1, sem=ORDER) == count - 1:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 16))))
        tl.store(counter, 0)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_split_counter_needs_acquire_and_release(launch, atomic):
    for schedule in SCHEDULES:
        out, counter = ints(1), ints(1)
        assert not launch(
            last_one_sums, 9, ints(16), counter, out, "acq_rel", atomic, schedule=schedule
        ).faults
        assert (out.item(), counter.item()) == (45, 0)
        flawed = launch(last_one_sums, 9, ints(16), counter, out, "relaxed", atomic, schedule=schedule)
        assert "parts[" in only(flawed)  # and not the counter, whose last value it has seen
        assert only(flawed).count('sem="acq_rel" at') == only(flawed).count("sem=") == 1


@triton.jit
def chain(sums, flags, WAIT: tl.constexpr):
    me = tl.program_id(0)
    total = 1
    if me > 0:
        if WAIT == "acquire":
            while tl.atomic_add(flags + me - 1, 0, sem="acquire") == 0:
                pass
        else:
            while tl.load(flags + me - 1, volatile=True) == 0:
                pass
            if WAIT == "fenced":
                tl.atomic_add(flags + me - 1, 0, sem="acquire")
        total += tl.load(sums + me - 1) + tl.load(sums)
    tl.store(sums + me, total)
    tl.atomic_xchg(flags + me, 1, sem="release")


def test_order_passes_along_a_chain_of_flags(launch):
    for schedule, wait in itertools.product(range(3), ["acquire", "fenced"]):
        sums = ints(100)
        assert not launch(chain, 100, sums, ints(100), wait, schedule=schedule).faults
        assert sums.tolist() == list(range(1, 200, 2))
    assert "sums[0]" in only(launch(chain, 5, ints(5), ints(5), "volatile"))


@triton.jit
def zero_then_add(total):
    if tl.program_id(0) == 0:
        tl.store(total, 0)
    tl.atomic_add(total, 1)


@triton.jit
def scoped(counts, SPREAD: tl.constexpr):
    tl.atomic_add(counts + tl.program_id(0) * SPREAD + tl.zeros([4], tl.int32), 1, scope="cta")


def test_an_atomic_for_one_program_is_a_warning_where_others_use_it(launch):
    shared, own = (launch(scoped, 3, ints(3), spread) for spread in (0, 1))
    assert ["whose scope is one program" in each for each in shared.warnings] == [True]
    assert not (shared.faults or own.faults or own.warnings)


def test_an_atomic_whose_result_is_unused_orders_nothing(launch):
    assert not launch(zero_then_add, 1, ints(1)).faults
    for schedule in SCHEDULES:
        assert "the atomic update is lost" in only(launch(zero_then_add, 4, ints(1), schedule=schedule))


@triton.jit
def put(table, rows, values, LANES: tl.constexpr):
    i = tl.program_id(0) * LANES + tl.arange(0, LANES)
    tl.store(table + tl.load(rows + i), tl.load(values + i))


@pytest.mark.parametrize(("programs", "lanes", "who"), [(4, 1, "program 1 stores"), (1, 4, "two lanes of")])
def test_stores_to_one_element_race_unless_equal_or_allowed(launch, programs, lanes, who):
    rows, values = torch.tensor([0, 1, 2, 1]), torch.tensor([5.0, 6.0, 7.0, 8.0])
    message = only(launch(put, programs, torch.zeros(3), rows, values, lanes))
    assert who in message and "table[1]" in message and "it ends as 6.0 or as 8.0" in message
    assert not launch(put, programs, torch.zeros(3), rows, values, lanes, any_order=True).faults
    assert not launch(put, programs, torch.zeros(3), rows, rows + 1.0, lanes).faults


def test_a_truth_that_allows_any_order_does_not_allow_lost_updates(launch):
    assert only(launch(add_at, 2, torch.zeros(1, 4), torch.tensor([0, 0]), False, any_order=True))


@triton.jit
def share(scratch, out, ALL: tl.constexpr):
    if ALL or tl.program_id(0) == 0:
        tl.store(scratch, 7)
    tl.store(out + tl.program_id(0), tl.load(scratch))


def test_a_value_that_every_program_stores_may_be_read_back(launch):
    assert not launch(share, 3, ints(1), ints(3), True).faults
    assert "gets the old value or the new one" in only(launch(share, 3, ints(1), ints(3), False))


@triton.jit
def copy(source, target):
    tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)) + 1)


def test_arguments_that_share_memory_race(launch):
    x = torch.arange(0, 80, 10)
    assert not launch(copy, 4, x, x).faults
    assert not launch(copy, 4, x[:4], x[4:]).faults
    assert "stores target[0]" in only(launch(copy, 4, x, x[1:]))


@triton.jit
def word_and_byte(words, BYTE: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(words, 0x01020304)
    else:
        tl.store(words.to(tl.pointer_type(tl.int8)) + BYTE, 9)


def test_accesses_of_different_widths_race_where_they_overlap(launch):
    assert only(launch(word_and_byte, 2, ints(2), 3))
    assert not launch(word_and_byte, 2, ints(2), 4).faults


@triton.jit
def scripted(memory, script, sink, steps):
    me, seen = tl.program_id(0), 0
    for step in range(steps):
        entry = script + (me * steps + step) * 2
        action, place = tl.load(entry), memory + tl.load(entry + 1)
        if action == 0:
            seen += tl.load(place)
        elif action == 1:
            tl.store(place, 1000 * (me * steps + step + 1))
        else:
            tl.atomic_add(place, 1, sem="relaxed")
    tl.store(sink + me, seen)


def test_the_detector_agrees_with_a_look_at_every_pair(launch):
    draw, verdicts = random.Random(0), set()
    for schedule in range(300):
        programs, steps, cells = draw.randint(2, 4), draw.randint(2, 4), draw.randint(4, 30)
        script = [[(draw.randrange(3), draw.randrange(cells)) for _ in range(steps)] for _ in range(programs)]
        racy = any(
            here == there and (first != second or first == 1)
            for one, other in itertools.combinations(script, 2)
            for (first, here), (second, there) in itertools.product(one, other)
        )
        watch = launch(
            scripted, programs, ints(cells), torch.tensor(script), ints(4), steps, schedule=schedule
        )
        assert bool(watch.faults) == racy, script
        verdicts.add(racy)
    assert verdicts == {False, True}


@triton.jit
def take_a_ticket(counter, tickets):
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_the_schedule_sets_the_order_of_atomics_and_repeats(launch):
    def order(schedule):
        launch(take_a_ticket, 12, ints(1), tickets := ints(12), schedule=schedule)
        return tuple(tickets.tolist())

    assert order(0) == tuple(range(12))
    assert order(5) == order(5) and sorted(order(5)) == list(range(12))
    assert len({order(schedule) for schedule in SCHEDULES}) == len(SCHEDULES)
