"""The generator behind noise for each element of an array."""

from collections.abc import Callable, Sequence

import jax

from jaxreg._backend import philox
from jaxreg._backend.platform import by_platform
from jaxreg._core.keys import Stream, sampler


def draw_each(
    draw: Callable[[jax.Array, jax.Array], jax.Array],
    sources: Sequence[Stream],
    like: Sequence[jax.Array],
) -> list[jax.Array]:
    """`draw(key, array)` for each array of `like`, with a key from that array's stream.

    An NVIDIA GPU is limited here by integer arithmetic, of which Philox needs the least. Its draws
    therefore differ from those of other devices.
    """

    def by_threefry() -> list[jax.Array]:
        return list(map(draw, map(sampler, sources), like))

    def by_philox() -> list[jax.Array]:
        return [
            draw(philox.sampler(source) if x.size <= philox.MOST_ELEMENTS else sampler(source), x)
            for source, x in zip(sources, like, strict=True)
        ]

    # The CPU back end would draw again in every kernel that reads the noise: three times for Adam.
    return by_platform(
        by_threefry, cpu=lambda: jax.lax.optimization_barrier(by_threefry()), cuda=by_philox
    )
