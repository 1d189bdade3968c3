"""What is drawn is the data that it stands for."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import checks, linear, plot
from tests.linear.support import regression
from tests.support import assert_close


def lines(ax):
    ax.figure.canvas.draw()
    return {line.get_label(): np.array(line.get_xydata()).T for line in ax.lines}


def swept(**options):
    def run(hyper, key):
        error = (hyper["a"] - 0.1) ** 2 + hyper["b"] + 0.01 * jaxreg.perturb(key, 0.0, 1.0)
        return {"error": jnp.where(hyper["a"] == 10, jnp.nan, error), "sparsity": hyper["a"] / 2}

    return jaxreg.sweep(run, jaxreg.grid(a=[1, 0, 0.1, 0.01, 10], b=[3, 2]), key=0, **options)


@pytest.mark.slow
def test_a_coefficient_path():
    X, y = regression(60, 14)
    loo, names = linear.ridge_loo(X, y, [1, 0, 0.01]), list("abcdefghijklmn")
    given = plt.subplots()[1]
    assert plot.coefficient_path(loo, names=names, ax=given) is given
    drawn, largest = lines(given), abs(loo.path.coef).max(0).argmax()
    assert_close(drawn[names[largest]], np.stack([[0, 0.01, 1], loo.path.coef[[1, 2, 0], largest]]))
    assert drawn["least error"][0, 0] == loo.best().strength
    assert (len(drawn), len(set(drawn) & set(names))) == (15, 10)
    assert given.get_xscale() == "symlog"
    with pytest.raises(ValueError, match="vector of strengths"):
        plot.coefficient_path(loo.best())
    with pytest.raises(ValueError, match="target="):
        plot.coefficient_path(linear.ridge(X, X, [1, 2]))


def test_the_validation_curve_of_a_path():
    loo = linear.ridge_loo(*regression(60, 14), np.geomspace(1e-3, 1, 8))
    ax = plot.validation_curve(loo)
    assert_close(ax.lines[0].get_ydata(), loo.error)
    assert_close(ax.collections[0].get_paths()[0].vertices[:, 1].max(), max(loo.error + loo.stderr))
    assert lines(ax)["within one standard error"][0, 0] == loo.best(simplest=True).strength


def test_the_validation_curve_of_a_sweep():
    results = swept(repeats=3)
    means = results.mean("error").reshape(5, 2)[[1, 3, 2, 0]]
    ax = plot.validation_curve(results, "error", by="b")
    assert_close(lines(ax)["b = 3"], np.stack([[0, 0.01, 0.1, 1], means[:, 0]]))
    assert_close(lines(ax)["best"].ravel(), np.array([0.1, means.min()]))
    assert len(ax.collections) == 2
    assert_close(
        plot.validation_curve(results, "error", over="a").lines[0].get_ydata(), means[:, 1]
    )
    with pytest.raises(ValueError, match=r"these vary: \['a', 'b'\]"):
        plot.validation_curve(results, "error")


def test_a_heat_map():
    results = swept()
    ax = plot.heat_map(results, "error")
    cells = ax.images[0].get_array()
    assert_close(cells[:, :4], results.mean("error").reshape(5, 2)[[1, 3, 2, 0], ::-1].T)
    assert cells.mask[:, 4].all()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "0.01", "0.1", "1", "10"]
    assert ax.patches[0].get_xy() == (1.5, -0.5)


def test_a_sparsity_curve():
    results = swept()
    drawn = lines(plot.sparsity_curve(results, "error", by="b"))["b = 2"]
    assert_close(drawn, np.stack([[0, 0.5, 5, 50], results.mean("error")[[3, 7, 5, 1]]]))


def test_a_learning_curve_ends_at_the_stop():
    def error(w, batch, key=None):
        return jnp.mean((w - batch[1]) ** 2)

    options = {"key": 0, "steps": 1000, "validation": ([0.0], [0.5]), "metric_fn": error}
    result = jaxreg.fit(error, 0.0, optax.sgd(0.05), ([0.0], [1.0]), patience=3, **options)
    drawn = lines(plot.learning_curve(result))
    assert_close(drawn["training loss"], np.stack([np.arange(1, 11), 0.81 ** np.arange(10)]))
    assert drawn["best, at step 7"][1] == drawn["validation metric"][1].min()
    assert "stopped at step 10" in drawn
    plain = jaxreg.fit(error, 0.0, optax.sgd(0.05), ([0.0], [1.0]), key=0, steps=1000)
    assert list(lines(plot.learning_curve(plain))) == ["training loss"]


def test_a_check():
    report = checks.weight_noise(lambda w, x: w**2 * x, 1.5, [1.0], [1.0], [1e-2, 1e-4, 0], key=0)
    drawn = lines(plot.check(report))
    assert_close(drawn["predicted"], np.array([[0, 1e-4, 1e-2], [0, 9e-4, 9e-2]]))
    ratios = lines(plot.check(report, relative=True))["measured: fails"][1]
    assert_close(ratios, np.full(2, 11.5 / 9), 0.05)
    with pytest.raises(ValueError, match="one axis"):
        plot.check(report[0])
