"""`jax.jit` for functions that take the user's own functions as arguments."""

import contextvars
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import jax

from jaxreg._core.dtypes import is_array
from jaxreg._core.leaves import Mask, pick, put
from jaxreg._core.types import PyTree

_ATTRIBUTE_DEPTH = 3
_MOST_LARGE_PROGRAMS = 12
_PLAIN = (bool, int, float, str, bytes, type(None))

_programs: dict[Hashable, tuple[Callable[..., Any], list[Any]]] = {}
# The call being traced. A cached program must not hold it, or its functions could never die.
_call: contextvars.ContextVar[Callable[..., Any]] = contextvars.ContextVar("call")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Any tree in a form that JAX transforms accept: all that is not an array is static."""

    arrays: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    mask: Mask = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, treedef = jax.tree.flatten(tree)
        mask = tuple(map(is_array, leaves))
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return cls(pick(leaves, mask), others, mask, treedef)

    def unpack(self, arrays: list[Any] | None = None) -> PyTree:
        arrays = self.arrays if arrays is None else arrays
        return self.treedef.unflatten(put(self.others, self.mask, arrays))


class Snapshot:
    """A user's function as a static argument: equal to another if both read the same values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._marks, self._kept_alive = _fingerprint(function)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __hash__(self) -> int:
        return hash(self._marks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._marks == other._marks


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile once per set of shapes and of the values that the arguments' functions can read.

    With `static_argnums`, a loss that reads a rebound global (`for strength in ...:` in a
    notebook) would silently keep its first value, although the user never called `jit`.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        packed = Packed.of((args, kwargs))

        def call(arrays: list[Any]) -> Packed:
            args, kwargs = packed.unpack(arrays)
            return Packed.of(function(*args, **kwargs))

        def identify() -> tuple[Any, list[Any]]:
            marks, found = _fingerprint(packed.others)
            return (function, packed.treedef, packed.mask, marks), found

        known = _programs.get(identify()[0])
        program = known[0] if known else jax.jit(lambda arrays: _call.get()(arrays))
        token = _call.set(call)
        try:
            result = program(packed.arrays)
        finally:
            _call.reset(token)
        if not known:
            _remember(program, *identify())  # Tracing may have changed what they read.
        return result.unpack()

    return cast(Function, wrapper)


def sparingly_jitted[Function: Callable[..., Any]](function: Function) -> Function:
    """`jax.jit` for a large program, kept for the latest shapes only. Keywords are static.

    On CPU each kernel takes memory maps, and Linux aborts a process that has 65,530 of them.
    """

    @functools.lru_cache(_MOST_LARGE_PROGRAMS)
    def program(_types: Hashable, **options: Hashable) -> Callable[..., Any]:
        return jax.jit(lambda *args: function(*args, **options))

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Hashable) -> Any:
        leaves, structure = jax.tree.flatten(args)
        return program((structure, *map(jax.typeof, leaves)), **options)(*args)

    return cast(Function, wrapper)


def _remember(program: Callable[..., Any], key: Hashable, found: list[Any]) -> None:
    """Keep `program` until one of the objects that `key` identifies dies."""
    forget = functools.partial(_programs.pop, key)  # The dead reference serves as pop's default.
    references = [weakref.ref(x, forget) if type(x).__weakrefoffset__ else x for x in found]
    _programs[key] = program, references


def _fingerprint(value: Any) -> tuple[Any, list[Any]]:
    """A key for all that `value` can read, which holds while those objects live."""
    found = list(_reachable(value, {}))
    return tuple((type(x), x) if isinstance(x, _PLAIN) else id(x) for x in found), found


def _reachable(value: Any, seen: dict[int, int]) -> Iterator[Any]:
    """`value`, and what it can read through containers, closures, globals and attributes."""
    parts: Sequence[Any] = ()
    if isinstance(value, types.MethodType):
        function = value.__func__
        names = list(_names(function.__code__)) if hasattr(function, "__code__") else []
        parts = [value.__self__, function, *_attributes([value.__self__], names)]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif not isinstance(value, list | tuple | dict | types.FunctionType):
        yield value
    elif id(value) in seen:
        yield f"object {seen[id(value)]} again"
    else:
        seen[id(value)] = len(seen)
        if isinstance(value, types.FunctionType):
            yield value
            parts = _variables(value)
        else:
            yield len(value)
            parts = [*value, *value.values()] if isinstance(value, dict) else value
    for part in parts:
        yield from _reachable(part, seen)


def _variables(function: types.FunctionType) -> list[Any]:
    namespace, names = function.__globals__, list(_names(function.__code__))
    used = [namespace[name] for name in names if name in namespace]
    # Functions imported from other modules are library code, whose globals do not change.
    own = [x for x in used if getattr(x, "__globals__", namespace) is namespace]
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    settings = _attributes([*own, *cells], names)
    return [*own, *cells, *settings, function.__defaults__, function.__kwdefaults__]


def _attributes(owners: list[Any], names: list[str]) -> list[Any]:
    """The data that code mentioning `names` may read from `owners`, as in `config.strength`."""
    found = []
    for _ in range(_ATTRIBUTE_DEPTH):
        stores = [getattr(owner, "__dict__", {}) for owner in owners]
        owners = [s[name] for s in stores for name in names if name in s and not callable(s[name])]
        found += owners
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
