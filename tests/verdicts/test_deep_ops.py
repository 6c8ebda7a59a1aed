"""What a user sees of the judge: estimates, the sample, allowances, tied maxima, and too large a truth."""

import re
import subprocess
import sys

import numpy as np

import kernfuzz as kf
from kernfuzz.checks.judge import SAMPLED_CASES
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.phase import PhaseClock

RECURRENCE = """
    TOKENS = kf.Dim("tokens", 72, 96)

    def rows(seed):  # shrinking cannot make these plain enough for the bound
        return kf.Derived(lambda tokens: np.random.default_rng(seed).normal(size=(tokens, 8)))

    def delta(k, v, forget=0.0):
        k = k / np.sqrt((k * k).sum(-1, keepdims=True))
        state, out = np.zeros((8, 8), k.dtype), []
        for index in range(len(k)):
            state = state + np.outer(k[index], v[index] - k[index] @ state)
            out.append(k[0] @ state * (1 - forget * (index >= 80)))
        return np.stack(out)

    rule = kf.op(tokens=TOKENS, k=rows(0), v=rows(1))(lambda k, v: delta(k, v))
    right = kf.target(rule, backend="numpy", name="right")(lambda k, v: delta(k, v))
    wrong = kf.target(rule, backend="numpy", name="wrong")(lambda k, v: delta(k, v, 0.01))
"""


def test_a_small_fault_late_in_a_recurrence_is_found_by_an_estimate_that_replays(kernfuzz):
    file = kernfuzz.write(RECURRENCE)
    result = kernfuzz("run", file, "--cases", 60, "--max-findings", 1)
    right, finding = result.target("right"), result.finding("wrong")
    assert right["status"] == "passed", result.output
    assert right["judged_share"] > 0.99
    assert finding["dims"] == {"tokens": 81}
    assert "the ± is an estimate, confirmed by 16 noisy reruns" in finding["message"]
    replay = kernfuzz("replay", file)
    assert replay.code == 1 and finding["message"] in replay.json["cases"][0]["detail"]


def test_a_long_run_measures_a_sample(kernfuzz):
    file = kernfuzz.write("""
        scaled = kf.op(x=kf.Tensor(kf.Dim("n", 1, 512), values=["normal"]))(lambda x: x * 0.3)

        @kf.target(scaled, backend="numpy")
        def right(x):
            return x * np.float32(0.3)
    """)
    result = kernfuzz("run", file, "--cases", 500, "--engine", "sampler")
    right = result.target("right")
    assert 100 <= right["sampled"] < right["cases"] / 2 and right["judged_share"] == 1
    assert f"judged in a sample of {right['sampled']}" in result.output


def test_a_pass_names_the_loosest_of_several_outputs(kernfuzz):
    file = kernfuzz.write("""
        def both(x):
            return {"tight": x * 0.3, "loose": (x + 1000.1) - 1000}

        X = kf.Tensor(16, values=["normal"])
        pair, single = kf.op(x=X)(both), kf.op(x=X)(lambda x: x * 0.3)
        two = kf.target(pair, backend="numpy", name="two")(both)
        one = kf.target(single, backend="numpy", name="one")(lambda x: x * 0.3)
    """)
    output = kernfuzz("run", file, "--cases", 20).output
    loose, tight = map(float, re.findall(r"could have been off by (\S+)% in float32, and passed", output))
    assert 1e-5 < tight < 1e-3 and 0.01 < loose < 1, output
    assert re.findall(r"the loosest is most often (\w+)", output) == ["loose"]


def test_the_loosest_output_is_that_of_the_loosest_dtype(kernfuzz):
    file = kernfuzz.write("""
        def both(x, wide):
            return {"narrow": x * 0.3, "wide": wide + 2e3 - 2e3}

        X, WIDE = kf.Tensor(16, values=["normal"]), kf.Tensor(16, values=["normal"], dtype="float32")
        kf.target(
            kf.op(x=X, wide=WIDE)(both), backend="numpy", name="two",
            dtypes=["float32", "float16", "bfloat16"], precision=kf.Precision(compute="float32"),
        )(lambda x, wide: {"narrow": (np.float32(x) * 0.3).astype(x.dtype), "wide": wide + 2e3 - 2e3})
    """)
    assert "the loosest is most often narrow" in kernfuzz("run", file, "--cases", 100).output


def test_a_case_outside_the_sample_is_checked_as_closely():
    errors = [0.0] * (SAMPLED_CASES + 2) + [3e-6]
    scaled = kf.op(x=kf.Tensor(64, values=["normal"]))(lambda x: x * 0.3)
    target = kf.target(scaled, backend="numpy", name="late")(lambda x: x * np.float32(0.3 + errors.pop(0)))
    runner, space = Runner({"late": target}, "cpu", PhaseClock()), space_of(target, NO_MEMORY_LIMIT)
    cases = [Case(plain_recipe(space, "float32", {}, seed)) for seed in range(len(errors))]
    *_, unsampled, wrong = (runner.run(Call("late", case)) for case in cases)
    assert not unsampled.sampled and not unsampled.failure
    assert wrong.failure.kind == "mismatch"


def test_an_experiment_works_out_a_budget_only_for_a_result_that_needs_one():
    errors = [0.0, 3e-6]
    scaled = kf.op(x=kf.Tensor(64, values=["normal"]))(lambda x: x * 0.3)
    target = kf.target(scaled, backend="numpy", name="late")(lambda x: x * np.float32(0.3 + errors.pop(0)))
    runner, space = Runner({"late": target}, "cpu", PhaseClock()), space_of(target, NO_MEMORY_LIMIT)
    case = Case(plain_recipe(space, "float32", {}))
    close, wrong = (runner.run(Call("late", case), detail=True) for _ in range(2))
    assert close.checked_something and close.slack is None
    assert wrong.ratio > 1 and wrong.damage != close.damage != ""


