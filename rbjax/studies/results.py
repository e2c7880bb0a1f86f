"""The results of a study or a batch, and the check of their failed replicates."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rbjax.errors import FailedReplicatesError
from rbjax.numerics.backend import Array, PyTree
from rbjax.report.tables import align_columns, build_frame
from rbjax.report.text import format_number
from rbjax.studies.execution.blocks import BlockResult, pool_moments, summarize_block

Unflatten = Callable[[Sequence[Array]], Any]

# Failures tend to be the extreme replicates, so their scores are taken to lie up to this many times
# as far from the mean as any that was observed.
_FAILED_SCORE_RANGE_FACTOR = 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The score of each data set.

    Attributes:
        values: In the structure of the score, with a first axis of replicates, and NaN for one that
            failed. None if they were not kept.
        replicates: How many were run.
        reruns: How many needed a stronger method than the first.
        failures: The cause for each replicate that no method could analyse, by its index.
    """

    values: PyTree
    replicates: int
    reruns: int
    failures: dict[int, str]

    @property
    def failed(self) -> int:
        return len(self.failures)

    def _format_counts(self) -> list[str]:
        causes = collections.Counter(self.failures.values()).most_common(3)
        return [
            f"{self.replicates:,} replicates, {self.reruns:,} run again, {self.failed:,} failed",
            *(f"  {count:,} failed: {cause}" for cause, count in causes),
        ]

    def __repr__(self) -> str:
        return "\n".join(self._format_counts())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Scores):
    """The mean of a score over replicates.

    Attributes:
        mean: In the structure of the score. It excludes the replicates that failed.
        stderr: Its Monte Carlo standard error.
    """

    mean: PyTree
    stderr: PyTree
    label: str = "score"

    def rows(self) -> list[tuple[str, float, float]]:
        """Return the name, mean and standard error of each number in the score."""
        rows = []
        leaves = jax.tree.leaves_with_path(self.mean)
        for (path, means), errors in zip(leaves, jax.tree.leaves(self.stderr), strict=True):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or self.label
            for index in np.ndindex(np.shape(means)):
                label = name + str(list(index)) * bool(index)
                rows.append((label, float(means[index]), float(errors[index])))
        return rows

    def table(self) -> Any:
        """Return the rows as a pandas data frame."""
        return build_frame(self.rows(), ["score", "mean", "stderr"]).assign(failed=self.failed)

    def __repr__(self) -> str:
        cells = [("", "mean", "stderr")]
        cells += [
            (name, _format_mean(mean, error), f"{error:.2g}") for name, mean, error in self.rows()
        ]
        return "\n".join([*align_columns(cells), *self._format_counts()])


def _format_mean(mean: float, stderr: float) -> str:
    """Round `mean` to the second significant digit of `stderr`."""
    if not 1e-9 < stderr < 1:
        return format_number(mean)
    return f"{mean:.{1 - math.floor(math.log10(stderr))}f}"


def build_scores(blocks: Sequence[BlockResult], unflatten: Unflatten) -> Scores:
    failures = {index: cause for block in blocks for index, cause in block.failures.items()}
    leaves = []
    for parts in zip(*(block.values for block in blocks), strict=True):
        leaf = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if failures:
            leaf = leaf.astype(float)
            leaf[list(failures)] = np.nan
        leaves.append(leaf)
    rerun_count = sum(block.rerun_count for block in blocks)
    return Scores(unflatten(leaves) if leaves else None, blocks[-1].stop, rerun_count, failures)


def build_study(
    blocks: Sequence[BlockResult], unflatten: Unflatten, has_group_axis: bool, label: str
) -> Study:
    """Pool consecutive blocks, which need not be all of the study's."""
    scores, group_count = build_scores(blocks, list), len(blocks[0].counts)
    leaves = scores.values
    with np.errstate(all="ignore"):
        if not blocks[0].means:  # a batch stores only values
            blocks = [summarize_block(0, scores.replicates, leaves, scores.failures, 1)]
        mean, stderr = (
            unflatten([leaf if has_group_axis else leaf[0] for leaf in statistic])
            for statistic in pool_moments(blocks)
        )
    if leaves and has_group_axis:
        leaves = [_split_groups(leaf, group_count) for leaf in leaves]
    values = unflatten(leaves) if leaves else None
    return Study(values, scores.replicates, scores.reruns, scores.failures, mean, stderr, label)


def _split_groups(leaf: Array, group_count: int) -> Array:
    """Reshape to [replicate, group, ...]. An unfinished study's last row is padded with NaN."""
    if padding := -len(leaf) % group_count:
        leaf = np.concatenate([leaf, np.full((padding, *leaf.shape[1:]), np.nan)])
    return leaf.reshape(len(leaf) // group_count, group_count, *leaf.shape[1:])


def count_failures(scores: Scores, group_count: int) -> Array:
    """Return the number of failed replicates in each group."""
    return np.bincount(np.array(list(scores.failures), int) % group_count, minlength=group_count)


def can_failures_move_mean(
    study: Study, blocks: Sequence[BlockResult], dtypes: Sequence[np.dtype]
) -> bool:
    """Return whether the missing scores could shift any mean by its standard error.

    The shift is at most the failed fraction times the largest distance from the mean to a possible
    score. That is exact for a Boolean score, and is estimated from the observed range otherwise.
    """
    if not study.failures:
        return False
    counts = sum(block.counts for block in blocks)
    failure_counts = count_failures(study, len(blocks[0].counts))
    if np.any(counts < 2):
        return True
    for index, (mean, stderr) in enumerate(zip(*pool_moments(blocks), strict=True)):
        if dtypes[index] == np.bool_:
            distance = np.maximum(mean, 1 - mean)
        else:
            extremes = np.stack([block.extremes[index] for block in blocks])
            deviations = np.where(np.isfinite(extremes), abs(extremes - mean[:, None]), 0)
            distance = _FAILED_SCORE_RANGE_FACTOR * deviations.max((0, 2))
        shift = distance.T * failure_counts / (counts + failure_counts)
        if ((shift >= stderr.T) & (failure_counts > 0)).any():
            return True
    return False


def report_failures(result: Scores, is_significant: bool = False) -> None:
    """Raise if the failed replicates are significant or are all replicates, and warn otherwise."""
    if not result.failures:
        return
    summary = f"{result.failed:,} of {result.replicates:,} replicates failed"
    first_cause = f"The first: {next(iter(result.failures.values()))}"
    if is_significant or result.failed == result.replicates:
        effect = ", which could move a mean by its standard error" if is_significant else ""
        raise FailedReplicatesError(
            f"{summary}{effect}. The error's `partial_result` has the other replicates, and the "
            f"causes in `failures`. {first_cause}",
            result,
        )
    warnings.warn(f"{summary}. See `.failures`. {first_cause}", RuntimeWarning, stacklevel=3)
