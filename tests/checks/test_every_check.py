"""What all the checks have in common."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import checks
from tests.support import assert_close, init_mlp, mlp, normal, temporary_bytes


def calls(model):
    def dropped(params, x, key):
        return model(params, jaxreg.dropout(key, x, 0.2))

    def stacked(params):
        return jax.tree.map(
            lambda w: jnp.stack([w, -w, 0 * w, w]) if eqx.is_array(w) else w, params
        )

    return {
        "weight_noise": lambda w, x, y, **kw: checks.weight_noise(model, w, x, y, 0.1, **kw),
        "input_noise": lambda w, x, y, **kw: checks.input_noise(model, w, x, y, 0.1, **kw),
        "gradient": lambda w, x, y, **kw: checks.weight_noise_gradient(model, w, x, y, 0.1, **kw),
        "dropout": lambda w, x, y, **kw: checks.dropout(dropped, w, x, y, **kw),
        "scaling": lambda w, x, y, **kw: checks.weight_scaling(dropped, w, x, **kw),
        "labels": lambda w, x, y, **kw: checks.label_smoothing(
            model, w, x, [0] * len(x), 0.1, **kw
        ),
        "ensemble": lambda w, x, y, **kw: checks.ensemble(model, stacked(w), x, y, **kw),
        "l2": lambda w, x, y, **kw: checks.l2_shrinkage(model, w, x, y, 1.0, **kw)[0],
        "stopping": lambda w, x, y, **kw: checks.early_stopping(model, w, x, y, 0.1, 5, **kw)[0],
    }


CALLS = calls(mlp)
SAMPLED = [name for name in CALLS if name not in ("l2", "stopping")]
PARAMS, X, Y = init_mlp(3, 4, 2), normal(8, 3), normal(8, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_form_under_jit_vmap_and_sweep(name):
    check = CALLS[name]
    report = check(PARAMS, pd.DataFrame(np.asarray(X)), Y.tolist(), key=0)
    assert isinstance(report, checks.Report)
    assert report.low <= report.measured <= report.high
    assert f"Verdict: {report.verdict}. {report.reason}" in " ".join(str(report).split())

    def run(hyper, key):
        return check(PARAMS, X * hyper["scale"], Y, key=key, tolerance=hyper["tolerance"])

    swept = jaxreg.sweep(run, {"scale": [1, 1, np.nan], "tolerance": [0, 1e9, 1e9]}, key=0).outputs
    assert_close(swept[0].measured, report.measured, 1e-3)
    assert swept.holds.tolist() == [False, True, False]
    assert "NaN" in swept.reason[2] and not swept.fails[2]
    assert "verdict" in str(swept).splitlines()[0]
    with pytest.raises(TypeError, match="three possible verdicts"):
        bool(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_an_equinox_model_in_16_bits_on_a_sharded_batch(name, shard_rows):
    model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, dtype=jnp.bfloat16, key=jax.random.key(0))
    report = calls(lambda model, x: jax.vmap(model)(x))[name](
        model, shard_rows(X), shard_rows(Y), key=0
    )
    assert report.measured.dtype == jnp.float32 and np.isfinite(report.measured)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_memory_does_not_grow_with_the_samples(name, on_cpu):
    def bytes_for(**options):
        x = normal(512, 64)
        return temporary_bytes(
            lambda w, x: CALLS[name](w, x, x, key=0, **options), init_mlp(64, 256, 64), x
        )

    assert bytes_for(samples=2**20, max_samples=2**24) < max(2 * bytes_for(samples=2**12), 2**26)
