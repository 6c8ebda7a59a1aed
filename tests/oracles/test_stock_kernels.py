"""Stock torch and jax ops, and honest rewritings of them, stay inside the budget on hostile values."""

import functools
import math

import attrs
import ml_dtypes
import numpy as np
import pytest

import kernfuzz_oracles as oracles

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
F, jnp = torch.nn.functional, jax.numpy

DTYPES = ("float32", "bfloat16", "float16")
PATTERNS = (
    *("normal", "normal", "integers", "constant", "offset", "ties", "outliers", "cancelling", "positive"),
    *("zeros", "sparse", "subnormal", "any scale", "row scales", "ascending", "nonfinite"),
)


def hostile(generator, shape, dtype, pattern=None):
    limits = oracles.format_of(dtype)
    pattern = pattern or generator.choice(PATTERNS)
    values = generator.normal(size=shape)
    some = generator.random(shape) < 0.1
    scale = 10 ** generator.uniform(-2, 2) if generator.random() < 0.4 else 1
    sign = generator.choice([-1, 1])
    low, high = math.log2(limits.smallest), math.log2(limits.largest)
    made = {
        "normal": lambda: values * scale,
        "integers": lambda: generator.integers(-4, 5, shape),
        "constant": lambda: np.full(shape, generator.normal() * scale),
        "offset": lambda: values + sign * 10 ** generator.uniform(1, 4.5),
        "ties": lambda: generator.choice(generator.normal(size=3) * scale, shape),
        "outliers": lambda: np.where(some, values * 10 ** generator.uniform(2, 4), values),
        "cancelling": lambda: (scale + values * 1e-3) * (-1.0) ** np.arange(shape[-1]),
        "positive": lambda: sign * abs(values) * scale,
        "zeros": lambda: values * 0,
        "sparse": lambda: values * some * scale,
        "subnormal": lambda: values * limits.smallest_normal,
        "any scale": lambda: values * 2 ** generator.uniform(low, high),
        "row scales": lambda: values * 2 ** generator.uniform(low / 2, high / 2, (*shape[:-1], 1)),
        "ascending": lambda: np.sort(values * scale),
        "nonfinite": lambda: np.where(
            some & (values > 1), generator.choice([np.nan, np.inf, -np.inf]), values
        ),
    }[pattern]()
    return oracles.round_to(
        np.where(np.isfinite(made), np.clip(made, -limits.largest, limits.largest), made), dtype
    )


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logsumexp(x):
    highest = x.max(-1, keepdims=True)
    highest = np.where(np.isfinite(highest), highest, 0)
    return np.log(np.exp(x - highest).sum(-1)) + highest[..., 0]


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def rms_norm(x, w):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * w


def attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)) @ v


def cross_entropy(x, labels):
    return -log_softmax(x)[np.arange(len(x)), labels]


def scatter_add(x, rows):
    out = np.zeros((3, x.shape[1]))
    np.add.at(out, rows, x)
    return out


def scatter_add_loop(x, rows):
    out = np.zeros((3, x.shape[1]))
    for row, update in zip(rows, x, strict=True):
        out[row] += update
    return out


def in_float32(kernel):
    """As a fused kernel does it: widen, compute, round once."""

    def widened(**inputs):
        dtype = next(iter(inputs.values())).dtype
        floats = {name: array.float() for name, array in inputs.items() if array.is_floating_point()}
        return kernel(**inputs | floats).to(dtype)

    return widened


def exp2_softmax(x):
    scaled = x * math.log2(math.e)
    e = torch.exp2(scaled - scaled.amax(-1, keepdim=True))
    return e * e.sum(-1, keepdim=True).reciprocal()


def stepwise_softmax(x):
    e = (x - x.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def torch_scatter_add(x, rows):
    return torch.zeros(3, x.shape[1]).index_add(0, rows, x)


def prescaled_attention(q, k, v):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=bool).tril(), -math.inf).softmax(-1) @ v


def jax_wide(kernel):
    return lambda x, **rest: kernel(x.astype(jnp.float32), **rest).astype(x.dtype)


@attrs.frozen
class Stock:
    truth: object
    # By input: its axes, as letters for the sizes.
    shapes: dict
    torch: tuple = ()
    jax: tuple = ()
    # Where NaN and infinity give another answer for a reason of the op's meaning, they are left out.
    nonfinite: bool = True


