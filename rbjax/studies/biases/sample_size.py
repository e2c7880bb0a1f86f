"""The smallest sample size at which the biases meet their targets."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbjax.errors import FailedReplicatesError, InputError
from rbjax.model.inputs import as_scalar, check_input
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import ArrayLike
from rbjax.replicates import as_count
from rbjax.report import charts
from rbjax.report.tables import align_columns
from rbjax.studies.biases.bias import bias_against, bias_in_favor
from rbjax.studies.results import Study


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampleSize:
    """The least size that meets the targets, and the biases at all sizes that were run.

    Attributes:
        n: That size, or None if none does.
        against: The bias against by size, if it had a target.
        in_favor: The bias in favor by size, if it had a target.
        targets: The largest acceptable value of each bias, or None.
    """

    n: int | None
    against: dict[int, Study]
    in_favor: dict[int, Study]
    targets: dict[str, float | None]

    def plot(self, ax: Any = None) -> Any:
        """Plot each bias against the size, with two standard errors. Return the axes."""
        curves = {
            name.replace("_", " "): np.array([(n, s.mean, s.stderr) for n, s in biases.items()])
            for name in self.targets
            if (biases := getattr(self, name))
        }
        targets = {name.replace("_", " "): target for name, target in self.targets.items()}
        return charts.plot_biases(curves, targets, self.n, ax)

    def __repr__(self) -> str:
        cells = [("n", "against", "in favor", "failed")]
        for n in sorted({*self.against, *self.in_favor}):
            studies = self.against.get(n), self.in_favor.get(n)
            texts = [f"{each.mean:.4f} ± {each.stderr:.4f}" if each else "" for each in studies]
            cells.append(
                (str(n), texts[0], texts[1], str(sum(each.failed for each in studies if each)))
            )
        conclusion = f"The least size that meets the targets is {self.n}."
        return "\n".join(
            [*align_columns(cells), conclusion if self.n else "No size meets the targets."]
        )


def sample_size(
    design: Callable[[int], Model],
    psi: Psi,
    at: ArrayLike | None = None,
    delta: ArrayLike | None = None,
    *,
    sizes: Sequence[int],
    against: float | None = None,
    in_favor: float | None = None,
    distances: Sequence[float] | None = None,
    checkpoint: str | os.PathLike | None = None,
    **options: Any,
) -> SampleSize:
    """Return the least of some sizes at which the estimated biases are at most their targets.

    Sizes are tried in order, since with discrete data a bias need not fall with the size. The
    options are those of `study`.

    Args:
        design: `design(n)` gives the model for a size, or the pair that `from_numpyro` gives.
        distances: As for `bias_in_favor`.
    """
    targets = {"against": against, "in_favor": in_favor}
    if not callable(design) or (against is None and in_favor is None):
        raise InputError("sample_size takes a function of n, and a target for one bias or both.")
    for name, target in targets.items():
        check_input(
            target is None or 0 < as_scalar(target, name) < 1, f"{name} must be a probability."
        )
    ordered = sorted({as_count(n, "Each size", 1) for n in np.ravel(sizes).tolist()})
    check_input(len(ordered) > 0, "sizes is empty.")
    estimators: dict[str, Callable[..., Study]] = {
        "in_favor": functools.partial(bias_in_favor, delta=delta, distances=distances),
        "against": bias_against,
    }
    limits = {name: limit for name in estimators if (limit := targets[name]) is not None}
    biases: dict[str, dict[int, Study]] = {name: {} for name in targets}
    for n in ordered:
        model = design(n)
        model = model[0] if isinstance(model, tuple) else model
        for name in limits:
            directory = checkpoint and Path(checkpoint, f"{name}-{n}")
            try:
                biases[name][n] = estimators[name](model, psi, at, checkpoint=directory, **options)
            except FailedReplicatesError as error:
                biases[name][n] = error.partial_result
                partial_result = SampleSize(None, **biases, targets=targets)
                raise FailedReplicatesError(f"At n = {n}: {error}", partial_result) from None
        if all(biases[name][n].mean <= limit for name, limit in limits.items()):
            return SampleSize(n, **biases, targets=targets)
    return SampleSize(None, **biases, targets=targets)
