"""The program for a chunk of configurations, with all their folds and repeats."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.chunks import map_in_chunks
from jaxreg._core.compiled import Packed
from jaxreg._core.keys import as_raw_keys, as_typed_keys, salted
from jaxreg._core.program import Program, trace
from jaxreg._core.sharding import take_rows
from jaxreg._core.types import PyTree
from jaxreg.training.folds import Folds
from jaxreg.training.sweeps.settings import unsealed

AXIS = "jaxreg_configurations"


class Replicates(NamedTuple):
    """The folds of one size, each with all its repeats. Without folds, `rows` is empty."""

    repeat: np.ndarray
    rows: tuple[jax.Array, ...]


class Shared(NamedTuple):
    """What all configurations have in common."""

    key: jax.Array
    args: Any
    data: PyTree
    replicates: list[Replicates]

    @classmethod
    def of(cls, key: jax.Array, args: PyTree, folds: Folds | None, repeats: int) -> "Shared":
        numbers = np.arange(repeats, dtype=np.int32)
        if folds is None:
            return cls(key, Packed.of(args), None, [Replicates(numbers, ())])
        replicates = []
        for _, alike in itertools.groupby(folds.rows, lambda rows: len(rows[1])):
            rows = jax.tree.map(lambda *x: jnp.repeat(jnp.stack(x), repeats, 0), *alike)
            replicates.append(Replicates(np.resize(numbers, len(rows[0])), rows))
        return cls(key, Packed.of(args), folds.data, replicates)

    def unpacked(self) -> "Shared":
        """With the functions among `args` as leaves, where `compiled` can see what they read."""
        return self._replace(args=self.args.unpack())

    def packed(self) -> "Shared":
        return self._replace(args=Packed.of(self.args))

    def arguments(self, replicate: Replicates, *, varies_key: bool) -> tuple[Any, ...]:
        """The key, sets and `args` of one fold and repeat. The first repeat has the user's key."""
        key = self.key
        if varies_key:
            other = jax.random.fold_in(salted(key, "repeat"), replicate.repeat)
            key = jax.lax.select(replicate.repeat == 0, key, other)
        return (
            key,
            [take_rows(jax.tree.map(jnp.asarray, self.data), x) for x in replicate.rows],
            self.args,
        )


class Lane(NamedTuple):
    """What to do for one configuration.

    `work(hyper, key, carried, args)` gives outputs and whether they diverged. `start(hyper, key,
    args)`, if there is one, gives an example of what is carried from earlier work.
    """

    work: Callable[..., tuple[PyTree, jax.Array]]
    start: Callable[..., PyTree] | None = None
    repeats: int = 1