MATRIX = {"x": "mn"}
OPS = {
    "softmax": Stock(
        softmax,
        MATRIX,
        (
            lambda x: x.softmax(-1),
            in_float32(exp2_softmax),
            stepwise_softmax,
            in_float32(lambda x: (x - x.logsumexp(-1, True)).exp()),
        ),
        (jax_wide(jax.nn.softmax),),
        nonfinite=False,
    ),
    "log_softmax": Stock(
        log_softmax, MATRIX, (lambda x: x.log_softmax(-1),), (lambda x: jax.nn.log_softmax(x),)
    ),
    "logsumexp": Stock(logsumexp, MATRIX, (lambda x: x.logsumexp(-1),), (lambda x: jax.nn.logsumexp(x, -1),)),
    "layer_norm": Stock(
        layer_norm,
        {"x": "mn", "w": "n", "b": "n"},
        (in_float32(lambda x, w, b: F.layer_norm(x, w.shape, w, b)),),
        (jax_wide(lambda x, w, b: jax.nn.standardize(x, algorithm="stable") * w + b),),
        nonfinite=False,
    ),
    "rms_norm": Stock(
        rms_norm,
        {"x": "mn", "w": "n"},
        (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),),
        (jax_wide(lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w),),
    ),
    "matmul": Stock(lambda x, y: x @ y, {"x": "mn", "y": "nk"}, (lambda x, y: x @ y,), (lambda x, y: x @ y,)),
    "linear": Stock(
        lambda x, w, b: np.einsum("mn,kn->mk", x, w) + b,
        {"x": "mn", "w": "kn", "b": "k"},
        (lambda x, w, b: F.linear(x, w, b),),
    ),
    "gelu": Stock(
        lambda x: 0.5 * x * (1 + oracles.erf(x / math.sqrt(2))),
        MATRIX,
        (lambda x: F.gelu(x),),
        (lambda x: jax.nn.gelu(x, approximate=False),),
        nonfinite=False,
    ),
    "tanh_gelu": Stock(
        lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        MATRIX,
        (lambda x: F.gelu(x, approximate="tanh"),),
        (jax_wide(jax.nn.gelu),),
    ),
    "silu": Stock(
        lambda x: x / (1 + np.exp(-x)), MATRIX, (lambda x: F.silu(x),), (lambda x: jax.nn.silu(x),)
    ),
    "tanh": Stock(
        lambda x: np.tanh(x),
        MATRIX,
        (lambda x: x.tanh(), in_float32(lambda x: 2 * (2 * x).sigmoid() - 1)),
        (lambda x: jnp.tanh(x),),
    ),
    "sigmoid": Stock(
        lambda x: 1 / (1 + np.exp(-x)),
        MATRIX,
        (lambda x: x.sigmoid(), in_float32(lambda x: 0.5 + 0.5 * (x / 2).tanh())),
        (lambda x: jax.nn.sigmoid(x),),
    ),
    "softplus": Stock(
        lambda x: np.logaddexp(x, 0), MATRIX, (lambda x: F.softplus(x),), (lambda x: jax.nn.softplus(x),)
    ),
    "elu": Stock(
        lambda x: np.where(x > 0, x, np.expm1(x)), MATRIX, (lambda x: F.elu(x),), (lambda x: jax.nn.elu(x),)
    ),
    "relu": Stock(
        lambda x: np.maximum(x, 0),
        MATRIX,
        (lambda x: x.relu(), lambda x: x.clamp(min=0)),
        (lambda x: jnp.maximum(x, 0),),
    ),
    "var": Stock(
        lambda x: x.var(-1),
        MATRIX,
        (lambda x: x.var(-1, correction=0),),
        (lambda x: x.var(-1),),
        nonfinite=False,
    ),
    "mean": Stock(lambda x: x.mean(0), MATRIX, (lambda x: x.mean(0),), (lambda x: x.mean(0),)),
    "norm": Stock(
        lambda x: np.linalg.norm(x, axis=-1),
        MATRIX,
        (lambda x: x.norm(dim=-1),),
        (jax_wide(lambda x: jnp.linalg.norm(x, axis=-1)),),
    ),
    "max": Stock(
        lambda x: x.max(-1),
        MATRIX,
        (lambda x: x.amax(-1), lambda x: x.max(-1).values),
        (lambda x: x.max(-1),),
    ),
    "cumsum": Stock(
        lambda x: x.cumsum(-1), MATRIX, (lambda x: x.cumsum(-1),), (jax_wide(lambda x: x.cumsum(-1)),)
    ),
    "attention": Stock(
        attention,
        {"q": "hmk", "k": "hmk", "v": "hmk"},
        (
            in_float32(
                lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
            ),
            in_float32(prescaled_attention),
        ),
        nonfinite=False,
    ),
    "cross_entropy": Stock(
        cross_entropy,
        {"x": "mn", "labels": "m"},
        (lambda x, labels: F.cross_entropy(x, labels, reduction="none"),),
    ),
    "scatter_add": Stock(scatter_add, {"x": "nm", "rows": "n"}, (in_float32(torch_scatter_add),)),
    "scatter_add_loop": Stock(
        scatter_add_loop,
        {"x": "mk", "rows": "m"},
        (in_float32(lambda x, rows: torch_scatter_add(x.flip(0), rows.flip(0))),),
    ),
}


