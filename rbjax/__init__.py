"""Relative belief inference on JAX."""

import importlib

from rbjax import regression, studies
from rbjax.belief.belief import Belief
from rbjax.belief.cells import Cells
from rbjax.belief.discrete import from_masses
from rbjax.belief.region import Region
from rbjax.belief.results import Assessment, Peak
from rbjax.belief.summary import summary
from rbjax.decision.classification import (
    class_log_ratios,
    classify,
    prior_cross_entropy,
    unknown_prevalence,
)
from rbjax.decision.experiment import Experiment
from rbjax.decision.intrinsic.loss import IntrinsicLoss
from rbjax.decision.limits import BallRules, LossRegions, ball_rules, loss_regions
from rbjax.decision.loss import BayesRule, Loss
from rbjax.decision.losses import (
    BallLoss,
    CustomLoss,
    PriorLoss,
    QuadraticLoss,
    WeightedLoss,
    ZeroOneLoss,
)
from rbjax.decision.prediction import predict
from rbjax.decision.regions import LossRegion, loss_region
from rbjax.decision.risk import PriorRisk, prior_risk
from rbjax.decision.rules import BayesRules, bayes_rule, bayes_rules, posterior_risks
from rbjax.draws.from_draws import from_draws
from rbjax.errors import (
    AccuracyError,
    CheckpointError,
    Error,
    FailedReplicatesError,
    InputError,
    MissingExtraError,
)
from rbjax.inference.infer import infer
from rbjax.inference.lrse import lrse
from rbjax.inference.maximization import Optimum
from rbjax.marginals.method import Method
from rbjax.model import elicit
from rbjax.model.model import Model
from rbjax.model.numpyro_adapter.from_numpyro import from_numpyro
from rbjax.serialization import load
from rbjax.status import Status
from rbjax.studies import Batch, Simulation, Study, bias_against, bias_in_favor, sensitivity, study

__all__ = [
    "AccuracyError",
    "Assessment",
    "BallLoss",
    "BallRules",
    "Batch",
    "BayesRule",
    "BayesRules",
    "Belief",
    "Cells",
    "CheckpointError",
    "CustomLoss",
    "Error",
    "Experiment",
    "FailedReplicatesError",
    "InputError",
    "IntrinsicLoss",
    "Loss",
    "LossRegion",
    "LossRegions",
    "Method",
    "MissingExtraError",
    "Model",
    "Optimum",
    "Peak",
    "PriorLoss",
    "PriorRisk",
    "QuadraticLoss",
    "Region",
    "Simulation",
    "Status",
    "Study",
    "WeightedLoss",
    "ZeroOneLoss",
    "ball_rules",
    "bayes_rule",
    "bayes_rules",
    "bias_against",
    "bias_in_favor",
    "class_log_ratios",
    "classify",
    "elicit",
    "from_draws",
    "from_masses",
    "from_numpyro",
    "infer",
    "load",
    "loss_region",
    "loss_regions",
    "lrse",
    "posterior_risks",
    "predict",
    "prior_cross_entropy",
    "prior_risk",
    "regression",
    "sensitivity",
    "studies",
    "study",
    "summary",
    "unknown_prevalence",
]


def __getattr__(name: str) -> object:
    if name == "sklearn":  # an extra, so it is imported on use
        return importlib.import_module("rbjax.sklearn")
    raise AttributeError(f"module 'rbjax' has no attribute {name!r}")
