"""Σₖ ⟨Jᵀuₖ, Jᵀvₖ⟩ for each example of a batch, in bounded memory.

J is one example's Jacobian with respect to the selected weights. Unit vectors uₖ = vₖ give its
squared norm, random ones an estimate of that, and vₖ = H·uₖ the Gauss-Newton trace.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.chunks import map_in_chunks
from jaxreg._core.data import example_count, split_rows
from jaxreg._core.dtypes import is_array, is_float, wide_dtype
from jaxreg._core.leaves import Leaves, Mask, pick
from jaxreg._core.program import Program, trace
from jaxreg._core.sharding import vary_like, with_rows
from jaxreg._core.types import ApplyFn, PyTree
from jaxreg.jacobian.independence import program_for_one_example
from jaxreg.jacobian.pullback import Pullback

_CHUNK_ELEMENTS = 2**26
# Directions share a forward pass, examples share matrix products: keep some of both.
_FEWEST_EXAMPLES = 8

Direction = Callable[[jax.Array], tuple[jax.Array, jax.Array | None]]
"""k -> (uₖ, vₖ), each (batch, width), or (width,) for all examples alike. `None` repeats uₖ."""


class Jacobian:
    """The per-example Jacobians of a model on a batch, never formed."""

    def __init__(self, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, selected: Mask) -> None:
        self.batch = example_count(inputs, "inputs")
        self._inputs, structure = jax.tree.flatten(inputs)
        leaves = Leaves.of(params)
        arrays = tuple(map(is_array, leaves.values))
        types = [jax.typeof(x) for x in self._inputs]
        self._params = [vary_like(w, types) for w in leaves.pick(arrays)]
        self.selected = (*pick(selected, arrays), *[False] * len(self._inputs))

        def model(params: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
            outputs = apply_fn(
                leaves.replace(arrays, params), jax.tree.unflatten(structure, inputs)
            )
            return [output for output in jax.tree.leaves(outputs) if is_float(output)]

        def trace_at(rows: int) -> Program:
            inputs = [with_rows(x, rows) for x in self._inputs]
            return trace(model, self._params, inputs)[0].pruned()

        self.whole = trace_at(self.batch)
        shapes = [output.shape for output in self.whole.outputs]
        if not shapes or (self.batch > 1 and any(s[:1] != (self.batch,) for s in shapes)):
            raise ValueError(
                f"apply_fn must return float arrays with one row for each of the {self.batch} "
                f"examples, got float outputs of shapes {shapes}"
            )
        single = program_for_one_example(self.whole, self.batch, trace_at)
        # A model that mixes examples needs backward passes through the whole batch for each.
        self.mixes_examples = single is None
        self.program = single or self.whole
        self.width = sum(output.size for output in self.whole.outputs) // self.batch
        self.dtype = np.result_type(*(wide_dtype(out.aval.dtype) for out in self.whole.outputs))

    def unit(self, k: jax.Array) -> jax.Array:
        return jax.nn.one_hot(k, self.width, dtype=self.dtype)

    def squared_norms(self) -> jax.Array:
        return self.contract(lambda k: (self.unit(k), None), self.width)

    def contract(self, direction: Direction, count: int) -> jax.Array:
        """Σₖ ⟨Jᵀuₖ, Jᵀvₖ⟩ over `count` directions, with shape (batch,)."""
        pullback = Pullback.of(self.program, self.selected, count)
        passes = max(1, _CHUNK_ELEMENTS // max(1, pullback.footprint()))
        most = min(
            passes // min(self.batch, _FEWEST_EXAMPLES),
            _CHUNK_ELEMENTS // (self.batch * self.width),
        )
        chunks = -(-count // max(1, most))
        size = -(-count // chunks)

        def contract_chunk(ks: jax.Array) -> jax.Array:
            u, v = jax.vmap(direction, out_axes=-2)(ks)
            if chunks * size > count:  # The last chunk is padded with zero directions.
                u = jnp.where((ks < count).reshape(*[1] * (u.ndim - 2), size, 1), u, 0)
            return self._each_example(pullback, (u, v), passes // size)

        ks = jnp.arange(chunks * size).reshape(chunks, size)
        if chunks == 1:
            return contract_chunk(ks[0])
        return jax.lax.map(jax.checkpoint(contract_chunk, prevent_cse=False), ks).sum(axis=0)

    def _each_example(self, pullback: Pullback, directions: tuple[Any, Any], limit: int) -> Any:
        outputs = [output.aval for output in pullback.program.outputs]

        def one(item: PyTree) -> jax.Array:
            example, own = item

            def cotangents(row: jax.Array | None) -> Any:
                if row is None:
                    return None
                matrix = row[None]
                if self.mixes_examples:
                    matrix = jnp.where(jnp.arange(self.batch)[:, None] == example, matrix, 0)
                parts = zip(split_rows(matrix, outputs), outputs, strict=True)
                return [vary_like(part, [aval]) for part, aval in parts]

            inputs = self._inputs if self.mixes_examples else [x[None] for x in example]
            inner = pullback.at([*self._params, *inputs])
            u, v = (shared if x is None else x for shared, x in zip(directions, own, strict=True))
            return jax.vmap(lambda u, v: inner(cotangents(u), cotangents(v)))(u, v).sum()

        examples = jnp.arange(self.batch) if self.mixes_examples else self._inputs
        per_example = [x if x is not None and x.ndim == 3 else None for x in directions]
        return map_in_chunks(one, (examples, per_example), limit)