def draw(stock, generator, dtype, sizes, patterns=PATTERNS):
    patterns = [pattern for pattern in patterns if stock.nonfinite or pattern != "nonfinite"]
    inputs, drawn = {}, []
    for name, axes in stock.shapes.items():
        shape = tuple(sizes[axis] for axis in axes)
        if name in ("rows", "labels"):
            inputs[name] = generator.integers(0, 3 if name == "rows" else sizes["n"], shape)
        else:
            drawn.append(str(generator.choice(patterns)))
            inputs[name] = hostile(generator, shape, dtype, drawn[-1])
    return inputs, drawn


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def from_torch(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def run_torch(kernel, inputs, wrt, grad_out):
    tensors = {name: to_torch(array).requires_grad_(name in wrt) for name, array in inputs.items()}
    out = kernel(**tensors)
    grads = torch.autograd.grad(
        out, [tensors[name] for name in wrt], to_torch(grad_out), materialize_grads=True
    )
    return {"out": from_torch(out)} | dict(zip(wrt, map(from_torch, grads), strict=True))


@functools.cache
def compiled(kernel):
    def both(inputs, grad_out):
        out, pull = jax.vjp(lambda inputs: kernel(**inputs), inputs)
        return {"out": out} | pull(grad_out)[0]

    return jax.jit(both)


def run_jax(kernel, inputs, wrt, grad_out):
    return {name: np.asarray(array) for name, array in compiled(kernel)(inputs, grad_out).items()}


def case(stock, generator, dtype, sizes, patterns=PATTERNS, precision=None):
    """Inputs, an upstream gradient, and what the output and each gradient should be."""
    inputs, drawn = draw(stock, generator, dtype, sizes, patterns)
    wrt = tuple(name for name, array in inputs.items() if oracles.is_float(array.dtype))
    evaluation = oracles.evaluate(stock.truth, inputs, dtype=dtype, precision=precision, wrt=wrt)
    drawn.append(str(generator.choice(patterns)))
    grad_out = hostile(generator, evaluation.outputs["out"].value.shape, dtype, drawn[-1])
    return inputs, wrt, grad_out, evaluation.outputs | evaluation.gradients({"out": grad_out}), drawn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
def test_torch_raises_no_alarm_forward_or_backward(name, dtype):
    stock, generator = OPS[name], np.random.default_rng(1)
    judged = elements = 0
    for _ in range(25):
        sizes = {axis: int(generator.choice([1, 2, 5, 33])) for axis in "hmk"} | {
            "n": int(generator.choice([1, 3, 64, 301]))
        }
        inputs, wrt, grad_out, expected, drawn = case(stock, generator, dtype, sizes)
        for kernel in stock.torch:
            for key, got in run_torch(kernel, inputs, wrt, grad_out).items():
                comparison = oracles.compare(got, expected[key])
                assert not comparison.failed, (key, drawn, sizes, comparison.ratio)
                judged, elements = judged + comparison.judged / comparison.elements, elements + 1
    assert judged / elements > 0.3


@pytest.mark.parametrize("name", [name for name, stock in OPS.items() if stock.jax])
def test_jax_raises_no_alarm_forward_or_backward(name):
    stock, generator = OPS[name], np.random.default_rng(2)
    for dtype in DTYPES * 10:
        inputs, wrt, grad_out, expected, drawn = case(stock, generator, dtype, {"m": 5, "n": 67, "k": 3})
        for kernel in stock.jax:
            for key, got in run_jax(kernel, inputs, wrt, grad_out).items():
                assert not oracles.compare(got, expected[key]).failed, (key, dtype, drawn)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "tanh", "sigmoid", "cross_entropy", "matmul"])
