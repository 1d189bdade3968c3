import gc
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

jax.config.update("jax_num_cpu_devices", 2)
# Exact comparisons need more than the TF32 products that a GPU uses by default.
jax.config.update("jax_default_matmul_precision", "highest")
plt.switch_backend("agg")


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
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator runs larger chunks")
