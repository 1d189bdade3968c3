"""Splitting data into training and validation sets."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._core.arguments import count, fraction
from jaxreg._core.data import as_pair, squeezed_shape
from jaxreg._core.keys import numpy_generator
from jaxreg._core.types import Key, PyTree

type Pair = tuple[PyTree, PyTree]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Folds:
    """One copy of the data, and for each fold its training rows and its validation rows.

    `folds[i]` is `(train, validation)`. Folds of one size are next to each other.
    """

    data: Pair
    rows: list[tuple[np.ndarray, np.ndarray]]

    @property
    def sizes(self) -> list[int]:
        """Of the validation sets."""
        return [len(held) for _, held in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> tuple[Pair, Pair]:
        kept, held = self.rows[number]
        return jax.tree.map(lambda x: x[kept], self.data), jax.tree.map(
            lambda x: x[held], self.data
        )

    def __iter__(self) -> Iterator[tuple[Pair, Pair]]:
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        return f"Folds(rows={sum(map(len, self.rows[0]))}, validation sizes={self.sizes})"


def k_fold(data: Pair, folds: Any, *, key: Key | None, stratify: Any = False) -> Folds:
    """Each row is in exactly one validation set, and their sizes differ by at most 1.

    With `key=None` the folds are consecutive stretches. `stratify=True` shares out each class of
    the targets evenly; it may also be one label for each row. If `folds` is a label for each
    row, such as a patient's, each label's rows make up one validation set.

    >>> jaxreg.k_fold((jnp.ones((11, 2)), jnp.ones(11)), 3, key=0)
    Folds(rows=11, validation sizes=[4, 4, 3])
    """
    data, examples = as_pair(data, "data")
    if np.ndim(folds):
        names, labels = np.unique(np.asarray(folds), return_inverse=True)
        if squeezed_shape(labels) != [examples] or len(names) < 2 or stratify is not False:
            raise ValueError(
                f"folds must be a number or, without stratify, several different labels for the "
                f"{examples} rows; got {len(names)} in shape {labels.shape}"
            )
        groups = sorted((np.flatnonzero(labels == i) for i in range(len(names))), key=len)
        return Folds(data, [_split(rows, examples) for rows in groups])
    folds = count("folds", folds, 2)
    if folds > examples:
        raise ValueError(f"folds is {folds}, but there are only {examples} rows")
    order = _order(data, examples, key, stratify)
    is_plain = stratify is False
    held = np.array_split(order, folds) if is_plain else [order[i::folds] for i in range(folds)]
    return Folds(data, [_split(rows, examples) for rows in held])


def hold_out(data: Pair, share: float, *, key: Key | None, stratify: Any = False) -> Folds:
    """One fold, with that share of the rows for validation: with `key=None`, the last ones.

    >>> [(train, validation)] = jaxreg.hold_out(([1, 2, 3, 4], [5, 6, 7, 8]), 0.25, key=None)
    >>> print(*validation)
    [4] [8]
    """
    data, examples = as_pair(data, "data")
    size = round(float(fraction("share", share)) * examples)
    if not 0 < size < examples:
        raise ValueError(f"a share of {share} of {examples} rows leaves one of the two sets empty")
    order = _order(data, examples, key, stratify)
    evenly = (2 * np.arange(size) + 1) * examples // (2 * size)
    return Folds(data, [_split(order[-size:] if stratify is False else order[evenly], examples)])


def _order(data: Pair, examples: int, key: Key | None, stratify: Any) -> np.ndarray:
    """The rows, shuffled and then sorted by class."""
    order = (
        np.arange(examples) if key is None else numpy_generator(key, "folds").permutation(examples)
    )
    if stratify is False:
        return order
    labels = np.asarray(data[1] if stratify is True else stratify)
    if squeezed_shape(labels) != [examples] or (
        labels.dtype.kind == "f" and (labels % 1 != 0).any()
    ):
        raise ValueError(
            f"stratify needs a class label for each of the {examples} rows, got {labels.dtype} of "
            f"shape {labels.shape}; for other targets pass stratify=labels"
        )
    return order[np.argsort(labels.ravel()[order], kind="stable")]


def _split(held: np.ndarray, examples: int) -> tuple[np.ndarray, np.ndarray]:
    is_held = np.isin(np.arange(examples), held)
    return np.flatnonzero(~is_held).astype(np.int32), np.flatnonzero(is_held).astype(np.int32)
