"""Choosing between the plain JAX version of some work and one that is tuned to a platform."""

import contextlib
from collections.abc import Callable

import jax

# It is in the key of every `jit` cache, so that the two versions of a program are never mixed up.
_is_gpu_assumed = jax.make_user_context(False)


def as_on_gpu() -> contextlib.AbstractContextManager[None]:
    """Inside it, functions are traced as for a GPU, wherever they then run. It is for testing."""
    return _is_gpu_assumed(True)


def by_platform[T](plain: Callable[[], T], **tuned: Callable[[], T]) -> T:
    """`plain()`, unless `tuned` has a version for the platform: `cpu`, `cuda` or `tpu`.

    The choice is made when the program is lowered, so it is right for CPU arrays on a machine with
    a GPU, and for an exported program. Every version is traced, and their types must agree.
    """
    if _is_gpu_assumed.value:
        return tuned.get("cuda", plain)()
    return jax.lax.platform_dependent(default=plain, **tuned)


def default_device() -> jax.Device:
    """Where JAX puts an array that nothing else has placed."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def where_float64_runs() -> contextlib.AbstractContextManager[None]:
    """Inside it, new arrays go to the host if the default device is a TPU, which lacks float64."""
    if default_device().platform == "tpu":
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def is_cpu() -> bool:
    """Whether the code being traced is meant for a CPU, as far as is known before lowering.

    It is for choices that shape a whole program, such as the size of a chunk. A wrong answer
    must cost only time.
    """
    if _is_gpu_assumed.value:
        return False
    device = jax.sharding.get_abstract_mesh().abstract_device or default_device()
    return device.platform == "cpu"
