"""A worker's part of the machine's accelerators: which GPU it sees, and how much of its memory jax takes."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from kernfuzz.backends import SHARERS_VARIABLE
from kernfuzz.backends.interpreters.imports import when_imported, wrap

VISIBLE = "CUDA_VISIBLE_DEVICES"
# What we set VISIBLE to, by which a worker knows that the user's own files have not changed it since.
_CHOSEN = "KERNFUZZ_VISIBLE_DEVICE"
# On AMD's GPUs these go before VISIBLE, or renumber it.
_AMD_VISIBLE = frozenset({"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"})
# Of a device's memory; the rest is for the workers' contexts.
JAX_MEMORY_SHARE = 0.9


def showing_only(device: str | None, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables under which "cuda" means `device` to every library, from the first import on."""
    kind, _, index = (device or "").partition(":")
    if kind != "cuda" or not index.isdecimal() or _AMD_VISIBLE & environment.keys():
        return {}
    if VISIBLE not in environment:
        return {VISIBLE: index, _CHOSEN: index}
    listed = [name.strip() for name in environment[VISIBLE].split(",")]
    chosen = listed[int(index)] if int(index) < len(listed) else ""  # never a GPU that the user hid
    return {VISIBLE: chosen, _CHOSEN: chosen}


def local_index(device: str) -> int:
    """The number that this process's libraries have for the device that the user named."""
    kind, _, index = device.partition(":")
    alone = kind == "cuda" and _CHOSEN in os.environ and os.environ[_CHOSEN] == os.environ.get(VISIBLE)
    return 0 if alone else int(index or 0)


def sharers() -> int:
    return int(os.environ.get(SHARERS_VARIABLE, "1"))


def _with_share(options_of: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """jaxlib has two variables for this, and raises if the user, even in a file, sets the other one."""
    share = {"memory_fraction": JAX_MEMORY_SHARE / sharers()} if sharers() > 1 else {}
    return share | options_of()


def prepare(device: str | None) -> None:
    """In a new worker, before the user's code or any framework is imported."""
    os.environ.update(showing_only(device, os.environ))
    when_imported(
        "jaxlib.xla_client", lambda client: wrap(client, "generate_pjrt_gpu_plugin_options", _with_share)
    )