def test_a_kernel_that_computes_in_float32_may_take_its_gradient_from_its_rounded_output(name):
    generator, precision = np.random.default_rng(4), oracles.Precision(compute="float32")
    for dtype in ("bfloat16", "float16") * 15:
        sizes = {"m": 3, "n": 200, "k": 4}
        inputs, wrt, grad_out, expected, drawn = case(OPS[name], generator, dtype, sizes, precision=precision)
        got = run_torch(OPS[name].torch[0], inputs, wrt, grad_out)["x"]
        assert not oracles.compare(got, expected["x"]).failed, (dtype, drawn)


def one_pass_layer_norm(x, w, b):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).sqrt() * w + b


def softmax_with_constant_sum(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True).detach()


def sum_in_own_dtype(x, rows):
    slots = [x[:0].sum(0)] * 3
    for row, update in zip(rows, x, strict=True):
        slots[row] = slots[row] + update
    return torch.stack(slots)


FAULTS = {
    "softmax without its maximum": ("softmax", "float32", lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
    "softmax that drops its last column": (
        "softmax",
        "bfloat16",
        lambda x: F.pad(x[:, :-1].softmax(-1), (0, 1)),
    ),
    "softmax whose sum has no gradient": ("softmax", "bfloat16", softmax_with_constant_sum),
    "one-pass variance": ("layer_norm", "float32", one_pass_layer_norm),
    "another epsilon": ("rms_norm", "float32", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "squares in float16": (
        "rms_norm",
        "float16",
        lambda x, w: x * ((x * x).mean(-1, keepdim=True) + 1e-5).rsqrt() * w,
    ),
    "the unbiased variance": ("var", "float32", lambda x: x.var(-1)),
    "gelu by tanh": ("gelu", "float32", lambda x: F.gelu(x, approximate="tanh")),
    "operands rounded to bfloat16": ("matmul", "float32", lambda x, y: x.bfloat16().float() @ y),
    "a term left out": ("matmul", "bfloat16", lambda x, y: x[:, 1:] @ y[1:]),
    "a 16-bit accumulator": ("scatter_add", "bfloat16", sum_in_own_dtype),
    "attention without its mask": (
        "attention",
        "float16",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    ),
    "a leak in relu's gradient": ("relu", "float16", lambda x: x.relu() + (x - x.detach()) * 0.01),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    name, dtype, kernel = FAULTS[fault]
    generator, finite = np.random.default_rng(3), [pattern for pattern in PATTERNS if pattern != "nonfinite"]
    for _ in range(40):
        inputs, wrt, grad_out, expected, _ = case(
            OPS[name], generator, dtype, {"h": 1, "m": 4, "n": 129, "k": 8}, finite
        )
        if any(
            oracles.compare(got, expected[key]).failed
            for key, got in run_torch(kernel, inputs, wrt, grad_out).items()
        ):
            return
    pytest.fail("not found in 40 cases")


def shuffled_sum(x, axis):
    """A float32 sum, one term after another in an order that is not the truth's."""
    order = torch.from_numpy(np.random.default_rng(7).permutation(x.shape[axis]))
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).index_select(axis, order)
    return functools.reduce(torch.add, wide.split(1, axis)).to(x.dtype)


def overwritten(a, b):
    a = a * 1
    a[1:, ::2] = b[:-1, ::2]
    a[0] += b[1]
    return a


# Each step as the truth has it and as torch does, on square matrices.
STEPS = {
    "add": (np.add, torch.add),
    "subtract": (np.subtract, torch.sub),
    "multiply": (np.multiply, torch.mul),
    "divide": (np.divide, torch.div),
    "by the reciprocal": (lambda a, b: a / (abs(b) + 1), lambda a, b: a * (b.abs() + 1).reciprocal()),
    "scale": (lambda a, b: a * 0.3 - 1.7, lambda a, b: a * 0.3 - 1.7),
    "maximum": (np.maximum, torch.maximum),
    "clip": (lambda a, b: np.clip(a, -0.7, 1), lambda a, b: a.clamp(-0.7, 1)),
    "where": (lambda a, b: np.where(a > b, a, -b), lambda a, b: torch.where(a > b, a, -b)),
    "mask": (lambda a, b: a * (b <= 0.1), lambda a, b: a * (b <= 0.1)),
    "floor": (lambda a, b: np.floor(a) + b, lambda a, b: a.floor() + b),
    "sign": (lambda a, b: np.sign(a) * b, lambda a, b: torch.where(a.isnan(), math.nan, a.sign()) * b),
    "square": (lambda a, b: a**2, lambda a, b: a**2),
    "power": (lambda a, b: abs(a) ** 1.5, lambda a, b: a.abs() ** 1.5),
    "exp": (lambda a, b: np.exp(a), lambda a, b: a.exp()),
    "log": (lambda a, b: np.log(abs(a)), lambda a, b: a.abs().log()),
    "sqrt": (lambda a, b: np.sqrt(a), lambda a, b: a.sqrt()),
    "tanh": (lambda a, b: np.tanh(a), lambda a, b: a.tanh()),
    "erf": (lambda a, b: oracles.erf(a), lambda a, b: a.erf()),
    "sin": (lambda a, b: np.sin(a), lambda a, b: a.sin()),
    "arctan": (lambda a, b: np.arctan(a), lambda a, b: a.atan()),
    "logaddexp": (np.logaddexp, torch.logaddexp),
    "row sums": (lambda a, b: b - a.sum(1, keepdims=True), lambda a, b: b - shuffled_sum(a, 1)),
    "column means": (lambda a, b: b * a.mean(0), lambda a, b: b * a.mean(0)),
    "row maxima": (lambda a, b: b - a.max(1, keepdims=True), lambda a, b: b - a.amax(1, keepdim=True)),
    "cumsum": (lambda a, b: a.cumsum(0), lambda a, b: a.cumsum(0)),
    "sort": (lambda a, b: np.sort(a), lambda a, b: a.sort().values),
    "matmul": (lambda a, b: a @ b.T, lambda a, b: a.flip(1) @ b.flip(1).T),
    "overwrite": (overwritten, overwritten),
}


def random_program(generator):
    """A few steps on earlier results, as the truth and as a torch kernel that rounds after each."""
    steps = [
        (str(generator.choice(list(STEPS))), count + 1, generator.integers(count + 2))
        for count in range(generator.integers(1, 6))
    ]

    def run(side, x, y):
        results = [x, y]
        for name, first, second in steps:
            results.append(STEPS[name][side](results[first], results[second]))
        return results[-1]

    return steps, functools.partial(run, 0), functools.partial(run, 1)


def alarms_of_random_program(seed):
    generator = np.random.default_rng(seed)
    # In float16 an overflow on the way is a finding, so that dtype has no honest step-by-step kernel.
    dtype = str(generator.choice(["float32", "bfloat16", "float64"]))
    steps, truth, kernel = random_program(generator)
    inputs, wrt, grad_out, expected, drawn = case(
        Stock(truth, {"x": "nn", "y": "nn"}), generator, dtype, {"n": 6}
    )
    results = run_torch(kernel, inputs, wrt, grad_out)
    if any(name == "where" for name, _, _ in steps):
        # Autograd's NaN from a branch that was not taken is a true fault, which these programs do not guard
        # against.
        for key in wrt:
            right = oracles.round_to(expected[key].value, dtype)
            results[key] = np.where(np.isnan(results[key]), right, results[key])
    comparisons = {key: oracles.compare(got, expected[key]) for key, got in results.items()}
    alarms = [
        (
            seed,
            dtype,
            steps,
            drawn,
            key,
            results[key][each.worst],
            each.value[each.worst],
            each.allowed[each.worst],
        )
        for key, each in comparisons.items()
        if each.failed
    ]
    return alarms, comparisons["out"].judged / comparisons["out"].elements


def test_random_programs_raise_no_alarm_forward_or_backward():
    alarms, judged = zip(*map(alarms_of_random_program, [*range(1000), 1176, 1390]), strict=True)
    assert not any(alarms), [alarm for alarm in alarms if alarm]
    assert np.mean(judged) > 0.7
