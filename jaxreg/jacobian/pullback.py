"""One forward pass that can then measure the gradient in any output direction."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.dtypes import total, widen
from jaxreg._core.leaves import Mask, pick, put
from jaxreg._core.program import Op, Program
from jaxreg._core.sharding import vary_like
from jaxreg.jacobian.gram import GramRoute
from jaxreg.jacobian.rewrites import apply_quickly
from jaxreg.jacobian.routes import plan

Cotangents = list[jax.Array]
Inner = Callable[[Cotangents, Cotangents | None], jax.Array]


@dataclasses.dataclass(frozen=True)
class Pullback:
    """A program, with a route for each of its selected inputs."""

    program: Program
    gram_routes: list[GramRoute]
    general: Mask

    @classmethod
    def of(cls, program: Program, selected: Mask, directions: int) -> "Pullback":
        routes = plan(program, pick(program.inputs, selected), directions)
        general = put(selected, selected, [route is None for route in routes])
        return cls(program, [route for route in routes if route], tuple(general))

    def footprint(self) -> int:
        """About how many elements one direction's backward pass holds."""
        formed = pick(self.program.inputs, self.general)
        taps = [use.op.outputs[0] for route in self.gram_routes for use in route.uses]
        reached = self.program.downstream(formed + taps)
        ops = tuple(op for op in self.program.ops if reached.intersection(op.outputs))
        return (
            dataclasses.replace(self.program, ops=ops).footprint()
            + 2 * sum(weight.size for weight in formed)
            + 2 * sum(route.footprint for route in self.gram_routes)
        )

    def at(self, arguments: Sequence[jax.Array]) -> Inner:
        """`inner(u, v)` = ⟨Jᵀu, Jᵀv⟩ at `arguments`; `v=None` stands for `u`."""
        # A zero added to an operation's output exposes that output's cotangent.
        tapped = list(dict.fromkeys(use.op for route in self.gram_routes for use in route.uses))
        avals = [op.outputs[0].aval for op in tapped]
        zeros = [vary_like(jnp.zeros(aval.shape, aval.dtype), [aval]) for aval in avals]

        def forward(
            formed: list[jax.Array], zeros: list[jax.Array]
        ) -> tuple[list[jax.Array], list[Sequence[jax.Array]]]:
            taps, seen = dict(zip(tapped, zeros, strict=True)), {}

            def apply(op: Op, operands: Sequence[jax.Array]) -> list[jax.Array]:
                if op not in taps:
                    return apply_quickly(op, operands)
                seen[op] = operands
                return [op.apply(operands)[0] + taps[op]]

            outputs = self.program.run(put(arguments, self.general, formed), apply)
            return outputs, [seen[op] for op in tapped]

        _, backward, seen = jax.vjp(forward, pick(arguments, self.general), zeros, has_aux=True)
        operands = dict(zip(tapped, seen, strict=True))

        def pull(cotangents: Cotangents) -> tuple[list[jax.Array], dict[Op, jax.Array]]:
            gradients, taps = backward(cotangents)
            return [widen(g).ravel() for g in gradients], dict(zip(tapped, taps, strict=True))

        def inner(u: Cotangents, v: Cotangents | None) -> jax.Array:
            left = pull(u)
            right = left if v is None else pull(v)
            return total(
                [jnp.sum(a * b) for a, b in zip(left[0], right[0], strict=True)]
                + [route.inner(operands, left[1], right[1]) for route in self.gram_routes]
            )

        return inner
