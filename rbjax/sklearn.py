"""The relative belief classifier, as a scikit-learn estimator."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import special

from rbjax.decision.classification import class_log_ratios, normalize_log_priors
from rbjax.decision.losses import PriorLoss
from rbjax.errors import Error, InputError, MissingExtraError
from rbjax.model.inputs import as_array, check_input
from rbjax.numerics.backend import use_precision

try:
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline
    from sklearn.utils import assert_all_finite, get_tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

    from rbjax.decision.fitted_priors import find_fitted_priors, solve_stationary_priors
except ImportError as error:
    raise MissingExtraError(
        "rbjax.sklearn needs scikit-learn 1.6 or later: pip install 'rbjax[sklearn]'."
    ) from error


class RelativeBeliefClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Predicts the class whose probability the features raise most above its prior.

    Given correct probabilities, that minimises the sum of the per-class error rates.

    Args:
        estimator: Any classifier with `predict_proba`. By default, logistic regression.
        eta: A class's prior counts as at least this. At 1 the prediction is the likeliest class.
        priors: The classes' priors, in the order of `classes_` or as a dict by label. By default,
            their weighted shares of the training data. They matter only if η > 0.
        fitted_priors: The priors that the estimator's probabilities assume. "auto" finds them from
            its behaviour, so that a balanced classifier is not corrected twice. That can take up
            to four more fits. "balanced" takes them as equal, and "estimate" measures them from its
            probabilities on the training data alone. Or give them as for `priors`.

    Attributes:
        estimator_: The fitted clone of `estimator`.
        classes_: The labels.
        priors_: The priors of those.
        fitted_priors_: The priors that `estimator_` assumes.
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        eta: float = 0.0,
        priors: Any = None,
        fitted_priors: Any = "auto",
    ) -> None:
        self.estimator = estimator
        self.eta = eta
        self.priors = priors
        self.fitted_priors = fitted_priors

    def _get_estimator(self) -> Any:
        return LogisticRegression() if self.estimator is None else self.estimator

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, **params: Any
    ) -> "RelativeBeliefClassifier":
        """Fits the estimator, which also gets the sample weights and any other parameters."""
        with use_precision(), _as_input_errors():
            PriorLoss(self.eta).log_floor()
            if y is None:
                raise InputError(
                    "The classifier requires y to be passed, but the target y is None."
                )
            y = column_or_1d(y, warn=True)
            assert_all_finite(y, input_name="y")
            check_classification_targets(y)
            weights = _as_weights(sample_weight, len(y))
        estimator = self._get_estimator()
        if not hasattr(estimator, "get_params") or isinstance(estimator, type):
            raise InputError(f"estimator must be a scikit-learn classifier, not {estimator!r}.")
        if sample_weight is not None:
            params = {**params, _get_weight_parameter(estimator): weights}
        with _as_input_errors():
            self.estimator_ = clone(estimator).fit(X, y, **params)
        # Some ensembles have it only once they are fitted.
        if not hasattr(self.estimator_, "predict_proba"):
            raise InputError(
                f"{type(estimator).__name__} is not a classifier with predict_proba. Wrap it in "
                "CalibratedClassifierCV."
            )
        self.classes_ = np.asarray(self.estimator_.classes_)
        membership = y[:, None] == self.classes_
        check_input(membership.any(1), "y has labels that the estimator does not know.")
        totals = weights @ membership
        self.priors_ = self._normalize_priors(
            totals if self.priors is None else self.priors, "priors"
        )
        fitted_priors = self._get_fitted_priors(X, y, weights, params)
        self.fitted_priors_ = self._normalize_priors(fitted_priors, "fitted_priors")
        if self.priors is None:
            self.priors_ = self._normalize_priors(totals * (self.fitted_priors_ > 0), "priors")
        check_input(
            (self.fitted_priors_ > 0) | (self.priors_ == 0),
            "A class has a positive prior, but the estimator gives it none.",
        )
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    def _get_fitted_priors(self, X: Any, y: np.ndarray, weights: np.ndarray, params: dict) -> Any:
        if not isinstance(self.fitted_priors, str):
            return self.fitted_priors
        if self.fitted_priors == "auto":
            return find_fitted_priors(self.estimator_, X, y, weights, params)
        class_weights = (y[:, None] == self.classes_) * weights[:, None]
        if self.fitted_priors == "balanced":
            return 1.0 * class_weights.any(0)
        if self.fitted_priors == "estimate":
            return solve_stationary_priors(self.estimator_.predict_proba(X), class_weights)
        raise InputError(
            "fitted_priors must be 'auto', 'balanced', 'estimate' or numbers, not "
            f"{self.fitted_priors!r}."
        )

    def _normalize_priors(self, priors: Any, name: str) -> np.ndarray:
        if isinstance(priors, Mapping) or hasattr(priors, "reindex"):
            if missing := [label for label in self.classes_.tolist() if label not in priors]:
                raise InputError(f"{name} has no entry for the classes {missing}.")
            priors = [priors[label] for label in self.classes_.tolist()]
        with use_precision():
            return np.exp(normalize_log_priors(priors, name, len(self.classes_)))

    def predict_log_ratio(self, X: Any) -> np.ndarray:
        """[sample, class]: log p(class | x) − log max(η, prior). With η = 0 it is log RB."""
        check_is_fitted(self)
        with _as_input_errors(), np.errstate(divide="ignore"):
            logits = np.log(np.asarray(self.estimator_.predict_proba(X), float))
        return class_log_ratios(logits, self.priors_, self.eta, fitted_priors=self.fitted_priors_)

    def predict(self, X: Any) -> np.ndarray:
        """The Bayes rule of the η-regularized loss. With η = 0 it is the LRSE."""
        indices = self.predict_log_ratio(X).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The ratios, scaled to sum to 1: with η = 0, the probabilities under equal priors."""
        return special.softmax(self.predict_log_ratio(X), axis=1)

    def __sklearn_tags__(self) -> Any:
        tags, inner_tags = super().__sklearn_tags__(), get_tags(self._get_estimator())
        tags.input_tags = inner_tags.input_tags
        tags.non_deterministic = inner_tags.non_deterministic
        if inner_tags.classifier_tags is not None:
            tags.classifier_tags.multi_class = inner_tags.classifier_tags.multi_class
            tags.classifier_tags.poor_score = inner_tags.classifier_tags.poor_score
        return tags


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if isinstance(error, Error):
            raise
        raise InputError(str(error)) from error


def _as_weights(sample_weight: Any, sample_count: int) -> np.ndarray:
    weights = np.array(
        as_array(1 if sample_weight is None else sample_weight, "sample_weight"), float
    )
    if weights.shape not in ((), (sample_count,)):
        raise InputError(
            f"sample_weight has shape {weights.shape}, but y has {sample_count} labels."
        )
    check_input(
        (weights >= 0) & (weights < np.inf), "sample_weight must be finite and not negative."
    )
    check_input(
        weights.any() or not sample_count, "sample_weight is all zero: it needs a non-zero weight."
    )
    return weights * np.ones(sample_count)


def _get_weight_parameter(estimator: Any) -> str:
    if get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{_get_weight_parameter(last)}"
    if has_fit_parameter(estimator, "sample_weight"):
        return "sample_weight"
    # Searches and ensembles forward their fit parameters.
    inner = getattr(estimator, "estimator", None)
    if inner is None and not hasattr(estimator, "estimators"):
        raise InputError(f"{type(estimator).__name__} does not take sample_weight.")
    return "sample_weight" if inner is None else _get_weight_parameter(inner)
