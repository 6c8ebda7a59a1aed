"""What `kf.pair` makes of an example. Nothing here runs a kernel."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernfuzz as kf
from kernfuzz.declare.target import DECLARED
from kernfuzz.generate.profile import profile_of
from kernfuzz.pairing.writing import Writer
from kernfuzz_oracles import Discard


def normal(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape)), **options)


def paired(reference, example, kernel=None, **options):
    return kf.pair(kernel or reference, reference, example=example, name="t", **options)


def inputs_of(target):
    writer = Writer({}, target.op.dims)
    return {name: writer.source(spec).removeprefix("kf.") for name, spec in target.inputs.items()}


def rms(x, w, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * w


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def rotary(x, cos):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos, second * cos], -1)


def segment_sums(x, bounds):
    return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(bounds)])


def masked(x, lengths):
    return x * (torch.arange(x.shape[1]) < lengths[:, None])


STEPS = "Derived(lambda {0}: {0}[1:] - {0}[:-1])"
INFERRED = {
    "equal sizes": (rms, (normal(4, 8), normal(8)), ["Tensor(X_0, X_1)", "Tensor(X_1)"]),
    "a square by accident": (rms, (normal(8, 8), normal(8)), ["Tensor(X_0, X_1)", "Tensor(X_1)"]),
    "an option": (rms, (normal(4, 8), normal(8), 0.5), ["Tensor(X_0, X_1)", "Tensor(X_1)", "Choice(0.5)"]),
    "several examples": (
        rms,
        [(normal(1, 8), normal(8), 0.5), (normal(4, 6), normal(6), 1.0)],
        ["Tensor(X_0, X_1)", "Tensor(X_1)", "Choice(1.0, 0.5)"],
    ),
    "None among the options": (
        lambda x, eps, unused: x + (eps or 0),
        [(normal(4), None, None), (normal(4), 0.5, None)],
        ["Tensor(X_0)", "Choice(None, 0.5)"],
    ),
    "square matrices": (lambda a, b: a @ b, (normal(8, 8),) * 2, ["Tensor(A_0, A_1)", "Tensor(A_1, B_1)"]),
    "a square at two sizes": (
        lambda a, b: a @ b,
        [(normal(8, 8), normal(8, 3)), (normal(5, 5), normal(5, 3))],
        ["Tensor(A_0, A_0)", "Tensor(A_0, B_1)"],
    ),
    "a square that must be one": (lambda a: a @ a, normal(8, 8), ["Tensor(A_0, A_0)"]),
    "keys as long as the queries": (attention, (normal(2, 8, 8),) * 3, ["Tensor(Q_0, Q_1, Q_2)"] * 3),
    "grouped heads": (
        lambda q, k: q * k.repeat_interleave(q.shape[1] // k.shape[1], 1),
        (normal(5, 32), normal(5, 8)),
        ["Tensor(Q_0, K_1 * Q_1_PER_K_1)", "Tensor(Q_0, K_1)"],
    ),
    "slots of a paged cache": (
        lambda cache, slot: cache[slot // cache.shape[1], slot % cache.shape[1]],
        (normal(5, 4), torch.tensor([0, 17, 7])),
        ["Tensor(CACHE_0, CACHE_1)", "Indices(SLOT_0, below=CACHE_0 * CACHE_1)"],
    ),
    "a broadcast axis": (
        lambda x, b: x + b,
        (normal(4, 8), normal(1, 8)),
        ["Tensor(X_0, X_1)", "Tensor(1, X_1)"],
    ),
    "a size in the code": (lambda x: x.view(-1, 8) + x, normal(4, 8), ["Tensor(X_0, 8)"]),
    "a multiple": (rotary, (normal(5, 8), normal(5, 4)), ["Tensor(X_0, 2 * COS_1)", "Tensor(X_0, COS_1)"]),
    "an int that is a size": (lambda x, n: x.view(n, 2, 3), (normal(5, 6), 5), ["Tensor(X_0, 6)", "X_0"]),
    "a list of arrays": (
        lambda xs: torch.cat(xs),
        ([normal(2, 8), normal(3, 8)],),
        ["Tensor(XS0_0, XS0_1)", "Tensor(XS1_0, XS0_1)"],
    ),
    "indices into the longer axis": (
        lambda table, rows: table[rows],
        (normal(10, 4), torch.tensor([0, 2, 1])),
        ["Tensor(TABLE_0, TABLE_1)", "Indices(ROWS_0, below=TABLE_0)"],
    ),
    "sizes whose sum the reference insists on": (
        lambda x, m: torch.stack([part.sum(0) for part in x.split(m.tolist())]),
        (normal(9, 4), torch.tensor([6, 0, 3])),
        ["Tensor(X_0, X_1)", "Offsets(segments=M_0, total=X_0)", STEPS.format("m_offsets")],
    ),
    "sizes by their name": (
        lambda x, counts: x.cumsum(0)[counts.cumsum(0) - 1],
        (normal(9), torch.tensor([5, 1, 3])),
        [
            "Tensor(X_0)",
            "Offsets(segments=COUNTS_0, total=X_0, min_length=1)",
            STEPS.format("counts_offsets"),
        ],
    ),
    "indices that add up to a size by chance": (
        lambda table, country: table[country],
        (normal(9, 4), torch.tensor([5, 1, 3])),
        ["Tensor(TABLE_0, TABLE_1)", "Indices(COUNTRY_0, below=TABLE_0)"],
    ),
    "integers up to the end of their dtype": (
        lambda x: x ^ 1,
        (np.uint32([0, 2**32 - 1, 9]),),
        ["Tensor(X_0, dtype='uint32', low=0, high=4294967295)"],
    ),
    "labels with a sentinel": (
        lambda x, y: F.cross_entropy(x, y),
        (normal(4, 4), torch.tensor([0, -100, 3, 1])),
        ["Tensor(X_0, X_1)", "Indices(X_0, below=X_1, sentinel=-100)"],
    ),
    "indices below a constant": (
        lambda i: F.one_hot(i, 7).float(),
        torch.tensor([0, 6, 1]),
        ["Indices(I_0, below=7)"],
    ),
    "sorted indices": (
        lambda table, rows: table[rows],
        (normal(10, 4), torch.arange(16, dtype=torch.int32) // 2),
        ["Tensor(TABLE_0, TABLE_1)", "Indices(ROWS_0, below=TABLE_0, dtype='int32', sorted=True)"],
    ),
    "offsets": (
        segment_sums,
        (normal(9, 4), torch.tensor([0, 2, 9])),
        ["Tensor(X_0, X_1)", "Offsets(segments=BOUNDS_0 - 1, total=X_0, min_length=1)"],
    ),
    "a state for each segment": (
        lambda x, bounds, states: segment_sums(x, bounds) + states[: len(bounds) - 1],
        (normal(9, 5), torch.tensor([0, 2, 9]), normal(2, 5)),
        ["Tensor(X_0, X_1)", "Offsets(segments=STATES_0, total=X_0, min_length=1)", "Tensor(STATES_0, X_1)"],
    ),
    "one more at two sizes": (
        lambda x, y: x[: len(y)] + y,
        [(normal(6), normal(5)), (normal(9), normal(8))],
        ["Tensor(Y_0 + 1)", "Tensor(Y_0)"],
    ),
    "a product": (
        lambda x, y: x.flatten(1) + y,
        (normal(2, 3, 5), normal(2, 15)),
        ["Tensor(X_0, X_1, X_2)", "Tensor(X_0, X_1 * X_2)"],
    ),
    "a product by accident": (
        lambda x, y: x.repeat(1, y.shape[1] // x.shape[1]) + y,
        (normal(2, 3), normal(2, 6)),
        ["Tensor(X_0, X_1)", "Tensor(X_0, X_1 * Y_1_PER_X_1)"],
    ),
    "lengths": (
        masked,
        (normal(2, 9), torch.tensor([9, 4])),
        ["Tensor(X_0, X_1)", "Indices(X_0, below=X_1 + 1)"],
    ),
    "quantised data": (
        lambda q: q * 0.5,
        torch.tensor([-7, 0, 7], dtype=torch.int8),
        ["Tensor(Q_0, dtype='int8', low=-7, high=7)"],
    ),
    "positive by accident": (lambda x: x.softmax(-1), normal(16).abs(), ["Tensor(X_0)"]),
    "positive by need": (lambda x: x.log(), normal(16).abs(), ["Tensor(X_0, low=0)"]),
    "a running mean of squares": (
        lambda v: v.mul_(0.5).add_(3).sqrt_(),
        normal(16).abs(),
        ["Tensor(V_0, low=0)"],
    ),
    "positive but for a common sign": (
        lambda r: (r / r.sum()).sqrt(),
        normal(16).abs(),
        ["Tensor(R_0, low=0)"],
    ),
    "probabilities": (lambda p: p.logit(), normal(16).sigmoid(), ["Tensor(P_0, low=0, high=1)"]),
    "gates": (lambda g: g.cumsum(0).exp(), F.logsigmoid(normal(16)), ["Tensor(G_0, high=0)"]),
    "a wider weight": (
        rms,
        (normal(4, 8).bfloat16(), normal(8)),
        ["Tensor(X_0, X_1)", "Tensor(X_1, dtype='float32')"],
    ),
    "parameters": (torch.nn.Linear(8, 3), normal(4, 8), ["Tensor(INPUT_0, 8)", "Tensor(3, 8)", "Tensor(3)"]),
    "numpy": (lambda x, w: x * w, (np.ones((3, 4)), np.ones(4)), ["Tensor(X_0, X_1)", "Tensor(X_1)"]),
}


@pytest.mark.parametrize(("reference", "example", "expected"), INFERRED.values(), ids=INFERRED)
def test_the_inputs_are_inferred_and_the_printed_declaration_gives_the_same(
    reference, example, expected, capsys
):
    target = paired(reference, example)
    assert list(inputs_of(target).values()) == expected
    pasted = {"kf": kf, "torch": torch, "kernel": reference, "reference": reference}
    exec(capsys.readouterr().out, pasted)
    (again,) = pasted[DECLARED]
    first, second = profile_of(target), profile_of(again)
    assert (first.name, first.space) == (second.name, second.space)
    assert [p.calls[-1].case.recipe for p in first.examples] == [
        p.calls[-1].case.recipe for p in second.examples
    ]


@pytest.mark.parametrize(("sizes", "listed"), [([2, 1, 1], True), ([2, 0, 1], False)])
def test_empty_groups_are_drawn_or_listed_as_not_examined(sizes, listed):
    def scaled(x, rows_per_expert):
        return x.cumsum(0)[rows_per_expert.cumsum(0) - 1]

    target = paired(scaled, (normal(sum(sizes)), torch.tensor(sizes)))
    assert target.inputs["rows_per_expert_offsets"].min_length == listed
    assert any("an empty segment" in gap for gap in target.paired.gaps) == listed


def test_a_dim_starts_and_steps_as_the_reference_needs():
    windows = paired(lambda x: x.unfold(0, 5, 1).sum(-1), normal(100)).dims["x_0"]
    groups = paired(lambda x: x.view(-1, 3).sum(-1), normal(24)).dims["x_0"]
    assert (windows.sizes[:2], groups.sizes[:2]) == (range(5, 7), range(3, 9, 3))


def test_gradients_are_checked_only_where_the_example_asks_for_them():
    layer = torch.nn.Linear(8, 3)
    assert paired(layer, normal(4, 8)).grads == ()
    assert paired(layer, normal(4, 8, requires_grad=True)).grads == ("input", "weight", "bias")
    assert paired(rms, (normal(4, 8), normal(8, requires_grad=True))).grads == ("w",)
    assert paired(torch.exp, [(normal(4),), (normal(5, requires_grad=True),)]).grads == ("arg0",)


def test_an_argument_of_several_arrays_stands_for_its_floats_in_grads():
    def layer(x, params):
        return (x @ params["w"][0] + params["b"])[params["rows"]]

    params = {"w": [normal(8, 3)], "b": normal(3), "rows": torch.tensor([0, 1])}
    assert paired(layer, (normal(4, 8), params), grads=["params", "x"]).grads == (
        "params_b",
        "params_w0",
        "x",
    )


def test_a_kernel_takes_a_modules_parameters_as_its_signature_says():
    layer, x = torch.nn.Linear(8, 3), normal(4, 8)
    given = {"input": x, "weight": normal(3, 8), "bias": normal(3)}
    expected = F.linear(*given.values())
    kernels = (
        lambda x, w, b: x @ w.T + b,
        lambda x, bias, weight: x @ weight.T + bias,
        torch.nn.Sequential(layer),
    )
    for kernel in kernels:
        torch.testing.assert_close(paired(layer, x, kernel)(**given), expected)
    assert list(paired(layer, x, lambda x: layer(x)).inputs) == ["input"]


def test_what_the_reference_writes_and_narrows_is_declared():
    target = paired(lambda x, y: x.add_(y).half(), (normal(4), normal(4)))
    assert target.mutates == ("x",)
    assert target.output_rules["out"].dtype == "float16"


def test_options_go_before_what_is_inferred_and_are_printed(capsys):
    options = {"dims": {"x_1": kf.Dim.of("x_1", 16, 32)}, "precision": kf.Precision(matmul="tf32")}
    target = paired(rms, (normal(4, 8), normal(8)), dtypes=["bfloat16"], **options)
    assert (target.dtypes, target.dims["x_1"].sizes, target.examples) == (("bfloat16",), (16, 32), ())
    assert "precision=kf.Precision(matmul='tf32')" in capsys.readouterr().out


def test_an_input_that_the_reference_rejects_is_discarded():
    target = paired(lambda a, b: a[: len(b)] + b, (normal(8), normal(4)))
    target.op.screen({"a": np.ones(5), "b": np.ones(3)})
    with pytest.raises(Discard, match="the reference raises RuntimeError"):
        target.op.screen({"a": np.ones(3), "b": np.ones(5)})


BAD = {
    "the reference rejects the example: RuntimeError": (rms, (normal(4, 8), normal(7))),
    "does not fit the reference's parameters: missing": (rms, (normal(4, 8),)),
    "does not fit the kernel's parameters": (rms, (normal(4, 8), normal(8)), lambda x: x),
    "holds no array": (lambda n: n, (3,)),
    "mixes arrays of numpy and torch": (rms, (normal(4, 8), np.ones(8))),
    "arrays of the same ranks": (rms, [(normal(4, 8), normal(8)), (normal(8), normal(8))]),
    "functools.partial": (lambda x, f: f(x), (normal(4), functools.partial(rms, w=1))),
    "neither by name nor in order": (torch.nn.Linear(8, 3), normal(4, 8), torch.nn.Linear(8, 3, bias=False)),
    "must be a function or a module": ("rms", normal(4)),
}


@pytest.mark.parametrize(("cause", "arguments"), BAD.items(), ids=BAD)
def test_bad_input_names_its_cause(cause, arguments):
    with pytest.raises(kf.DeclarationError, match=cause):
        paired(*arguments)


def test_a_misspelt_option_is_named():
    with pytest.raises(kf.DeclarationError, match="did you mean 'dtypes'"):
        paired(rms, (normal(4, 8), normal(8)), dtype="float16")


def test_a_range_that_is_only_the_examples_is_a_gap_of_the_pass():
    def gaps(values, **options):
        example = (normal(2), torch.tensor(values, dtype=torch.int8))
        return profile_of(paired(lambda x, n: x * n, example, **options), 2**30).gaps

    assert gaps([3, 80]) == ("n outside 3 to 80: kf.pair kept the range of the example",)
    assert gaps([-128, 127]) == ()


def test_a_nested_result_is_refused_by_name():
    with pytest.raises(kf.DeclarationError, match="'out1' is a tuple"):
        paired(lambda x: (x, (x, x.sum())), normal(3))


def nonzero(x, n):
    kf.assume(n > 0)
    return torch.stack([row[:length].mean() for row, length in zip(x, n.tolist(), strict=True)])


def distinct(x, n):
    assert len(n.unique()) == len(n)
    return x[:, n]


@pytest.mark.parametrize(("reference", "dims"), [(nonzero, 2), (distinct, 2)])
def test_a_reference_that_rejects_zeros_still_has_its_sizes_varied(reference, dims):
    target = paired(reference, (normal(3, 40), torch.tensor([39, 7, 22])))
    assert (len(target.dims), target.paired.gaps) == (dims, ())


def test_a_size_that_stays_the_examples_is_named_as_not_examined_unless_a_parameter_fixes_it():
    (gap,) = paired(lambda x: x @ torch.ones(24, 2), normal(3, 24)).paired.gaps
    assert gap.startswith("x_1 other than 24: ")
    assert paired(torch.nn.Linear(24, 2), normal(3, 24)).paired.gaps == ()


def test_heads_are_grouped_though_one_more_key_head_would_divide_them_too():
    attention = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    target = paired(lambda q, k: attention(q, k, k), (normal(6, 5, 8), normal(2, 5, 8)))
    assert "q_0_per_k_0" in target.dims


def test_a_size_that_must_be_as_large_as_another_starts_where_that_does():
    target = paired(
        lambda x, w: torch.cat([x[: len(w)] * w[: len(x)].view(len(w)), x]), (normal(32), normal(10))
    )
    assert [dim.lo for dim in target.dims.values()] == [1, 1]


def paged_sums(cache, table, lengths):
    size = cache.shape[1]
    places = [(row, torch.arange(int(length))) for row, length in zip(table, lengths, strict=True)]
    return torch.stack([cache[row[at // size], at % size].sum(0) for row, at in places])


def test_a_paged_length_reaches_the_pages_times_their_size():
    example = (normal(7, 16, 4), torch.arange(15).reshape(3, 5) % 7, torch.tensor([80, 7, 33]))
    target = paired(paged_sums, example)
    assert "below=(CACHE_1 * TABLE_1) + 1" in inputs_of(target)["lengths"]
    assert not target.paired.gaps


@pytest.mark.parametrize(("largest", "gaps"), [(99, 0), (70, 1)])
def test_a_bound_on_indices_that_is_only_the_examples_is_listed(largest, gaps):
    table = normal(100)
    target = paired(lambda x, rows: x * table[rows], (normal(3), torch.tensor([1, largest, 5])))
    assert [gap.startswith("rows above 70") for gap in target.paired.gaps] == [True] * gaps


def spread(scales, x, block=128):
    return scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: x.shape[0], : x.shape[1]]


@pytest.mark.parametrize(("block", "shape"), [(128, (200, 300)), (32, (40, 90))])
def test_scales_have_an_entry_for_each_block(block, shape):
    target = paired(lambda x, s: x * spread(s, x, block), (normal(*shape), normal(2, 3)))
    rest = f"+ {block - 1}) // {block}"
    assert inputs_of(target)["s"] == f"Tensor((X_0 {rest}, (X_1 {rest})"


def test_scales_of_both_operands_follow_their_blocks():
    def product(a, a_s, b, b_s):
        return (a * a_s.repeat_interleave(128, 1)) @ (b * spread(b_s, b)).T

    inputs = inputs_of(paired(product, (normal(5, 384), normal(5, 3), normal(256, 384), normal(2, 3))))
    assert inputs["b_s"] == "Tensor((B_0 + 127) // 128, (A_1 + 127) // 128)"
    assert inputs["a_s"] == "Tensor(A_0, (A_1 + 127) // 128)"


def test_a_small_axis_that_only_happens_to_count_blocks_is_free():
    assert inputs_of(paired(lambda x, y: x.sum() * y, (normal(200), normal(2))))["y"] == "Tensor(Y_0)"


@pytest.mark.parametrize(("rule", "kept"), [(64, 1), (kf.Dim("n", 8, 512, 8), 1), (128, 0)])
def test_the_examples_sizes_stay_a_case_unless_dims_rules_them_out(rule, kept):
    assert len(paired(lambda x: x * 2, normal(777, 64), dims={"x_1": rule}).examples) == kept


def test_a_declaration_says_which_names_it_lacks(capsys):
    paired(lambda x: x * 2, normal(5))
    assert "# First give the name `reference`" in capsys.readouterr().out


def test_a_declaration_marks_the_dims_that_were_replaced(capsys):
    paired(lambda x: x * 2, normal(5, 7), dims={"x_1": 7})
    assert [line[:3] for line in capsys.readouterr().out.splitlines() if "replaces it" in line] == ["X_1"]


def _accumulated(x, total, wanted):
    if wanted:
        total.add_(x)
    return 2 * x


def _clipped(x, total, wanted):
    if total.abs().max() > 10:
        total.clamp_(-10, 10)
    return 2 * x


@pytest.mark.parametrize(
    ("reference", "flags", "mutated"),
    [
        (_accumulated, [True], ("total",)),
        (_accumulated, [False, True], ("total",)),
        (_accumulated, [False], ()),
        (_clipped, [False], ("total",)),
        (lambda x, total, wanted: x + total.unsqueeze_(0), [False], ()),
    ],
)
def test_a_write_is_seen_though_it_changes_nothing_in_the_first_example(reference, flags, mutated):
    examples = [(torch.zeros(5), torch.zeros(5), flag) for flag in flags]
    assert kf.pair(reference, reference, example=examples, name="writing").mutates == mutated


@pytest.mark.parametrize(
    ("reference", "example", "options", "gap"),
    [
        (
            torch.nn.BatchNorm1d(3),
            torch.randn(5, 3),
            {},
            "the buffers that the reference updates (running_mean",
        ),
        (torch.nn.BatchNorm1d(3).eval(), torch.randn(5, 3), {}, None),
        (torch.nn.Embedding(7, 3), torch.tensor([6, 0]), {}, "gradients, which no argument can ask for"),
        (torch.nn.Embedding(7, 3), torch.tensor([6, 0]), {"grads": "weight"}, None),
        (lambda a, b: a + b, (torch.randn(5),) * 2, {}, "a and b as one array"),
        (lambda a, b: a + b, (torch.randn(5), torch.randn(5)), {}, None),
    ],
)
def test_what_the_example_shows_and_no_case_examines_is_listed(reference, example, options, gap):
    gaps = kf.pair(reference, reference, example=example, name="listing", **options).paired.gaps
    listed = [each for each in gaps if each.startswith(("the buffers", "gradients", "a and b"))]
    assert [each.startswith(gap) for each in listed] == ([True] if gap else [])


def test_a_module_with_buffers_goes_to_the_device_of_its_inputs():
    kernel, reference = (torch.nn.BatchNorm1d(3).eval() for _ in range(2))
    target = paired(reference, normal(5, 3), kernel)
    elsewhere = {name: torch.ones(3, device="meta") for name in ("input", "weight", "bias")}
    assert target(**elsewhere | {"input": torch.ones(5, 3, device="meta")}).is_meta
    assert kernel.running_mean.is_meta and reference.running_mean.is_cpu


def paged_mean(cache, table, lengths):
    rows = cache[table].flatten(1, 2)
    return torch.stack([row[:length].mean(0) for row, length in zip(rows, lengths.tolist(), strict=True)])


def test_a_length_that_only_slices_is_at_most_the_pages_times_their_size():
    example = normal(13, 4, 6), torch.arange(15).reshape(3, 5) % 13, torch.tensor([17, 1, 9])
    assert "below=(CACHE_1 * TABLE_1) + 1" in inputs_of(paired(paged_mean, example))["lengths"]


@pytest.mark.parametrize(("value", "follows"), [(5, True), (6, False)])
def test_a_longest_segment_follows_its_offsets(value, follows):
    example = normal(9, 3), torch.tensor([0, 1, 6, 8, 9]), value
    spec = paired(lambda x, bounds, max_length: segment_sums(x, bounds), example).inputs["max_length"]
    assert isinstance(spec, kf.Derived) == follows
    assert not follows or spec.fn.function(np.array([0, 2, 9])) == 7
    read = paired(lambda x, bounds, max_length: segment_sums(x, bounds) / max_length, example)
    assert isinstance(read.inputs["max_length"], kf.Choice)


def test_an_examples_infinities_run_once_and_other_places_are_not_examined():
    mask = torch.full((3, 5), -torch.inf).triu(1)
    target = paired(lambda x, mask: (x + mask).softmax(-1), (normal(3, 5), mask))
    assert np.array_equal(target.examples[0].inputs["mask"], mask) and "x" in target.examples[0].inputs
    assert any("infinity in mask" in gap for gap in target.paired.gaps)
