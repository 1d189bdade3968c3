"""Ridge at a single strength by one linear solve, which costs a tenth of the eigenvectors."""

import numpy as np

from jaxreg.linear.data import Data
from jaxreg.linear.moments import Moments, centred
from jaxreg.linear.spectrum import MOST_ERROR, host_products

_PROBES = 4


def direct_ridge(data: Data, moments: Moments, strength: float) -> np.ndarray | None:
    """Coefficients as (targets, features), for data on the host; `None` if they may be inexact."""
    products, units = host_products(data, moments)
    size = len(products)
    system = products + strength * np.eye(size)
    scales = np.sqrt(system.diagonal())[:, None]
    system /= scales * scales.T
    if data.is_tall:
        targets = (np.asarray(moments.products) * units).T
    else:
        targets = centred(data.y, data.weights, data.fit_intercept)[1]
    # What the inverse does to random vectors shows its size. The result does not depend on them.
    probes = np.random.default_rng(0).standard_normal((size, _PROBES))
    try:
        found = np.linalg.solve(system, np.hstack([probes, targets / scales]))
    except np.linalg.LinAlgError:
        return None
    condition = (
        np.linalg.norm(system) * np.linalg.norm(found[:, :_PROBES]) / (size * _PROBES) ** 0.5
    )
    if not condition * np.finfo(float).eps <= MOST_ERROR["float64"]:
        return None
    solution = (found[:, _PROBES:] / scales).T
    return units * (
        solution if data.is_tall else units * (solution @ np.asarray(moments.curvature[0]))
    )
