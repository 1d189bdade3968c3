"""Training in one compiled program, and sweeping it over hyperparameters."""

from jaxreg.training.bootstrap import Ensemble, bagging
from jaxreg.training.designs import grid
from jaxreg.training.ensembles import (
    EnsembleErrors,
    OutOfBag,
    ensemble_errors,
    ensemble_prediction,
    out_of_bag,
)
from jaxreg.training.fitting import fit
from jaxreg.training.results import Configuration, FitResult, FitState, SweepResult
from jaxreg.training.stopping import EarlyStopping, EarlyStoppingState, early_stopping
from jaxreg.training.sweeping import sweep

__all__ = [
    "Configuration",
    "EarlyStopping",
    "EarlyStoppingState",
    "Ensemble",
    "EnsembleErrors",
    "FitResult",
    "FitState",
    "OutOfBag",
    "SweepResult",
    "bagging",
    "early_stopping",
    "ensemble_errors",
    "ensemble_prediction",
    "fit",
    "grid",
    "out_of_bag",
    "sweep",
]
