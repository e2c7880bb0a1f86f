"""Beliefs about a future value."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rbjax.belief.belief import Belief
from rbjax.errors import InputError
from rbjax.inference.infer import infer
from rbjax.marginals.method import Method
from rbjax.model.labeled import try_conversions
from rbjax.model.model import Model
from rbjax.model.predictive.future import FUTURE_SITE, build_predictive_model
from rbjax.numerics.backend import use_precision


def predict(
    model: Model,
    data: Any,
    future: str | Callable[..., Any],
    new: Mapping[str, Any] | None = None,
    *,
    marginal: Callable[[Any], Any] | None = None,
    past: Any = None,
    tolerance: float | None = None,
    method: Method | None = None,
    double: bool | None = None,
) -> Belief:
    """Return the belief about a future value y, with RB(y) = q(y | data) / q(y).

    Both predictives are integrals of y's own density. Where that density reads the past data, the
    prior predictive q(y) averages over those data too.

    Args:
        model: A `Model`, or the first result of `from_numpyro`.
        data: What the log likelihood takes.
        future: The distribution of y. Either `future(theta, **new)` or
            `future(theta, data, **new)`, which returns a NumPyro distribution; or the name of a
            NumPyro model's site, or of an element such as "y[0]", of which y is a new draw.
        new: Named arguments, such as the predictors of the new case. With a site's name they
            replace the model's own.
        marginal: Where `future` reads the data, `marginal(theta)` gives the distribution of y
            given θ alone. Without it the data are integrated out, which suits only short series.
        past: For that integral with a `Model`: NumPyro constraints on the data, in a tree like
            them. Parts left out stay fixed. The log likelihood must be a normalised density.
        tolerance: As for `infer`.
        method: As for `infer`.
        double: As for `infer`.

    Raises:
        InputError: `model`, `data` or another argument is invalid.
        AccuracyError: The tolerance cannot be met.
    """
    if not isinstance(new, Mapping | None):
        raise InputError(f"new must be a dict of named arguments, not {type(new).__name__}.")

    def infer_predictive(arguments: Mapping[str, Any]) -> Belief:
        with use_precision(double):
            predictive_model = build_predictive_model(model, future, arguments, marginal, past)
        belief = infer(
            predictive_model, data, FUTURE_SITE, tolerance=tolerance, method=method, double=double
        )
        return dataclasses.replace(belief, name=f"new {future}" if isinstance(future, str) else "y")

    arguments = dict(new or {})
    return try_conversions(lambda convert: infer_predictive(convert(arguments)), arguments)
