"""Free memory follows the limits of the container and the process. Work beyond it is refused."""

import jax
import numpy as np
import psutil
import pytest

import jaxreg
from jaxreg import linear
from jaxreg._backend import memory

MIB = 2**20
V2 = {
    "memory.max": 300 * MIB,
    "memory.high": "max",
    "memory.current": 150 * MIB,
    "memory.stat": f"anon {100 * MIB}\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
}
V1 = {
    "memory.limit_in_bytes": 300 * MIB,
    "memory.usage_in_bytes": 150 * MIB,
    "memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}",
}


def free():
    return memory.free_bytes(jax.devices("cpu")[:1])


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A function that puts the process in stand-in control groups."""

    def enter(membership, folders):
        (tmp_path / "own").write_text(membership + "\n")
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / folder / name).write_text(f"{content}\n")
        monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")

    return enter


@pytest.mark.parametrize(
    ("membership", "folders", "mebibytes"),
    [
        ("0::/", {"": V2}, 200),
        ("0::/", {"": V2 | {"memory.high": 250 * MIB}}, 150),
        ("0::/", {"": V2 | {"memory.current": 400 * MIB}}, 0),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}, 200),
        ("4:memory:/job\n2:cpu,cpuacct:/\n0::/", {"memory/job": V1}, 200),
        ("4:memory:/docker/0a1b", {"memory": V1}, 200),
    ],
)
def test_a_containers_limit_is_respected(container, membership, folders, mebibytes):
    container(membership, folders)
    assert free() == mebibytes * MIB


def test_without_a_limit_the_machines_memory_counts(container):
    container("0::/", {"": V2 | {"memory.max": "max"}})
    assert free() == pytest.approx(psutil.virtual_memory().available, rel=0.2)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_a_limit_on_the_address_space_is_respected():
    process, _ = psutil.Process(), free()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 500 * MIB, before[1]))
    try:
        found = free()
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
    assert 400 * MIB < found < 600 * MIB


def test_a_sweep_that_fits_the_machine_but_not_the_container_is_refused(container, on_cpu):
    def run(hyper, key):
        return jax.numpy.sort(hyper * jax.numpy.arange(2.0**26))[5]

    container("0::/", {"": V2})
    with pytest.raises(MemoryError, match="one configuration needs"):
        jaxreg.sweep(run, [1.0], key=0)


@pytest.mark.parametrize(
    "solver",
    [
        lambda X, y: linear.ridge(X, y, 1),
        lambda X, y: linear.constrained_lasso(X, y, 1),
        lambda X, y: linear.degrees_of_freedom(X, 1),
        lambda X, y: linear.lasso_cv(X, y, key=0),
        lambda X, y: linear.solve(X, y, jaxreg.l1(1)),
        lambda X, y: linear.sparse_code(X, y, 1),
        linear.lasso,
        linear.ridge_loo,
        linear.strength_grid,
    ],
)
def test_a_linear_problem_beyond_memory_is_refused_before_it_is_read(solver):
    X = np.broadcast_to(1.0, (10**6, 10**6))
    with pytest.raises(MemoryError, match=r"1,000,000 features needs about \d+ TB"):
        solver(X, X[0])


@pytest.mark.slow
def test_a_long_path_is_refused_where_one_fit_is_not(container, on_cpu):
    container("0::/", {"": V2})
    X = np.random.default_rng(0).normal(size=(4000, 2))
    assert linear.ridge_loo(X, X[:, 0], 0).error < 1e-20
    with pytest.raises(MemoryError, match=r"needs about 1\.28 GB of memory, but 210 MB"):
        linear.ridge_loo(X, X[:, 0], np.ones(10_000))
