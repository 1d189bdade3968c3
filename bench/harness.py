"""Timing contenders in alternating blocks, or modelling them, and printing the outcome."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable

import jax

from bench import h100
from jaxreg._backend.platform import is_cpu

SETTLE_SECONDS = 0.3
BLOCK_SECONDS = 0.5
QUEUED_SECONDS = 0.01

is_modelling = False  # Whether programs are compiled for the H100 model, and not for timing.


@dataclasses.dataclass
class Contender:
    """`call()` does the work once. `handicap` scales its time to equal accuracy.

    One that was timed in another way has `seconds`, and is not called. A modelled one has `cost`.
    """

    name: str
    call: Callable[[], object]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    handicap: float = 1.0
    seconds: float | None = None
    cost: h100.Cost | None = None


@dataclasses.dataclass
class Comparison:
    """jaxreg against peers, each with the speed-up that is the target on a CPU, or `None`.

    On an accelerator, `budget` is the most time that it may take, as a multiple of each peer's.
    """

    title: str
    ours: Contender
    peers: list[tuple[Contender, float | None]]
    memory_target: float | None = None
    includes_compile: bool = False
    conditions: dict[str, bool] = dataclasses.field(default_factory=dict)
    budget: float | None = None
    most_waits: int | None = None


def jitted(name, function, *args, carried=0):
    """A compiled contender. Its first `carried` arguments are donated and fed back."""
    started = time.perf_counter()
    if is_modelling:
        program = h100.compiled(function, *args, donated=carried)
        seconds, memory = time.perf_counter() - started, program.memory_analysis()
        on_cpu = functools.partial(jax.jit(function), *args)  # For rows that compare results.
        return Contender(name, on_cpu, seconds, memory.temp_size_in_bytes, cost=h100.cost(program))
    program = jax.jit(function, donate_argnums=range(carried)).lower(*args).compile()
    seconds = time.perf_counter() - started
    args = [*jax.tree.map(jax.numpy.copy, args[:carried]), *args[carried:]]

    def call():
        result = program(*args)
        if carried:
            args[:carried] = result
        return result

    return Contender(name, call, seconds, program.memory_analysis().temp_size_in_bytes)


def eager(name, call):
    """A contender that compiles by itself; its whole first call counts as compile time."""
    return Contender(name, call, None if is_modelling else _seconds(call))


def report(comparison, rounds):
    """Print the comparison, and return whether it met all its targets."""
    if is_modelling:
        return _model(comparison)
    if not is_cpu():
        target = comparison.budget and 1 / comparison.budget
        peers = [(peer, target) for peer, _ in comparison.peers]
        comparison = dataclasses.replace(comparison, peers=peers, memory_target=None)
    return _measure(comparison, rounds)


def _model(comparison):
    ours, peers = comparison.ours, [peer for peer, _ in comparison.peers if peer.cost]
    if not (ours.cost and peers):
        return True
    print(f"\n{comparison.title}")
    reached = [comparison.most_waits is None or ours.cost.waits <= comparison.most_waits]
    for each in ours, *peers:
        cost, note = each.cost * each.handicap, ""
        if each is not ours:
            ratio = ours.cost.seconds / cost.seconds
            note = f"{ratio:8.3g}"
            if comparison.budget:
                reached.append(ratio <= comparison.budget)
                note += f"  budget {comparison.budget} {_verdict(reached[-1])}"
        elif comparison.most_waits is not None:
            note = f"{'':8}  at most {comparison.most_waits} waits {_verdict(reached[0])}"
        counts = f"{cost.kernels:9.0f}{cost.waits:5.0f}{each.temporary_bytes / 1e6:7.0f} MB"
        print(f"  {each.name:<34}{1e3 * cost.seconds:11.4g} ms{counts}{note}")
    return all(reached)


def _measure(comparison, rounds):
    contenders = [comparison.ours, *(peer for peer, _ in comparison.peers)]
    block = _seconds if comparison.includes_compile else _block
    rounds = min(rounds, 2) if comparison.includes_compile else rounds
    blocks = [
        [(each.seconds or block(each.call)) * each.handicap for each in contenders]
        for _ in range(rounds)
    ]
    ours, *theirs = zip(*blocks, strict=True)

    print(f"\n{comparison.title}")
    met, note = dict(comparison.conditions), ""
    if limit := comparison.memory_target:
        met[f"temporaries under {limit / 1e6:.0f} MB"] = comparison.ours.temporary_bytes < limit
    _print_row(comparison.ours, ours, "")
    reached = list(met.values())
    for (peer, target), times in zip(comparison.peers, theirs, strict=True):
        ratios = [b / a for a, b in zip(ours, times, strict=True)]
        ratio = statistics.median(ratios)
        note = f"{ratio:7.3g}x ({min(ratios):.3g}-{max(ratios):.3g})"
        if ratio < 0.75:
            note += f", so {1 / ratio:.3g}x its time"
        if target is not None:
            reached.append(ratio >= target)
            note += f"  target {target:.3g}x {_verdict(reached[-1])}"
        _print_row(peer, times, note)
    for condition, holds in met.items():
        print(f"  {condition}: {_verdict(holds)}")
    return all(reached)


def _verdict(met):
    return "met" if met else "MISSED"


def _print_row(contender, times, note):
    compiling = "" if contender.compile_seconds is None else f"{contender.compile_seconds:.2f} s"
    memory = (
        "" if contender.temporary_bytes is None else f"{contender.temporary_bytes / 1e6:.0f} MB"
    )
    milliseconds = 1e3 * statistics.median(times)
    print(f"  {contender.name:<34}{milliseconds:11.4g} ms{compiling:>10}{memory:>10} {note}")


def _seconds(call, queued=1):
    started = time.perf_counter()
    for _ in range(queued):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - started) / queued


def _block(call):
    """The median time of a call. The first ones are dropped: they pay for the previous peer."""
    times_for(call, SETTLE_SECONDS)
    return statistics.median(times_for(call, BLOCK_SECONDS))


def times_for(call, seconds):
    """An accelerator is given several calls before the host waits, as in a training loop."""
    deadline = time.perf_counter() + seconds
    queued = 1 if is_cpu() else math.ceil(QUEUED_SECONDS / _seconds(call))
    times = [_seconds(call, queued)]
    while time.perf_counter() < deadline:
        times.append(_seconds(call, queued))
    return times
