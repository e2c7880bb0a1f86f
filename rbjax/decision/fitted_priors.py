"""The class priors that the probabilities of a fitted scikit-learn classifier assume.

They are measured from its behaviour, since the effect of class weights, sample weights, resampling
and calibration differs between estimators and between versions of scikit-learn.
"""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import get_routing_for_object

_PRIOR_ATTRIBUTES = "class_log_prior_", "class_prior_", "priors_"
_MIN_PRIOR = 1e-12  # keeps log priors finite
# Tolerances on a log prior: for a solver's convergence, and for a fit to permuted features. The
# second grows by a multiple of the relative standard error of each class's count.
_SOLVER_TOLERANCE = 2e-3
_PERMUTATION_TOLERANCE = 0.02
_COUNT_ERROR_FACTOR = 0.5
_STANDARD_ERROR_FACTOR = 3.0  # of the mean over folds
# With a smaller spectral gap, the classes are so well separated that any priors are stationary.
_MIN_SPECTRAL_GAP = 0.01
_FOLD_COUNT = 4


def find_fitted_priors(
    estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray, params: dict[str, Any]
) -> np.ndarray:
    """Return the priors [class] that `estimator` assumes after `fit(X, y, **params)`.

    The first of these that applies gives them:

    1. A fitted attribute that acts as a prior in `predict_proba`.
    2. The stationary priors of the training probabilities, if they match a closed-form candidate.
       They do so for any model that satisfies the score equation of its intercepts.
    3. The mean held-out probabilities after refitting to permuted rows of `X`, which say nothing
       about the labels. A candidate within their error replaces them.
    4. For an estimator that cannot be refitted so, the stationary priors.
    """
    estimator, X, params = _unwrap_estimator(estimator, X, params)
    probabilities = np.asarray(estimator.predict_proba(X), float)
    stored_priors = _get_stored_priors(estimator)
    for name, priors in stored_priors.items():
        if _acts_as_prior(estimator, name, X, probabilities):
            return priors

    membership = y[:, None] == np.asarray(estimator.classes_)
    class_weights = membership * weights[:, None]
    is_present = class_weights.any(0)
    stored = list(stored_priors.values())
    candidates = np.array([*stored, *_list_candidates(estimator, membership, class_weights)])
    log_candidates = _compute_log_priors(candidates[:, is_present])
    stationary = solve_stationary_priors(probabilities, class_weights)
    distances = abs(log_candidates - _compute_log_priors(stationary[is_present])).max(1)
    eigenvalues = np.linalg.eigvals(_compute_confusion(probabilities, class_weights))
    spectral_gap = np.sort(abs(1 - eigenvalues))[1:].min(initial=1.0)
    if spectral_gap > _MIN_SPECTRAL_GAP and distances.min() < _SOLVER_TOLERANCE:
        return candidates[distances.argmin()]

    counts = membership.sum(0)[is_present]
    tolerance = _PERMUTATION_TOLERANCE + _COUNT_ERROR_FACTOR / np.sqrt(counts)

    def match_candidate(priors: np.ndarray, error: np.ndarray) -> np.ndarray | None:
        differences = abs(log_candidates - _compute_log_priors(priors[is_present]))
        distances = (differences / error).max(1)
        # An overconfident model blurs the measurement, so only a nearer candidate overrules this.
        if stored and distances[0] <= distances.min() + 1:
            return stored[0]
        return candidates[distances.argmin()] if distances.min() <= 1 else None

    means = []
    for mean in _measure_permuted(estimator, X, y, params):
        means.append(mean)
        if (match := match_candidate(np.mean(means, 0), tolerance)) is not None:
            return match
    samples = np.maximum(means or [stationary / stationary.sum()], _MIN_PRIOR)
    priors = samples.mean(0)
    standard_error = samples.std(0) / priors / np.sqrt(max(len(samples) - 1, 1))
    match = match_candidate(priors, tolerance + _STANDARD_ERROR_FACTOR * standard_error[is_present])
    return priors * is_present if match is None else match


