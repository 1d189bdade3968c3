"""Timing contenders in alternating blocks, and printing the outcome."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import jax

SETTLE_SECONDS = 0.3
BLOCK_SECONDS = 0.5


@dataclasses.dataclass
class Contender:
    """`call()` does the work once. `handicap` scales its time to equal accuracy.

    One that was timed in some other way has `seconds`, and is not called.
    """

    name: str
    call: Callable[[], object]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    handicap: float = 1.0
    seconds: float | None = None


@dataclasses.dataclass
class Comparison:
    """jaxreg against peers, each with the speed-up that is the target, or `None`."""

    title: str
    ours: Contender
    peers: list[tuple[Contender, float | None]]
    memory_target: float | None = None
    includes_compile: bool = False
    conditions: dict[str, bool] = dataclasses.field(default_factory=dict)


def jitted(name, function, *args, carried=0):
    """A compiled contender. Its first `carried` arguments are donated and fed back."""
    started = time.perf_counter()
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
    return Contender(name, call, _seconds(call))


def measure(comparison, rounds):
    """Print the comparison, and return whether it met all its targets."""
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


def _seconds(call):
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def _block(call):
    """The median time of a call. The first ones are dropped: they pay for the previous peer."""
    times_for(call, SETTLE_SECONDS)
    return statistics.median(times_for(call, BLOCK_SECONDS))


def times_for(call, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        times.append(_seconds(call))
    return times
