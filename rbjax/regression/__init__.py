"""Linear regression: closed-form beliefs, penalised estimators and their frequentist risks."""

from rbjax.regression.beliefs import Ellipsoid, Posterior, posterior
from rbjax.regression.conjugate import LRSE
from rbjax.regression.estimators import (
    DoublePareto,
    Estimator,
    Fit,
    GeneralizedRidge,
    GPrior,
    Lasso,
    LeastSquares,
    Ridge,
    fit,
)
from rbjax.regression.oracle import Best, best_g, best_kappa
from rbjax.regression.plots import plot_constraints, plot_risks
from rbjax.regression.priors import model
from rbjax.regression.risks import Risk, risk, simulated_risk
from rbjax.regression.tuning import (
    Choice,
    constraint,
    cross_validate,
    kappa_by_leave_one_out,
    kappa_by_marginal_likelihood,
    kappa_for_constraint,
)

__all__ = [
    "LRSE",
    "Best",
    "Choice",
    "DoublePareto",
    "Ellipsoid",
    "Estimator",
    "Fit",
    "GPrior",
    "GeneralizedRidge",
    "Lasso",
    "LeastSquares",
    "Posterior",
    "Ridge",
    "Risk",
    "best_g",
    "best_kappa",
    "constraint",
    "cross_validate",
    "fit",
    "kappa_by_leave_one_out",
    "kappa_by_marginal_likelihood",
    "kappa_for_constraint",
    "model",
    "plot_constraints",
    "plot_risks",
    "posterior",
    "risk",
    "simulated_risk",
]
