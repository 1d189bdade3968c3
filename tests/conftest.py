import gc
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

from jaxreg._backend.platform import as_on_gpu, is_cpu

jax.config.update("jax_num_cpu_devices", 2)
# Exact comparisons need more than the TF32 products that a GPU uses by default.
jax.config.update("jax_default_matmul_precision", "highest")
# The workers share programs through this folder, and a second run compiles next to nothing.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / "build/jax-cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
plt.switch_backend("agg")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """All cases of an exhaustive test but its last are slow."""
    for item, following in zip(items, [*items[1:], None], strict=True):
        is_last = following is None or following.function is not item.function
        if item.get_closest_marker("long") or (
            item.get_closest_marker("exhaustive") and not is_last
        ):
            item.add_marker("slow")


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would visit all of JAX.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests spend their time compiling. Only the long ones gain from LLVM's passes."""
    is_long = request.node.get_closest_marker("long") is not None
    jax.config.update("jax_disable_most_optimizations", is_cpu() and not is_long)


@pytest.fixture
def gpu_code():
    """Run the code that is meant for a GPU, on whichever device is here."""
    with as_on_gpu():
        yield


@pytest.fixture(autouse=True)
def no_figures_left_open():
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel takes memory maps, of which Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(params=["Auto", "Explicit"])
def shard_rows(request):
    """A function that spreads axis 0 of an array over two CPU devices."""
    kind = getattr(jax.sharding.AxisType, request.param)
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu"))
    with jax.default_device(jax.devices("cpu")[0]), jax.set_mesh(mesh):
        yield lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.fixture
def on_cpu():
    """For limits that hold on CPU only."""
    if not is_cpu():
        pytest.skip("an accelerator runs larger chunks")
