"""`jaxreg.weights`: telling kernels and embeddings from biases and gains.

Rank alone cannot do it, since stacking layers gives a bias the rank of a kernel. So this reads
a leaf's name, the layer that holds it and the shapes beside it.
"""

import collections
import dataclasses
import functools
import re

import numpy as np

from jaxreg._core.leaves import Leaves, Place, pick
from jaxreg._core.selection import Selection

type Shape = tuple[int, ...]

_KERNEL_WORDS = {"kernel", "kernels", "embedding", "embeddings", "w", "coef", "weights"}
_OTHER_WORDS = {"bias", "biases", "intercept", "offset", "shift", "scale", "gain", "gamma", "beta"}
_STATISTIC_WORDS = {"mean", "var", "variance"}
_NORM_WORD = re.compile(r"[a-z]*norm(alization)?|ln|bn|gn")
_SHORT_FOR_BIAS = re.compile(r"b[a-z]?")


@dataclasses.dataclass(frozen=True, repr=False)
class _Weights(Selection):
    def matches(self, leaves: Leaves) -> list[bool]:
        places = tuple(pick(leaves.places, leaves.trainable))
        return _classify(places, tuple(map(np.shape, leaves.pick(leaves.trainable))))

    def __repr__(self) -> str:
        return "jaxreg.weights"


weights: Selection = _Weights()
"""For `where=`: kernels and embeddings, but no bias, norm gain or statistic."""


@functools.lru_cache(maxsize=128)
def _classify(places: tuple[Place, ...], shapes: tuple[Shape, ...]) -> list[bool]:
    layers: dict[tuple[str, ...], dict[str, Shape]] = collections.defaultdict(dict)
    for place, shape in zip(places, shapes, strict=True):
        layers[place.names[:-1]]["".join(place.names[-1:])] = shape
    return [
        _is_weight(place, shape, layers[place.names[:-1]])
        for place, shape in zip(places, shapes, strict=True)
    ]


def _is_weight(place: Place, shape: Shape, layer: dict[str, Shape]) -> bool:
    named = [name for name in place.names if not name.isdigit()] or [""]
    words = _words(named[-1])
    is_vector = sum(size > 1 for size in shape) <= 1
    if words & {"kernel", "embedding"} and not words & _OTHER_WORDS:
        return len(shape) >= 1
    if words & _OTHER_WORDS or _belongs_to_norm(place, named):
        return False
    if words & _STATISTIC_WORDS and not words & _KERNEL_WORDS:
        return False
    if words == {"weight"} and "bias" in layer:
        return shape != layer["bias"]
    if not words & (_KERNEL_WORDS | {"lora"}) and any(map(_SHORT_FOR_BIAS.fullmatch, words)):
        return not is_vector and all(len(other) <= len(shape) for other in layer.values())
    if layer.keys() == {"0", "1"} and place.names[-1] == "1" and _is_bias_of(layer["0"], shape):
        return False
    return len(shape) >= (1 if words & _KERNEL_WORDS else 2)


def _belongs_to_norm(place: Place, named: list[str]) -> bool:
    owner = place.owner.__name__ if place.owner else ""
    return any(_NORM_WORD.fullmatch(word) for name in (owner, *named[-2:]) for word in _words(name))


def _is_bias_of(kernel: Shape, shape: Shape) -> bool:
    """Whether `shape` fits the second half of an unnamed (kernel, bias) pair."""
    stack, matrix = kernel[:-2], kernel[-2:]
    return any(shape in ((*stack, size), (*stack, 1, size)) for size in matrix)


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
