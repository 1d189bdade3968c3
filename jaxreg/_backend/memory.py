"""How much work a device takes at a time."""

__lazy_modules__ = ["psutil"]

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import psutil

from jaxreg._backend.platform import default_device, is_cpu

_MOST_THREADS = 8
# For a device that does not report its memory, and for the H100 that `as_on_gpu` stands for.
_UNKNOWN_BYTES, _ASSUMED_BYTES = 8 * 2**30, 60 * 2**30
# On CPU, larger chunks are allocated afresh in each call, which costs more than they save.
_CPU_CHUNK_ELEMENTS = 12 * 2**20
# An accelerator has room for this many chunks. The Jacobian of a large model may take up to eight.
_HEADROOM = 16
# Under the H100 model, a training step of this many numbers takes as long as its launches do.
_LAUNCH_BOUND_ELEMENTS = 2**26


class PackLimits(NamedTuple):
    """The most elements of a leaf that is copied into a pack with others, and of such a pack."""

    member: int
    pack: int


# Copying a larger leaf costs more than it saves, and a larger pack falls out of a CPU's cache.
SMALL_PACKS = PackLimits(2**16, 2**21)


def block_limits() -> PackLimits:
    """For leaves that a search reads in every round, where a GPU would launch a kernel for each."""
    return SMALL_PACKS if is_cpu() else PackLimits(2**21, 2**28)


def chunk_elements() -> int:
    """How many float32 numbers one chunk of work may hold.

    It follows an accelerator's capacity and not its free memory, so that every call and every
    process makes the same program.
    """
    if is_cpu():
        return _CPU_CHUNK_ELEMENTS
    device = default_device()
    capacity = _ASSUMED_BYTES if device.platform == "cpu" else _capacity(device)
    return 2 ** round(math.log2(capacity / (4 * _HEADROOM)))


def launch_bound_elements() -> int:
    """How many numbers a step may compute before more of them make it much slower."""
    return 0 if is_cpu() else _LAUNCH_BOUND_ELEMENTS


def free_bytes(devices: Sequence[jax.Device]) -> int:
    """The least memory that any of these local devices has left. CPU devices share their host's."""
    if devices[0].platform == "cpu":
        return psutil.virtual_memory().available // len(devices)
    return min(_capacity(x) - _statistics(x).get("bytes_in_use", 0) for x in devices)


def concurrent_programs() -> int:
    """How many programs one device should run at once. A small one keeps one CPU core busy."""
    return min(os.cpu_count() or 1, _MOST_THREADS) if is_cpu() else 1


def _capacity(device: jax.Device) -> int:
    return _statistics(device).get("bytes_limit", _UNKNOWN_BYTES)


def _statistics(device: jax.Device) -> dict[str, int]:
    return device.memory_stats() or {}  # None with an allocator that keeps no count.