def solve_stationary_priors(probabilities: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return the π that solves π C = π, where C[c, k] = E[p(k | x) | class c].

    That holds for the priors that calibrated probabilities assume. Where C is the identity, the
    result is the classes' total weights.

    Args:
        probabilities: [sample, class].
        class_weights: [sample, class]: each sample's weight, in the column of its class.
    """
    totals = class_weights.sum(0)
    is_present = totals > 0
    confusion = _compute_confusion(probabilities, class_weights)
    system = (1 + 1e-9) * np.eye(len(confusion)) - confusion
    priors = np.zeros(len(totals))
    priors[is_present] = np.linalg.solve(system.T, totals[is_present])
    return priors


def _compute_confusion(probabilities: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    is_present = class_weights.any(0)
    confusion = (class_weights.T @ np.nan_to_num(probabilities))[np.ix_(is_present, is_present)]
    confusion = np.maximum(confusion, np.finfo(float).tiny)
    return confusion / confusion.sum(1, keepdims=True)


def _compute_log_priors(priors: np.ndarray) -> np.ndarray:
    priors = np.maximum(priors, np.finfo(float).tiny)
    return np.log(np.maximum(priors / priors.sum(-1, keepdims=True), _MIN_PRIOR))


def _measure_permuted(estimator: Any, X: Any, y: np.ndarray, params: dict) -> Iterator[np.ndarray]:
    """Yield the mean probabilities [class] on each stratified fold, with `X` permuted."""
    if clone(estimator) is estimator:  # frozen
        return
    rng, (X,), folds = np.random.default_rng(0), indexable(X), np.empty(len(y), int)
    order = np.argsort(y, kind="stable")
    folds[order] = np.arange(len(y)) % _FOLD_COUNT
    folds[np.unique(y, return_index=True)[1]] = -1  # every fit must see every class
    for fold in np.unique(folds[folds >= 0]):
        rows, is_train = rng.permutation(len(y)), folds != fold
        train, test = (_safe_indexing(X, rows[mask]) for mask in (is_train, ~is_train))
        if get_tags(estimator).input_tags.pairwise:
            train, test = (_safe_indexing(x, rows[is_train], axis=1) for x in (train, test))
        train_params = {
            name: np.asarray(value)[is_train] if _has_length(value, len(y)) else value
            for name, value in params.items()
        }
        # Some estimators reject noise: a boosted learner no better than chance, an empty selection.
        mean = np.array(np.nan)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, IndexError):
            refitted = _clone_without_searches(estimator).fit(train, y[is_train], **train_params)
            mean = np.asarray(refitted.predict_proba(test), float).mean(0)
        if np.isfinite(mean).all():
            yield mean


def _has_length(value: Any, length: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return shape == (length,)


def _unwrap_estimator(estimator: Any, X: Any, params: dict) -> tuple[Any, Any, dict]:
    """Return the classifier that predicts for a search or a pipeline, with its `X` and `params`."""
    if clone(estimator) is estimator:
        return estimator, X, params
    if hasattr(estimator, "best_estimator_"):
        inner, prefix = estimator.best_estimator_, ""
        params = {name: value for name, value in params.items() if name != "groups"}
    elif isinstance(estimator, Pipeline) and not any(
        hasattr(step, "fit_resample") for _, step in estimator.steps
    ):
        inner, prefix = estimator[-1], f"{estimator.steps[-1][0]}__"
        for _, step in estimator.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
    else:
        return estimator, X, params
    if get_config()["enable_metadata_routing"]:
        params = {
            name: params[name] for name in get_routing_for_object(inner).consumes("fit", params)
        }
    else:
        params = {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}
    return _unwrap_estimator(inner, X, params)


def _clone_without_searches(estimator: Any) -> Any:
    """Clone with each member's selected hyperparameters, which permuted features would change."""
    unfitted = clone(estimator, safe=False)
    if unfitted is estimator:
        return unfitted
    if hasattr(estimator, "best_estimator_"):
        return _clone_without_searches(estimator.best_estimator_)
    members = getattr(estimator, "named_steps", getattr(estimator, "named_estimators_", {}))
    for name, member in members.items():
        unfitted.set_params(**{name: _clone_without_searches(member)})
    return unfitted


def _get_stored_priors(estimator: Any) -> dict[str, np.ndarray]:
    """Return the fitted attributes that claim to be priors, as probabilities [class]."""
    values: dict[str, Any] = {name: getattr(estimator, name, None) for name in _PRIOR_ATTRIBUTES}
    return {
        name: np.exp(value) if "log" in name else np.asarray(value)
        for name, value in values.items()
        if np.shape(value) == np.shape(estimator.classes_)
    }


def _acts_as_prior(estimator: Any, name: str, X: Any, probabilities: np.ndarray) -> bool:
    """Return whether scaling the attribute `name` scales the odds of `predict_proba` alike."""
    factors, value = np.linspace(0.5, 1, probabilities.shape[1]), getattr(estimator, name)
    changed = copy.copy(estimator)
    setattr(changed, name, value + np.log(factors) if "log" in name else value * factors)
    with np.errstate(all="ignore"):
        changes = changed.predict_proba(X) / (probabilities * factors)
    is_usable = probabilities > np.finfo(np.float32).tiny
    changes, is_usable = changes[is_usable.sum(1) > 1], is_usable[is_usable.sum(1) > 1]
    ranges = changes.max(1, where=is_usable, initial=0) / changes.min(
        1, where=is_usable, initial=np.inf
    )
    return len(ranges) > 0 and bool((ranges < 1 + _SOLVER_TOLERANCE).all())


def _list_candidates(
    estimator: Any, membership: np.ndarray, class_weights: np.ndarray
) -> list[np.ndarray]:
    """Return the priors [class], unnormalised, that usual ways of weighting would give."""
    totals = class_weights.sum(0)
    is_present = totals > 0
    counts = membership.sum(0) * is_present
    candidates = [totals, 1.0 * is_present, counts, totals / np.maximum(counts, 1)]
    labels = np.asarray(estimator.classes_).tolist()
    for name, value in estimator.get_params().items():
        if name.endswith("class_weight") and isinstance(value, Mapping):
            factors = np.array([value.get(label, 1.0) for label in labels])
            candidates += [totals * factors, counts * factors]
    return candidates
