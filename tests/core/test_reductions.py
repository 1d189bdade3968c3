import jax
import numpy as np
import pytest

from jaxreg._core.reductions import sums
from tests.support import assert_close, assert_equal, normal


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((7, 3), (0,)),
        ((200, 100), (1,)),
        ((211, 3, 50), (0, 1)),
        ((3, 9000), (0,)),
        ((20_011,), None),
        ((20_000,), ()),
    ],
)
def test_one_pass_gives_what_separate_reductions_do(shape, axes):
    x, keep = normal(*shape), {"axis": axes, "keepdims": axes is not None}

    def separately(x):
        return [(3 * x).sum(**keep), (x * x + 1).sum(**keep)]

    def together(x):
        return sums([[x, x * x], [2 * x, x**0]], axes)

    assert_close(*(jax.jvp(f, (x,), (x + 1,)) for f in (together, separately)), atol=1e-4)
    assert_equal(sums([[x, x]], axes, maxima=1)[0], np.max(np.asarray(x), **keep, initial=0))
    counted = [np.int32(x > 0), np.int32(x > 1)]
    assert_equal(sums([counted], axes), [each.sum(**keep) for each in counted])
