"""A sweep's checkpoint folder: `sweep.json`, and an Orbax checkpoint for each finished chunk.

Both are renamed into place when complete, so a kill leaves nothing half written under its name.
"""

__lazy_modules__ = ["orbax.checkpoint"]

import functools
import hashlib
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint
from jax.experimental import multihost_utils

from jaxreg._core.dtypes import is_array
from jaxreg._core.keys import as_raw_keys
from jaxreg._core.leaves import Leaves
from jaxreg._core.types import PyTree
from jaxreg.training.sweeps.devices import fetched
from jaxreg.training.sweeps.settings import is_static

FORMAT = 1
_MANIFEST, _DRAFT = "sweep.json", "sweep.json.draft"


class Folder:
    """Opening it checks that it belongs to this sweep, before anything is written."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self._path = pathlib.Path(path).expanduser().resolve()
        self._orbax = orbax.checkpoint.Checkpointer(orbax.checkpoint.StandardCheckpointHandler())
        self._names = sorted(x.name for x in self._path.glob("*"))
        if _MANIFEST in self._names:
            self._require_same(identity)
        elif set(self._names) - {_DRAFT}:
            raise ValueError(f"{self._path} has other files, and no {_MANIFEST}; use a new folder")
        if jax.process_count() > 1:
            message = "checkpoint must be one folder that all processes share."
            multihost_utils.assert_equal(np.int32(len(self._names)), message)
        if _MANIFEST not in self._names and jax.process_index() == 0:
            self._path.mkdir(parents=True, exist_ok=True)
            with open(self._path / _DRAFT, "w", encoding="utf-8") as file:
                json.dump({"format": FORMAT, **identity}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            (self._path / _DRAFT).replace(self._path / _MANIFEST)

    def chunks(self, part: str, like: list[np.ndarray]) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """The rows and arrays that were saved for a part of the sweep."""
        for name in self._names:
            if found := re.fullmatch(rf"{part}-\d+-(\d+)", name):
                rows = int(found[1])
                blank = _as_bytes(
                    np.zeros(rows), [np.zeros((rows, *x.shape[1:]), x.dtype) for x in like]
                )
                try:
                    saved = self._orbax.restore(self._path / name, blank)
                except Exception as error:  # Orbax has many kinds.
                    raise ValueError(
                        f"{self._path / name} is damaged; delete it to run its configurations again"
                    ) from error
                arrays = [
                    saved[str(i)][1:].view(x.dtype).reshape(rows, *x.shape[1:])
                    for i, x in enumerate(like)
                ]
                yield saved["rows"], arrays

    def save(self, part: str, rows: np.ndarray, arrays: list[np.ndarray]) -> None:
        # Ctrl-C may have come just after this very chunk was saved.
        path = self._path / f"{part}-{rows[0]}-{len(rows)}"
        self._orbax.save(path, _as_bytes(rows, arrays), force=True)

    def _require_same(self, identity: dict[str, Any]) -> None:
        try:
            found = json.loads((self._path / _MANIFEST).read_bytes())
            version = found["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._path / _MANIFEST} is damaged, or not a sweep's") from error
        if version != FORMAT:
            raise ValueError(f"{self._path} has format {version}, which needs a newer jaxreg")
        if differing := [name for name, value in identity.items() if found.get(name) != value]:
            raise ValueError(
                f"{self._path} belongs to another sweep, with other {' and '.join(differing)}. "
                "It has been left as it is; use a new folder"
            )


def digest(tree: PyTree) -> str:
    """Of the paths and contents of a tree, the same in every process and release."""
    tree = jax.tree.map(
        lambda x: (x.codes, list(map(_describe, x.options))) if is_static(x) else x,
        tree,
        is_leaf=is_static,
    )
    leaves, total = Leaves.of(as_raw_keys(tree)), hashlib.blake2b(digest_size=16)
    for place, value in zip(leaves.places, leaves.values, strict=True):
        total.update(place.path.encode())
        if is_array(value):
            array = np.asarray(fetched(value) if isinstance(value, jax.Array) else value)
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
            total.update(f"{array.dtype} {array.shape}".encode())
            total.update(array.ravel().view(np.uint8).data)
        else:
            total.update(_describe(value).encode())
    return total.hexdigest()


def _describe(value: Any) -> str:
    if isinstance(value, functools.partial):
        return digest((value.func, value.args, value.keywords))
    if isinstance(value, jax.ShapeDtypeStruct):
        return f"{value.dtype} {value.shape}"
    if is_array(value) or not jax.tree_util.all_leaves([value]):
        return digest(value) if value is not None else "None"
    name = getattr(value, "__name__", None)
    return name or re.sub(r" at 0x\w+", "", repr(value))


def _as_bytes(rows: np.ndarray, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Each array's bytes, after one byte of padding: Orbax refuses empty arrays."""
    padded = (np.concatenate([np.zeros(1, np.uint8), x.ravel().view(np.uint8)]) for x in arrays)
    return {"rows": rows.astype(np.int32), **{str(i): x for i, x in enumerate(padded)}}
