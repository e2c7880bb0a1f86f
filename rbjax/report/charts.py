"""Plots of limits, designs and regression estimators."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rbjax.errors import InputError
from rbjax.numerics.backend import Array, ArrayLike
from rbjax.report.plots import get_axes


def _prepare_limit_axes(ax: Any, widths: Array, etas: Array) -> tuple[Any, Array]:
    """Return axes along which λ, or else η, decreases, and the values of that variable."""
    ax, is_by_width = get_axes(ax), bool(np.all(widths))
    steps = widths if is_by_width else etas
    if np.ndim(steps) > 1 or not np.all(steps > 0):
        raise InputError("Only one belief's limit, with positive steps, can be drawn.")
    ax.set(xscale="log", xlabel="cell width λ" if is_by_width else "η")
    ax.xaxis.set_inverted(True)
    return ax, steps


def plot_bayes_rules(
    widths: Array, etas: Array, actions: Array, references: Mapping[str, Any], ax: Any
) -> Any:
    ax, steps = _prepare_limit_axes(ax, widths, etas)
    for i, column in enumerate(np.reshape(actions, (len(steps), -1)).T):
        ax.plot(steps, column, "o-", label="Bayes rule" + f" [{i}]" * (np.ndim(actions) > 1))
    for (label, values), style in zip(references.items(), ("-", ":"), strict=False):
        for i, value in enumerate(np.ravel(values)[np.isfinite(np.ravel(values))]):
            ax.axhline(value, color="black", linestyle=style, linewidth=0.9, label=label * (not i))
    ax.set_ylabel("action")
    ax.legend(frameon=False)
    return ax


def plot_loss_regions(
    widths: Array, etas: Array, intervals: Sequence[Array], limit: Array, ax: Any
) -> Any:
    ax, steps = _prepare_limit_axes(ax, widths, etas)
    endpoints = np.concatenate([*intervals, limit])
    endpoints = endpoints[np.isfinite(endpoints)]
    y_limits = endpoints.min() - np.ptp(endpoints) / 10, endpoints.max() + np.ptp(endpoints) / 10
    for i, span in enumerate(np.clip(limit, *y_limits)):
        ax.axhspan(*span, color="C1", alpha=0.2, label="credible region" * (not i))
    for i, (step, spans) in enumerate(zip(steps, intervals, strict=True)):
        for j, span in enumerate(np.clip(spans, *y_limits)):
            ax.plot([step] * 2, span, "C0_-", label="lowest loss region" * (not i + j))
    ax.set_ylabel("value")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def plot_biases(curves: Mapping[str, Array], targets: Mapping[str, Any], n: Any, ax: Any) -> Any:
    """Return each curve has rows of a size, a mean and its standard error."""
    ax = get_axes(ax)
    for i, (label, rows) in enumerate(curves.items()):
        sizes, means, errors = rows.T
        ax.errorbar(sizes, means, 2 * errors, fmt=f"C{i}o-", markersize=4, label=f"bias {label}")
        ax.axhline(targets[label], color=f"C{i}", linestyle=":", label="its target")
    if n is not None:
        ax.axvline(n, color="black", linewidth=0.8, label=f"n = {n}")
    ax.set(xlabel="sample size", ylabel="probability of misleading evidence", ylim=(0, None))
    ax.legend(frameon=False)
    return ax


def plot_risks(
    kappas: Array, curves: Mapping[str, Array], least_squares_risk: ArrayLike, ax: Any
) -> Any:
    ax = get_axes(ax)
    for label, curve in curves.items():
        ax.plot(kappas, curve, label=label)
    if np.isfinite(least_squares_risk):
        ax.axhline(
            least_squares_risk, color="black", linestyle="--", linewidth=0.9, label="least squares"
        )
        ax.set_ylim(0, 2 * least_squares_risk)
    ax.set(xscale="log", xlabel="penalty κ", ylabel="mean squared error", ylim=(0, None))
    ax.legend(frameon=False)
    return ax


def plot_constraints(
    gram: Array, least_squares: Array, fits: Mapping[str, Array], radius: float, ax: Any
) -> Any:
    """Plot the ridge and lasso constraints, and the contour of squared error tangent to each."""
    ax, angles = get_axes(ax), np.linspace(0, 2 * np.pi, 361)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    unit = np.linalg.solve(np.linalg.cholesky(gram).T, circle)
    shapes = circle, circle / abs(circle).sum(0)
    for i, ((label, fit), shape) in enumerate(zip(fits.items(), shapes, strict=True)):
        size = ((fit - least_squares) @ gram @ (fit - least_squares)) ** 0.5
        ax.fill(*radius * shape, color=f"C{i}", alpha=0.2)
        ax.plot(*(least_squares[:, None] + size * unit), color=f"C{i}", linewidth=0.9)
        ax.plot(*fit, f"C{i}o", label=label)
    ax.plot(*least_squares, "k+", markersize=10, label="least squares")
    ax.axhline(0, color="0.7", linewidth=0.6)
    ax.axvline(0, color="0.7", linewidth=0.6)
    ax.set(xlabel="first coefficient", ylabel="second coefficient")
    ax.set_aspect("equal")
    ax.legend(frameon=False)
    return ax
