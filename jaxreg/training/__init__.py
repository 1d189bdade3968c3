"""Training in one compiled program, and sweeping it over hyperparameters."""

from jaxreg.training.bootstrap import Ensemble, bagging
from jaxreg.training.ensembles import (
    EnsembleErrors,
    OutOfBag,
    ensemble_errors,
    ensemble_prediction,
    out_of_bag,
)
from jaxreg.training.fitting import fit
from jaxreg.training.folds import Folds, hold_out, k_fold
from jaxreg.training.results import FitResult, FitState
from jaxreg.training.stopping import EarlyStopping, EarlyStoppingState, early_stopping
from jaxreg.training.sweeps.designs import (
    grid,
    log_uniform,
    quasi_random_design,
    random_design,
    uniform,
)
from jaxreg.training.sweeps.halving import successive_halving
from jaxreg.training.sweeps.results import Configuration, SweepInterrupted, SweepResult
from jaxreg.training.sweeps.settings import Static, static
from jaxreg.training.sweeps.sweeping import refit, sweep

__all__ = [
    "Configuration",
    "EarlyStopping",
    "EarlyStoppingState",
    "Ensemble",
    "EnsembleErrors",
    "FitResult",
    "FitState",
    "Folds",
    "OutOfBag",
    "Static",
    "SweepInterrupted",
    "SweepResult",
    "bagging",
    "early_stopping",
    "ensemble_errors",
    "ensemble_prediction",
    "fit",
    "grid",
    "hold_out",
    "k_fold",
    "log_uniform",
    "out_of_bag",
    "quasi_random_design",
    "random_design",
    "refit",
    "static",
    "successive_halving",
    "sweep",
    "uniform",
]
