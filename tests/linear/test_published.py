"""Published results. Their data belongs to others, so an environment variable names its folder."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import linear

FOLDER = os.environ.get("JAXREG_REFERENCE_DATA")
pytestmark = pytest.mark.skipif(not FOLDER, reason="JAXREG_REFERENCE_DATA names no folder")


def path(name):
    return Path(FOLDER) / name


def expected(name):
    return json.loads(path(f"{name}/expected.json").read_text())


def terms(fit):
    return np.append(fit.intercept, fit.coef)


def mistakes(fit, X, y):
    return np.sum(np.sign(fit.predict(X)) != y, -1)


def test_prostate():
    table, published = pd.read_csv(path("prostate/prostate.csv")), expected("prostate")
    X, y, is_train = table[published["terms"][1:]], table["lpsa"], table["train"] == "T"
    X = (X - X.mean()) / X.std()
    train = X[is_train], y[is_train]
    strength = linear.strength_for_degrees(train[0], 5)
    assert strength * is_train.sum() == pytest.approx(23.999, abs=5e-4)
    ridge = linear.ridge(*train, strength)
    np.testing.assert_allclose(ridge.coef, published["ridge"]["coef"][1:], atol=3e-3)
    fits = {"ls": linear.ridge(*train, 0), "lasso": linear.lasso(*train, 0.2092, standardize=True)}
    for name, fit in fits.items():
        errors = (fit.predict(X[~is_train]) - y[~is_train]) ** 2
        np.testing.assert_array_equal(terms(fit).round(3), published[name]["coef"])
        assert round(errors.mean(), 3) == published[name]["test_error"]
        assert round(errors.sem(), 3) == published[name]["std_error"]


def test_learning_from_data():
    def read(name):
        a, b, y = np.loadtxt(path(f"lfd/{name}.dta")).T
        return np.column_stack([a**0, a, b, a * a, b * b, a * b, abs(a - b), abs(a + b)]), y

    train, test, published = read("in"), read("out"), expected("lfd")
    fit = linear.ridge(*train, np.array(published["lambda"]) / 35, fit_intercept=False)
    assert list(mistakes(fit, *train)) == published["errors_in_recomputed"]
    assert list(mistakes(fit, *test)) == published["errors_out_read"]


def test_machine_learning_foundations():
    def read(name):
        a, b, y = np.loadtxt(path(f"ntu/hw4_{name}.dat")).T
        return np.column_stack([a**0, a, b]), y

    def fitted(data, multiplier):
        return linear.ridge(*data, multiplier / len(data[1]), fit_intercept=False)

    def error(fit, data):
        return mistakes(fit, *data) / len(data[1])

    def choice(fits, data):
        index = np.argmin(error(fits, data))
        return {"log10_lambda": powers[index], "e_out": error(fits[index], test)}

    def refit(multiplier):
        fit = fitted(train, multiplier)
        return {"e_in": error(fit, train), "e_out": error(fit, test)}

    train, test, powers = read("train"), read("test"), np.arange(2, -11, -1)
    [(first, held)] = jaxreg.hold_out(train, 0.4, key=None)
    whole, partial = fitted(train, 10.0**powers), fitted(first, 10.0**powers)
    folds = jaxreg.k_fold(train, 5, key=None)
    crossed = powers[np.argmin(sum(mistakes(fitted(a, 10.0**powers), *b) for a, b in folds))]
    assert expected("ntu") == {
        "q13": {"lambda": 11.26, **refit(11.26)},
        "q14_min_e_in": choice(whole, train),
        "q15_min_e_out": choice(whole, test),
        "q16_min_e_train": choice(partial, first),
        "q17_min_e_val": choice(partial, held),
        "q18_refit": refit(10.0 ** choice(partial, held)["log10_lambda"]),
        "q19_min_e_cv": {"log10_lambda": crossed},
        "q20_refit": refit(10.0**crossed),
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Norris", "Pontius", "Filip", "Wampler3", "Wampler5"])
@pytest.mark.parametrize("copies", [1, 1000])
def test_nist(name, copies):
    text = path(f"nist/{name}.dat").read_text()
    certified = np.array(re.findall(r"^ +B\d+ +(\S+) +\S+ *$", text, re.M), float)
    y, x = np.tile(np.loadtxt(text.splitlines()[60:]), (copies, 1)).T
    X = np.vander(x, len(certified), increasing=True)
    found = [
        terms(linear.ridge(X[:, 1:], y, 0)),
        terms(linear.ridge(X[:, 1:], y, 0, standardize=True)),
        linear.ridge(X, y, 0, fit_intercept=False).coef,
        terms(linear.lasso(X[:, 1:], y, 0)),
    ]
    np.testing.assert_allclose(found, [certified] * len(found), 1e-6)


@pytest.mark.slow
def test_riboflavin():
    data = np.load(path("riboflavin/riboflavin.npz"))
    X, y = data["X"], data["y"]
    assert linear.strength_grid(X, y, standardize=True)[0] == pytest.approx(0.593416, abs=5e-7)
    fit = linear.lasso(X, y, [0.593417, 0.593415, 0.084115], standardize=True)
    assert list(fit.nonzeros) == [0, 1, 28]
    assert sorted(data["genes"][fit.coef[2] != 0]) == expected("riboflavin")["glmnet_lasso_support"]


@pytest.mark.slow
def test_glmnet():
    table, published = pd.read_csv(path("glmnet/quickstart.csv")), expected("glmnet")
    y, X = table.pop("y").to_numpy(), table.to_numpy()

    def explained(fit, weights):
        total = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
        return 100 * (1 - np.average((fit.predict(X) - y) ** 2, 1, weights) / total)

    for point in published["lasso_coef_intercept_V1_to_V7"]:
        fit = linear.lasso(X, y, point["glmnet_lambda"], standardize=True)
        np.testing.assert_allclose(terms(fit)[:8], point["coef"], atol=2e-4)
    np.testing.assert_allclose(fit.predict(X[:5]), point["predict_first5"], atol=5e-4)

    head, grid = (
        published["lasso_path_head"],
        linear.strength_grid(X, y, depth=1e-4, standardize=True),
    )
    fit = linear.lasso(X, y, grid[:6], standardize=True)
    assert list(grid[:6].round(3)) == head["glmnet_lambda"]
    assert list(fit.nonzeros) == head["df"]
    assert list(explained(fit, None).round(2)) == head["pct_dev"]

    # glmnet solves for y over its standard deviation.
    net, weights = published["weighted_enet"], np.repeat([1, 2], 50)
    options = {"sample_weight": weights, "standardize": True}
    grid = linear.strength_grid(X, y, 20, l1_ratio=0.2, depth=1e-4, **options)[:17]
    spread = np.cov(y, aweights=weights, ddof=0) ** 0.5
    total = 0.2 + 0.8 / spread
    fit = linear.elastic_net(X, y, grid * total, 0.2 / total, **options)
    np.testing.assert_allclose(grid, net["glmnet_lambda"], rtol=5e-4, atol=5e-5)
    assert list(fit.nonzeros) == net["df"]
    np.testing.assert_allclose(explained(fit, weights), net["pct_dev"], atol=0.011)
