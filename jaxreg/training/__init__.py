"""Training in one compiled program, and sweeping it over hyperparameters."""

from jaxreg.training.designs import grid
from jaxreg.training.fitting import fit
from jaxreg.training.results import Configuration, FitResult, FitState, SweepResult
from jaxreg.training.stopping import EarlyStopping, EarlyStoppingState, early_stopping
from jaxreg.training.sweeping import sweep

__all__ = [
    "Configuration",
    "EarlyStopping",
    "EarlyStoppingState",
    "FitResult",
    "FitState",
    "SweepResult",
    "early_stopping",
    "fit",
    "grid",
    "sweep",
]