def test_a_pass_counts_the_allowances_that_it_used(kernfuzz):
    file = kernfuzz.write("""
        largest = kf.op(x=kf.Tensor(32, values=["counts"]))(lambda x: x.argmax())
        first = kf.target(largest, backend="numpy", name="first")(lambda x: x.argmax())
        last = kf.target(largest, backend="numpy", name="last")(lambda x: 31 - x[::-1].argmax())
    """)
    result = kernfuzz("run", file, "--cases", 20)
    assert result.code == 0, result.output
    assert (result.target("first")["allowances"], result.target("last")["allowances"]) == (
        {},
        {"tied index": 20},
    )
    assert len(re.findall("allowances used: tied index", result.output)) == 1


def test_a_pass_names_an_allowance_that_would_loosen_it_much_though_no_case_needed_it(kernfuzz):
    file = kernfuzz.write("""
        def scan(x, g, exp=np.exp, stack=np.stack):
            state, out = x[0], []
            for row, gate in zip(x, exp(g)):
                out.append(state := state * gate + row)
            return stack(out)

        rows = dict(values=["normal"], scale=1.0)
        op = kf.op(x=kf.Tensor(64, 8, **rows), g=kf.Tensor(64, 8, high=0, **rows))(lambda x, g: scan(x, g))

        def kernel(x, g):
            import torch

            return scan(x.float(), g.float(), torch.exp, torch.stack).to(x.dtype)

        options = dict(backend="torch", dtypes=["bfloat16"], precision=kf.Precision(compute="bfloat16"))
        gates = kf.target(op, name="gates", grads=["g"], **options)(kernel)
        forward = kf.target(op, name="forward", **options)(kernel)
    """)
    result = kernfuzz("run", file, "--cases", 12)
    assert result.code == 0 and not result.target("gates")["allowances"], result.output
    (note,) = result.target("gates")["notes"]
    assert re.search(r'"cancelled gate" would let .* grad_g in bfloat16 by (\d\d%|its whole value)$', note)
    assert not result.target("forward")["notes"]


def test_a_gradient_given_whole_to_each_tied_maximum_is_found_and_has_a_script(kernfuzz):
    file = kernfuzz.write("""
        largest = kf.op(x=kf.Tensor(kf.Dim("n", 1, 9), values=["counts"]))(lambda x: x.max(keepdims=True))
        each = kf.target(largest, backend="numpy", name="each", grads=["x"])(lambda x: x.max(keepdims=True))
        one = kf.target(largest, backend="numpy", name="one", grads=["x"])(lambda x: x.max(keepdims=True))

        @each.backward
        def _(grad_out, x):
            return {"x": grad_out * (x == x.max())}

        @one.backward
        def _(grad_out, x):
            return {"x": grad_out * (np.arange(len(x)) == x.argmax())}
    """)
    result = kernfuzz("run", file, "--cases", 60, "--max-findings", 1)
    finding = result.finding("each")
    assert result.target("one")["status"] == "passed"
    assert finding["dims"] == {"n": 2} and "do not add up to the whole" in finding["message"]
    written = kernfuzz("repro", finding["id"], file, "-o", "script.py")
    assert written.code == 0, written.output
    done = subprocess.run([sys.executable, "script.py"], cwd=kernfuzz.path, capture_output=True, text=True)
    assert done.returncode == 1 and "grad_x over ties" in done.stdout + done.stderr


def test_a_truth_whose_steps_outgrow_the_memory_limit_is_refused_with_the_way_out(kernfuzz):
    file = kernfuzz.write("""
        @kf.op(x=kf.Tensor(256, 256, values=["normal"]))
        def long(x):
            for _ in range(2000):
                x = x * 0.999
            return x

        kernel = kf.target(long, backend="numpy", name="kernel")(lambda x: x)
    """)
    result = kernfuzz("run", file, "--cases", 2, "--memory-limit", "1GiB", timeout=120)
    assert (result.code, result.target("kernel")["status"]) == (2, "inconclusive")
    assert "take over 512 MiB: lower the largest sizes, or raise --memory-limit" in " ".join(
        result.output.split()
    )


def test_a_derived_input_that_has_no_value_is_not_put_to_the_kernel(kernfuzz):
    file = kernfuzz.write("""
        RAW = kf.Tensor(4, 2, values=["normal", "sparse"])

        def target(name, derive):
            running = kf.op(raw=RAW, k=kf.Derived(derive))(lambda k: k.cumsum(0))
            # As a product with a triangle, it spreads a NaN to the rows before.
            return kf.target(running, backend="numpy", name=name)(lambda k: np.tri(4, dtype=k.dtype) @ k)

        def unit(raw):
            return raw / abs(raw).sum(-1, keepdims=True)

        undefined = target("undefined", unit)
        guarded = target("guarded", lambda raw: np.nan_to_num(unit(raw)))
        padded = target("padded", lambda raw: np.where(raw == 0, np.nan, raw))
    """)
    result = kernfuzz("run", file, "--cases", 40, "--max-findings", 1)
    undefined, guarded = result.target("undefined"), result.target("guarded")
    assert undefined["status"] == "passed" and "the derived input k would be NaN" in result.output
    assert (guarded["status"], guarded["left_out"]) == ("passed", {})
    assert result.finding("padded")["kind"] == "nonfinite"
