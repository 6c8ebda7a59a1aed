"""The functions that scripts are built from. A script holds a copy of those that it calls.

A failure ends the script with "FAILED (symptom): ...", which is how `verify` recognises it.
"""

import base64
import contextlib
import ctypes
import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import zlib
from typing import Any

import numpy as np

from kernfuzz.backends.builds.configurations import name_configuration


def unpack(dtype: Any, shape: Any, text: str) -> Any:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape).copy()


def to_numpy(array: Any) -> Any:
    return np.array(array.tolist() if hasattr(array, "tolist") else array).reshape(np.shape(array))


def place_array(values: Any, strides: Any, start: int, length: int, fill: int) -> Any:
    """The values at these strides, in `length` elements whose other bytes are `fill`."""
    size, memory = values.itemsize, np.full(length * values.itemsize, fill, np.uint8)
    array = np.ndarray(values.shape, values.dtype, memory.data, start * size, [size * s for s in strides])
    array[...] = values
    return array


def place_tensor(values: Any, strides: Any, start: int, length: int, fill: int) -> Any:
    """The values at these strides, in `length` elements whose other bytes are `fill`."""
    import torch

    memory = torch.full((length * values.itemsize,), fill, dtype=torch.uint8, device=values.device)
    return refill_tensor(memory.view(values.dtype).as_strided(values.shape, strides, start), values)


def place_vast(values: Any, strides: Any, length: int) -> Any:
    """The values at these strides. On the host only their pages take memory, and a wrapped offset faults."""
    import torch

    if values.is_cuda:
        return refill_tensor(values.new_empty(length).as_strided(values.shape, strides), values)
    fence, no_reserve = 2**31 * values.itemsize, 0x4000
    memory = mmap.mmap(-1, fence + length * values.itemsize, mmap.MAP_PRIVATE | no_reserve)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    start = ctypes.byref(ctypes.c_char.from_buffer(memory))
    ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(fence), 0)
    elements = torch.frombuffer(memory, dtype=values.dtype, offset=fence)
    return refill_tensor(elements.as_strided(values.shape, strides), values)


def refill_tensor(tensor: Any, values: Any) -> Any:
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[distinct] = values[distinct]
    return tensor


def require_gpu(command: str) -> None:
    import torch

    if not torch.cuda.is_available():
        print(f"nothing was run: this needs a GPU, or `{command} {sys.argv[0]}`")
        sys.exit(2)


def pin_autotuning(chosen: Any, trials: int = 1) -> None:
    """Triton's autotuner takes these configurations, or the first where one is gone, after so many trials."""
    from triton.runtime.autotuner import Autotuner

    run = Autotuner.unpinned = getattr(Autotuner, "unpinned", Autotuner.run)
    caches: Any = {}

    def pinned(tuner: Any, *args: Any, **options: Any) -> Any:
        listed, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args, strict=False))
        offered = type(tuner).prune_configs(tuner, options) if len(listed) > 1 else listed
        own = [name for kernel, name in chosen if kernel == tuner.base_fn.__name__]
        wanted = own or [name for _, name in chosen]  # it may have been renamed
        group = sorted(offered, key=lambda each: name_configuration(each) not in wanted)[:trials]
        tuner.configs, tuner.prune_configs = group, lambda options: group
        tuner.cache, tuner.cache_results = caches.setdefault(tuner, {}), False
        tuner.do_bench = lambda launch, quantiles: (launch(), [0.0] * len(quantiles))[1]
        try:
            return run(tuner, *args, **options)
        finally:
            tuner.configs = listed

    Autotuner.run = pinned


def torch_gradients(outputs: Any, grad_out: Any, leaves: Any) -> Any:
    import torch

    linked = [(out, grad) for out, grad in zip(outputs, grad_out.values(), strict=True) if out.requires_grad]
    if linked:
        torch.autograd.backward([out for out, _ in linked], [grad for _, grad in linked])
    return {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}


def dirty_heap(byte: int, sizes: Any) -> None:
    """From here on, fresh memory holds this byte: glibc fills it, and numpy's small blocks are primed."""
    for size in sizes:
        [np.full(size, byte, np.uint8) for _ in range(7)]
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-6, 0x100 | byte ^ 0xFF)


