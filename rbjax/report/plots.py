"""Plots of beliefs."""

from typing import Any, NamedTuple

import numpy as np

from rbjax.report.tables import import_extra


class PlotData(NamedTuple):
    values: np.ndarray
    log_prior: np.ndarray
    log_posterior: np.ndarray
    lrse: float
    discrete: bool


class Annotations(NamedTuple):
    """The regions and the hypothesis that are drawn over the curves."""

    plausible: np.ndarray
    credible: np.ndarray
    gamma: float
    hypothesis: np.ndarray | None  # a value, or the ends of an interval


def get_axes(ax: Any) -> Any:
    return ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def plot_vector_belief(
    edges: Any,
    log_prior: np.ndarray,
    log_posterior: np.ndarray,
    lrse: np.ndarray,
    name: str,
    levels: dict[str, float],
    hypothesis: np.ndarray | None,
    ax: Any,
) -> Any:
    """Plot the log ratio on a grid of cells, with contours at `levels`, and the LRSE."""
    ax, midpoints = get_axes(ax), [(axis[1:] + axis[:-1]) / 2 for axis in edges]
    with np.errstate(invalid="ignore"):
        ratios = (log_posterior - log_prior)[:-1].reshape(*map(len, midpoints)).T
    color_limit = max(np.nanmax(ratios), 3)
    ratios = np.maximum(ratios, -10 * color_limit)
    mesh = ax.pcolormesh(*edges, ratios, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit)
    ax.figure.colorbar(mesh, ax=ax, extend="min", label="log relative belief ratio")
    for (label, level), style in zip(levels.items(), ("-", "--"), strict=True):
        ax.contour(*midpoints, ratios, [level], colors="black", linewidths=0.9, linestyles=style)
        ax.plot([], [], style, color="black", linewidth=0.9, label=label)
    ax.plot(*lrse, "P", color="white", markeredgecolor="black", markersize=9, label="LRSE")
    if hypothesis is not None:
        ax.plot(*hypothesis, "o", color="C2", markeredgecolor="white", label="hypothesis")
    ax.set_xlabel(f"{name}[0]", parse_math=False)
    ax.set_ylabel(f"{name}[1]", parse_math=False)
    _add_legend(ax, ax.get_legend_handles_labels()[0])
    return ax


def plot_belief(data: PlotData, annotations: Annotations, name: str, ax: Any) -> Any:
    """Plot the prior and the posterior on the left axis, and their ratio on the right."""
    ax = get_axes(ax)
    values, ratio_axes = data.values, ax.twinx()
    has_markers = data.discrete and len(values) <= 60
    style = {"marker": "o", "markersize": 4, "linewidth": 0.6} if has_markers else {}
    prior, posterior = np.exp(data.log_prior), np.exp(data.log_posterior)
    with np.errstate(invalid="ignore"):
        ratio = np.exp(np.minimum(data.log_posterior - data.log_prior, 700))
    handles = [
        *ax.plot(values, prior, color="0.45", linestyle="--", label="prior", **style),
        *ax.plot(values, posterior, color="C0", label="posterior", **style),
        *ratio_axes.plot(values, ratio, color="C3", label="ratio", **style),
    ]
    ratio_axes.axhline(1, color="C3", linewidth=0.6, linestyle=":")
    padding = np.diff(values).min(initial=1.0) / 2 if data.discrete else 0
    x_limits = values[0] - padding, values[-1] + padding
    for i, span in enumerate(np.clip(annotations.plausible + [-padding, padding], *x_limits)):
        band = ax.axvspan(*span, color="C3", alpha=0.08, linewidth=0, label="plausible")
        handles += [band] * (i == 0)
    label = f"{100 * annotations.gamma:g}% credible"
    for i, span in enumerate(np.clip(annotations.credible + [-padding, padding], *x_limits)):
        handles += [ax.axvspan(*span, 0, 0.02, color="C1", linewidth=0, label=label)] * (i == 0)
    if np.isfinite(data.lrse):
        handles.append(ax.axvline(data.lrse, color="black", linewidth=0.8, label="LRSE"))
    if annotations.hypothesis is not None:
        finite_values = annotations.hypothesis[np.isfinite(annotations.hypothesis)]
        handles += [
            ax.axvline(x, color="C2", linestyle="-.", label="hypothesis") for x in finite_values
        ][:1]
    # A density that is infinite at a bound must not flatten the rest.
    inner = slice(None) if data.discrete else slice(3, -3)
    ax.set_ylim(0, 1.1 * max(prior[inner].max(), posterior[inner].max()))
    ratio_axes.set_ylim(0, 1.25 * np.nanmax(ratio))
    if data.discrete and (values % 1 == 0).all():
        ax.locator_params("x", integer=True)
    ax.set_xlabel(name, parse_math=False)
    ax.set_ylabel("probability" if data.discrete else "density")
    ratio_axes.set_ylabel("relative belief ratio", color="C3")
    _add_legend(ratio_axes, handles)
    return ax


def _add_legend(ax: Any, handles: list) -> None:
    position = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    ax.legend(handles=handles, frameon=False, ncols=4, fontsize="small", **position)
