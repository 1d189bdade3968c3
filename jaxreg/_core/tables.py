"""What the labels of pandas objects say, before arrays lose them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core.types import PyTree


def require_one_order(tree: PyTree, axes: Sequence[str] = ("index", "columns")) -> None:
    """Raise if two tables have the same rows or columns, but in different orders."""
    tables = [leaf for leaf in jax.tree.leaves(tree, _is_numbers) if hasattr(leaf, "iloc")]
    for pair, axis in itertools.product(itertools.combinations(tables, 2), axes):
        a, b = (getattr(table, axis, None) for table in pair)
        if a is None or b is None or len(a) != len(b) or a.equals(b):
            continue
        if a.is_unique and a.isin(b).all():
            raise ValueError(
                f"two pandas objects have the same {axis} in different orders: "
                f"{list(a[:3])}... and {list(b[:3])}.... Align them with .reindex, or pass "
                ".to_numpy() to go by position"
            )


def by_name(table: Any, names: Sequence[Any] | None) -> Any:
    """These columns of a table or of one of its rows. Anything else stays as it is."""
    if names is None or not hasattr(table, "iloc") or len(names) == np.ndim(table) == 1:
        return table
    labels = table.keys()
    if missing := [name for name in names if name not in labels]:
        raise ValueError(f"X lacks the columns {missing}; to go by position, pass an array")
    return table[list(names)]


def first_fault(table: Any) -> str:
    """Where a table first has something other than a number, to end a message with."""
    for name, column in table.items() if hasattr(table, "columns") else ():
        if column.isna().any():
            return f": column {name!r} has no value in row {column.isna().idxmax()!r}"
        if np.array(column.tolist()).dtype.kind not in "biuf":
            return f": column {name!r} has {column.iloc[0]!r}; encode it, or drop it"
    return ""


def _is_numbers(node: Any) -> bool:
    """A long list of numbers is not worth walking."""
    return isinstance(node, list) and bool(node) and isinstance(node[0], int | float)