def in_fresh_processes(count: int) -> None:
    """The failure shows only in a process's first calls, and not in every process."""
    if "--once" not in sys.argv:
        codes = (subprocess.call([sys.executable, sys.argv[0], "--once"]) for _ in range(count))
        sys.exit(next((128 - code if code < 0 else code for code in codes if code), 0))


def install(files: Any) -> Any:
    """Make the files importable, for as long as the result is kept."""
    folder = tempfile.TemporaryDirectory()
    for path, text in files.items():
        os.makedirs(os.path.dirname(os.path.join(folder.name, path)), exist_ok=True)
        with open(os.path.join(folder.name, path), "w", encoding="utf-8") as file:
            file.write(text)
    sys.path.insert(0, folder.name)
    return folder


def candidate_model(path: str, key: Any, arguments: Any, seed: int, device: str, parameters: Any) -> Any:
    """The file's ModelNew, built once for each key. It takes the reference's parameters if they fit."""
    import importlib.util

    import torch

    kept = vars(candidate_model)
    if path not in kept:
        sys.path.append(os.path.dirname(path))
        spec = importlib.util.spec_from_file_location("candidate", path)
        assert spec and spec.loader
        kept[path] = sys.modules["candidate"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(kept[path])
    if key not in kept:
        torch.manual_seed(seed)
        kept[key] = model = kept[path].ModelNew(*arguments)
        if isinstance(model, torch.nn.Module):
            shapes = {name: value.shape for name, value in model.state_dict().items()}
            if shapes == {name: value.shape for name, value in parameters.items()}:
                model.load_state_dict(parameters)
            model.to(device)
    return kept[key]


def output_of(result: Any, name: str, alone: bool = False) -> Any:
    parts = result if isinstance(result, tuple | list) else [result]
    named = result if hasattr(result, "keys") else {f"out{i}": part for i, part in enumerate(parts)}
    found = parts[0] if alone and len(parts) == 1 and not hasattr(result, "keys") else named.get(name)
    if found is None or to_numpy(found).dtype.kind not in "biuf":
        sys.exit(f"FAILED (form): got {result!r:.200}, truth has real numbers for {name}")
    return found


def expect_close(symptom: str, name: str, got: Any, truth: Any, allowed: Any) -> None:
    got, allowed = to_numpy(got), np.broadcast_to(allowed, truth.shape)
    error = np.maximum(abs(got * 1.0 - truth), truth.dtype.kind != "f")
    wrong = ~((got == truth) | (error <= allowed) | np.isnan(got) & np.isnan(truth) | np.isinf(allowed))
    for at in map(tuple, np.argwhere(wrong).tolist()):
        where = f"{name}{list(at)} ({wrong.sum()} of {wrong.size} wrong)"
        sys.exit(f"FAILED ({symptom}): {where}: got {got[at]}, truth {truth[at]} +- {allowed[at]}")


def accept_overflow(got: Any, truth: Any, where: Any) -> Any:
    """The truth, with what the kernel gave where a correct one may overflow and it did."""
    return np.where(where & ~np.isfinite(to_numpy(got)), to_numpy(got), truth)


def accept_ties(got: Any, truth: Any, tied: Any) -> Any:
    """The truth, with any index that ties for the extreme."""
    legal = (tied & (np.arange(tied.shape[1]) == to_numpy(got).reshape(-1, 1))).any(1)
    return np.where(legal.reshape(truth.shape), to_numpy(got), truth)


def accept_winners(got: Any, truth: Any, rows: Any, updates: Any, allowed: Any, whole: bool) -> Any:
    """The truth, with what the kernel gave wherever that is one of the updates aimed at the row."""
    got, legal = to_numpy(got).reshape(len(truth), -1), truth.reshape(len(truth), -1).copy()
    fits = (got[rows] == updates) | np.isnan(got[rows]) & np.isnan(updates) | np.isinf(allowed)
    fits |= abs(got[rows] * 1.0 - updates) <= allowed
    for row, fit in zip(rows, fits, strict=True):
        if fit.all() or not whole:
            legal[row, fit] = got[row, fit]
    return legal.reshape(truth.shape)


def expect_shape(name: str, got: Any, shape: Any) -> None:
    if tuple(np.shape(got)) != shape:
        sys.exit(f"FAILED (shape): {name}: got the shape {tuple(np.shape(got))}, truth {shape}")


def expect_dtype(name: str, got: Any, dtypes: Any) -> None:
    dtype = str((got if hasattr(got, "dtype") else np.asarray(got)).dtype).removeprefix("torch.")
    if dtype not in dtypes:
        sys.exit(f"FAILED (dtype): {name}: got {dtype}, truth {' or '.join(dtypes)}")


def expect_same(symptom: str, name: str, got: Any, before: Any) -> None:
    if hasattr(got, "is_deleted") and got.is_deleted():
        sys.exit(f"FAILED ({symptom}): {name} was donated, and can no longer be used")
    got = to_numpy(got)
    changed = (got != before) & ~(np.isnan(got) & np.isnan(before))
    for at in map(tuple, np.argwhere(changed).tolist()):
        sys.exit(f"FAILED ({symptom}): {name}{list(at)}: got {got[at]}, and before {before[at]}")


def expect_bands(name: str, array: Any, strides: Any, start: int, fill: int) -> None:
    """Every byte around and between the array's elements is still `fill`."""
    if isinstance(array, np.ndarray):
        memory = np.asarray(array.base)
    else:
        memory = array.detach().new_empty(0).byte().set_(array.untyped_storage()).cpu().numpy()
    touched = (memory != fill).reshape(-1, array.itemsize).any(1)
    np.ndarray(tuple(array.shape), bool, touched.data, start, strides)[...] = False
    for place in np.flatnonzero(touched):
        count = touched.sum()
        sys.exit(f"FAILED (overrun): {name}: {count} written outside it, the first at offset {place - start}")


def expect_holds(symptom: str, function: Any, /, **arguments: Any) -> None:
    try:
        answer = function(**arguments)
    except AssertionError as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(f"FAILED ({symptom}): its assertion fails")
    if answer is not None and not np.all(answer):
        sys.exit(f"FAILED ({symptom}): it returned False")


@contextlib.contextmanager
def expect_raises(name: str) -> Any:
    try:
        yield
    except Exception as error:
        if name not in [kind.__name__ for kind in type(error).__mro__]:
            raise
    else:
        sys.exit(f"FAILED (no exception): the kernel did not raise {name}")


def like(old: Any, new: Any) -> Any:
    """`new` in the framework and the dtype of `old`."""
    if hasattr(old, "new_tensor"):
        return old.new_tensor(np.array(new))
    return old.__array_namespace__().array(new, dtype=old.dtype) if hasattr(old, "dtype") else new


def interpret_for_tpu(dma_order: str) -> None:
    """Run Pallas kernels on the host, with race detection in which each DMA has its own clock."""
    from jax._src.pallas.mosaic.interpret.shared_memory import SharedMemory
    from jax.experimental.pallas import tpu as pltpu

    numbers = itertools.count()
    SharedMemory.get_random_virtual_device_id = lambda memory: memory.num_cores + next(numbers) % 1000
    checks = {"detect_races": True, "vector_clock_size": 1024, "uninitialized_memory": "nan"}
    pltpu.set_tpu_interpret_mode(pltpu.InterpretParams(dma_execution_mode=dma_order, **checks))


def interpret_generically() -> None:
    """Run Pallas kernels on the host."""
    from jax.experimental import pallas

    launch = pallas.pallas_call
    pallas.pallas_call = lambda *args, **options: launch(*args, **options | {"interpret": True})


def expect_no_race() -> None:
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    if getattr(interpret_pallas_call.races, "races_found", False):
        sys.exit("FAILED (race): the Pallas TPU interpreter detected the race that it describes above")


def expect_accuracy(name: str, got: Any, baseline: Any, truth: Any, factor: float, floor: float) -> None:
    """Over the elements that have one right value: the truth of any other is NaN."""
    own, other = (np.sqrt(np.mean((to_numpy(x) - truth)[~np.isnan(truth)] ** 2)) for x in (got, baseline))
    if not own <= factor * other + floor:
        sys.exit(f"FAILED (baseline): {name}: got a root-mean-square error of {own}, the baseline {other}")
