"""What a link needs from the training loop."""

from jaxreg._core.leaves import Leaves
from jaxreg._core.types import PyTree


def required_params(link: str, params: PyTree) -> Leaves:
    if params is None:
        raise ValueError(f"{link} needs the parameters: call update(updates, state, params)")
    return Leaves.of(params)
