"""Time adelie's lasso path. It needs NumPy 1, so it runs in an environment of its own."""

import statistics
import sys
import time

import adelie
import numpy as np

problem = np.load(sys.argv[1])
X, y, strengths = np.asfortranarray(problem["X"]), problem["y"], problem["strengths"]
times, deadline = [], time.perf_counter() + 1
while len(times) < 2 or time.perf_counter() < deadline:
    started = time.perf_counter()
    path = adelie.grpnet(
        X,
        adelie.glm.gaussian(y),
        lmda_path=strengths,
        tol=float(sys.argv[2]),
        intercept=False,
        early_exit=False,
        progress_bar=False,
        max_iters=10**7,
    )
    times.append(time.perf_counter() - started)
np.savez(sys.argv[3], coef=path.betas.toarray(), seconds=statistics.median(times[1:]))