@dataclasses.dataclass(eq=False)
class Kernel:
    """One lane, traced for each size of fold. It holds none of the user's functions.

    Hyperparameters, what is carried, and results have the configurations on axis 0. The last two
    are lists over the sizes of fold, with the replicates on axis 1.
    """

    programs: list[Program]
    structures: list[Any]
    carried: list[PyTree]
    mesh: jax.sharding.Mesh | None
    varies_key: bool
    compiled: dict[tuple[int, int], Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, lane: Lane, hyper: Packed, shared: Shared, mesh: Any) -> "Kernel":
        """`hyper` is one configuration."""
        kernel = cls([], [], [], mesh, lane.repeats > 1)

        def work(hyper: Packed, carried: Any, key: jax.Array, sets: Any, args: Packed) -> Any:
            state = carried and as_typed_keys(carried.unpack())
            outputs, diverged = lane.work(_settings(hyper), key, state, (*sets, *args.unpack()))
            # No row's number is negative, but XLA refuses a shard_map that reads no argument.
            return Packed.of(as_raw_keys(outputs)), diverged | (hyper.arrays[0] < 0)

        def start(hyper: Packed, key: jax.Array, sets: Any, args: Packed) -> Packed | None:
            state = lane.start and lane.start(_settings(hyper), key, (*sets, *args.unpack()))
            return lane.start and Packed.of(as_raw_keys(state))

        def trace_lanes(hyper: Packed, shared: Shared) -> None:
            for replicates in shared.replicates:
                first = jax.tree.map(lambda x: x[0], replicates)
                rest = shared.arguments(first, varies_key=False)
                carried = jax.eval_shape(start, hyper, *rest)
                zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), carried)
                program, structure = trace(work, hyper, zeros, *rest, opened=())
                kernel.programs.append(program)
                kernel.structures.append(structure)
                kernel.carried.append(carried)

        # Types inside shard_map name its mesh, so the lanes have to be traced there.
        jax.eval_shape(kernel._spread(trace_lanes, jax.P(), None), hyper, shared)
        return kernel

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def result_types(self, rows: int, shared: Shared) -> list[PyTree]:
        types = [
            structure.unflatten(value.aval for value in program.outputs)
            for program, structure in zip(self.programs, self.structures, strict=True)
        ]
        return _stacked_types(types, rows, shared)

    def chunk(
        self, hyper: Packed, carried: list[Any], shared: Shared, at_once: int
    ) -> list[PyTree]:
        """Run the lanes, with at most `at_once` replicates side by side."""

        def of_size(program: Program, structure: Any, replicates: Replicates, carried: Any) -> Any:
            def replicate(item: tuple[Replicates, Any]) -> PyTree:
                rest = jax.tree.leaves(shared.arguments(item[0], varies_key=self.varies_key))

                def lane(own: PyTree) -> PyTree:
                    results = program.run([*jax.tree.leaves(own), *rest])
                    return structure.unflatten(map(jnp.asarray, results))

                return _vectorized(lane, rows)((hyper, item[1]))

            def some(items: PyTree) -> PyTree:
                return _vectorized(replicate, len(items[0].repeat))(items)

            return _swapped(map_in_chunks(some, (replicates, _swapped(carried)), at_once))

        rows = len(hyper.arrays[0])
        return list(map(of_size, self.programs, self.structures, shared.replicates, carried))

    def executable(self, lanes: int, at_once: int, hyper: Packed, shared: Shared) -> Any:
        """`chunk`, compiled for `lanes` configurations on each device, on the arguments' leaves."""
        if (lanes, at_once) in self.compiled:
            return self.compiled[lanes, at_once]
        rows = lanes * self.devices
        own = (
            jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jnp.result_type(x)), hyper
            ),
            _stacked_types(self.carried, rows, shared),
        )

        def chunk(*leaves: list[jax.Array]) -> list[jax.Array]:
            mine, common = map(jax.tree.unflatten, map(jax.tree.structure, (own, shared)), leaves)
            return jax.tree.leaves(self.chunk(mine[0], mine[1], common, at_once))

        specs = jax.P(AXIS), jax.P()
        function = self._spread(chunk, specs[0], specs[0])
        if self.mesh is None:
            program = jax.jit(function)
        else:
            program = jax.jit(
                function, in_shardings=[jax.NamedSharding(self.mesh, x) for x in specs]
            )
        lowered = program.lower(jax.tree.leaves(own), jax.tree.leaves(shared))
        return self.compiled.setdefault((lanes, at_once), lowered.compile())

    def _spread(self, function: Callable[..., Any], own: Any, results: Any) -> Callable[..., Any]:
        if self.mesh is None:
            return function
        # The devices never talk, and checking how values vary would refuse ordinary scans.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(own, jax.P()), out_specs=results, check_vma=False
        )


def _settings(hyper: Packed) -> PyTree:
    return as_typed_keys(unsealed(hyper.unpack()[1]))


def _vectorized(function: Callable[[PyTree], PyTree], length: int) -> Callable[[PyTree], PyTree]:
    """`vmap`, which for one item would only make XLA's products slower."""
    if length > 1:
        return jax.vmap(function)
    return lambda items: jax.tree.map(
        lambda x: x[None], function(jax.tree.map(lambda x: x[0], items))
    )


def _swapped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def _stacked_types(types: list[PyTree], rows: int, shared: Shared) -> list[PyTree]:
    def stacked(tree: PyTree, replicates: Replicates) -> PyTree:
        lead = rows, len(replicates.repeat)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype), tree)

    return list(map(stacked, types, shared.replicates))
