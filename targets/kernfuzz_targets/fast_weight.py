"""A fast-weight (test-time training) layer, and its fused decode step."""

from typing import Any

import kernfuzz as kf
from kernfuzz_oracles.truths import fast_weight as truths

BATCH, HEADS, SIZE = kf.Dim("batch", 1, 8), kf.Dim("heads", 1, 16), kf.Dim("head_size", 1, 160)
TOKENS, CONTEXT, WIDTH = kf.Dim("tokens", 1, 600), kf.Dim("context", 1, 64), HEADS * SIZE
DTYPES = ["float32", "bfloat16"]


def _fast_weight(*leading: Any, values: Any = None) -> kf.Tensor:
    return kf.Tensor(*leading, SIZE, SIZE, values=values, scale=lambda head_size: (2 / head_size) ** 0.5)


# Given its state, the step is well conditioned, so it takes every pattern of values.
STATE = _fast_weight(BATCH, HEADS)
ttt_step = kf.op(q=kf.Tensor(BATCH, HEADS, SIZE), w0=STATE, w1=STATE, w2=STATE, gain=kf.Tensor(SIZE))(
    truths.ttt_step
)

STEP: dict[str, Any] = {"backend": "torch", "max_elements": 2**18}
FUSED_STEP: dict[str, Any] = STEP | {"precision": kf.Precision(compute="float32"), "deterministic": True}
# The interpreter takes tens of milliseconds for each head of each token, which is what bounds these.
TRITON_STEP: dict[str, Any] = FUSED_STEP | {
    "requires": "triton",
    "dims": {"batch": kf.Dim("batch", 1, 3), "heads": kf.Dim("heads", 1, 3)},
}
MODEL_SIZES = [kf.Example(dims={"batch": 1, "heads": 12, "head_size": 64}, dtype="bfloat16")]


@kf.target(ttt_step, dtypes=[*DTYPES, "float16"], examples=MODEL_SIZES, **TRITON_STEP)
def ttt_step_triton(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_triton import step

    return step(q, w0, w1, w2, gain)


@kf.target(ttt_step, dtypes=DTYPES, requires="cuda", examples=MODEL_SIZES, **FUSED_STEP)
def ttt_step_cuda(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_cuda import step

    return step(q, w0, w1, w2, gain)


@kf.target(ttt_step, dtypes=DTYPES, **TRITON_STEP)
def faulty_ttt_step_triton(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    """Averages over the padded block, which is right for head sizes of 32, 64 and 128."""
    from kernfuzz_targets.kernels.fast_weight_triton import step

    return step(q, w0, w1, w2, gain, padded_mean=True)


# The whole layer divides by five norms in a row. Its parameters are kept like trained ones, or the budget
# would soon exceed the values.
TRAINED = ("normal", "uniform")


def _linear(*shape: Any) -> kf.Tensor:
    return kf.Tensor(*shape, values=TRAINED, scale=lambda heads, head_size: (3 * heads * head_size) ** -0.5)


ttt_layer = kf.op(
    tokens=kf.Tensor(BATCH, TOKENS, WIDTH),
    context=kf.Tensor(BATCH, CONTEXT, WIDTH),
    w0=_fast_weight(HEADS, values=TRAINED),
    w1=_fast_weight(HEADS, values=TRAINED),
    w2=_fast_weight(HEADS, values=TRAINED),
    to_qkv=_linear(3 * WIDTH, WIDTH),
    to_out=_linear(WIDTH, WIDTH),
    token_rate=_linear(3 * HEADS, WIDTH),
    token_rate_bias=_linear(3 * HEADS),
    context_rate=_linear(3 * HEADS, WIDTH),
    context_rate_bias=_linear(3 * HEADS),
    gain=kf.Tensor(SIZE, values=TRAINED),
)(truths.ttt_layer)

LAYER: dict[str, Any] = {"backend": "torch", "dtypes": DTYPES}
# Even the shortest run then has a case that is judged in full.
TWO_TOKENS = kf.Example(dims={"heads": 2, "head_size": 4, "tokens": 2, "context": 3}, dtype="float32")
DECODE: dict[str, Any] = LAYER | {
    "dims": {"tokens": kf.Dim("tokens", 1, truths.CHUNK)},
    "examples": [TWO_TOKENS],
}
THREE_CHUNKS = kf.Example(dims={"heads": 2, "head_size": 3, "tokens": 513, "context": 4}, dtype="float32")


@kf.target(ttt_layer, max_elements=2**16, examples=[TWO_TOKENS, THREE_CHUNKS], **LAYER)
def ttt_full_torch(tokens: Any, context: Any, **parameters: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_torch import Layer

    return Layer(**parameters).forward(tokens, context)


@kf.target(ttt_layer, max_elements=2**14, **DECODE)
def ttt_incremental_torch(tokens: Any, context: Any, **parameters: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_torch import Layer, step

    return Layer(**parameters).decode(tokens, context, step)


PATHS: dict[str, Any] = {"full": ttt_full_torch, "incremental": ttt_incremental_torch}
REFERENCE = kf.Sweep(
    "reference",
    paths=PATHS | {"unrounded": (ttt_full_torch, "float32")},
    grid={"batch": [1, 2, 4], "head_size": [32, 64, 128], "heads": 12, "tokens": 256, "context": 16},
    seeds=40,
    cpu_grid={"batch": [1, 2], "heads": 3, "tokens": 8},
    cpu_seeds=2,
    criteria=[
        kf.RelMax("kernel", "full", below=1.5e-3, dtype="float32"),
        kf.RelMax("kernel", "incremental", below=2e-4, dtype="float32"),
        kf.RelMax("kernel", "incremental", below=1e-5, dtype="float32", required=False),
        kf.ErrorRatio("kernel", "incremental", "unrounded", at_most=1.5, plus=1e-6, dtype="bfloat16"),
        kf.RelMax("kernel", "incremental", dtype="bfloat16"),
        kf.Finite(),
    ],
)
EXTREMES = kf.Sweep(
    "extremes",
    paths=PATHS,
    grid={"batch": 1, "head_size": 64, "heads": 12, "tokens": 8, "context": 16},
    seeds=1,
    dtypes=["bfloat16"],
    scaled=["tokens", "context"],
    scales=[100, 1e-3, 0],
    criteria=[kf.Finite()],
)
FUSED: dict[str, Any] = DECODE | {"sweeps": [REFERENCE, EXTREMES]}


@kf.target(ttt_layer, requires="triton", max_elements=2**8, **FUSED)
def ttt_fused_triton(tokens: Any, context: Any, **parameters: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_torch import Layer

    return Layer(**parameters).decode(tokens, context, ttt_step_triton)


@kf.target(ttt_layer, requires="cuda", max_elements=2**14, **FUSED)
def ttt_fused_cuda(tokens: Any, context: Any, **parameters: Any) -> Any:
    from kernfuzz_targets.kernels.fast_weight_torch import Layer

    return Layer(**parameters).decode(tokens, context, ttt_step_cuda)
