"""One run of a study or a batch: its replicates, their blocks, and its description."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rbjax.numerics.backend import Array, is_double
from rbjax.studies.execution.blocks import BlockResult, summarize_block
from rbjax.studies.execution.evaluator import ReplicateEvaluator
from rbjax.studies.execution.identity import (
    Reference,
    build_reference,
    compute_probe_log_densities,
    compute_stack_sums,
    find_reference_difference,
    select_reference,
)
from rbjax.studies.execution.stages import PILOT_COUNT
from rbjax.studies.execution.structure import encode_structure


@dataclasses.dataclass(frozen=True)
class Job:
    """Replicates 0 to `replicate_count - 1`.

    Attributes:
        evaluator: Its score must come from `identity.attach_fingerprint`.
        get_rows: Maps a slice or an array of replicate indices to the evaluator's rows.
        group_shape: The leading axes of the means: `()`, or the number of given values of ψ.
        stack: The data sets of a batch, which has values and no means.
        planned_count: The size of a later run, whose compiled code this one should share.
    """

    evaluator: ReplicateEvaluator
    key: Array
    replicate_count: int
    get_rows: Callable[[slice | Array], Any]
    keep: bool
    group_shape: tuple[int, ...] = ()
    label: str = "score"
    stack: Any = None
    planned_count: int = 0

    @property
    def block_size(self) -> int:
        return self.evaluator.block_size

    @functools.cached_property
    def score_shapes(self) -> Any:
        """The score's pytree, with the shape and dtype of each leaf for a chunk of replicates."""
        return self.evaluator.structure.unflatten(self.evaluator.shapes)[0]

    def unflatten_score(self, leaves: Sequence[Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.score_shapes), leaves)

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """What identifies the run besides its replicates, and what `load` needs, as JSON."""
        source, leaves = self.evaluator.source, jax.tree.leaves(self.score_shapes)
        pilot_rows = self.get_rows(np.arange(PILOT_COUNT) % self.replicate_count)
        pilot_data = source.load_replicates(self.key, pilot_rows).data
        settings = {
            "key": np.asarray(jax.random.key_data(self.key)).tolist(),
            "group_shape": list(self.group_shape),
            "replicate_count": self.replicate_count,
            "keep": bool(self.keep),
            "tolerance": float(self.evaluator.settings.tolerance),
            "double": bool(is_double()),
            "score_structure": encode_structure(self.score_shapes),
            "score_shapes": [list(leaf.shape[1:]) for leaf in leaves],
        }
        return {
            "settings": settings,
            "label": self.label,
            "log_densities": compute_probe_log_densities(source.model, pilot_data).tolist(),
            "stack_sums": [] if self.stack is None else compute_stack_sums(self.stack),
        }

    def _evaluate(self, selection: slice | Array, start: int) -> tuple[list, Array, int, dict]:
        """Return the score's leaves, the fingerprints, the rerun count and the failures."""
        (*leaves, fingerprints), rerun_count, failures = self.evaluator.evaluate(
            self.key, self.get_rows(selection), start, max(self.replicate_count, self.planned_count)
        )
        fingerprints[np.array(list(failures), int) - start] = np.nan
        return leaves, fingerprints, rerun_count, failures

    def compute_block(self, start: int, stop: int, needs_reference: bool) -> BlockResult:
        leaves, fingerprints, rerun_count, failures = self._evaluate(slice(start, stop), start)
        averaged_leaves = leaves if self.stack is None else []
        group_count = self.group_shape[0] if self.group_shape else 1
        block = summarize_block(start, stop, averaged_leaves, failures, group_count)
        if needs_reference:
            reference = build_reference(np.arange(start, stop), fingerprints, leaves)
            block = block._replace(reference=select_reference(reference))
        return block._replace(rerun_count=rerun_count, values=leaves if self.keep else [])

    def verify_reference(self, stored: Reference) -> str | None:
        """Recompute the stored replicates, and describe how they differ or return None."""
        leaves, fingerprints, _, _ = self._evaluate(stored.indices, 0)
        actual = build_reference(stored.indices, fingerprints, leaves)
        return find_reference_difference(stored, actual, self.evaluator.settings.tolerance)
