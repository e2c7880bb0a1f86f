"""The result of a block of consecutive replicates: its moments, and its serialised form."""

import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rbjax.numerics.backend import Array

_SCALAR_FIELD_COUNT = 4  # the fields of BlockResult that are stored as JSON


class BlockResult(NamedTuple):
    """Replicates `start` to `stop - 1`. Replicate i belongs to group i % group_count.

    The lists from `means` to `extremes` have one array for each leaf of the score, or are empty.
    """

    start: int
    stop: int
    rerun_count: int  # replicates that needed more than the first method
    failures: dict[int, str]  # the cause, by replicate index
    counts: Array  # [group]; excludes failures
    means: Sequence[Array]  # [group, ...]
    squared_deviations: Sequence[Array]  # [group, ...]; sums about `means`
    values: Sequence[Array]  # [replicate, ...]
    extremes: Sequence[Array] = ()  # [group, minimum or maximum, ...]
    reference: Sequence[Array] = ()  # the fields of `identity.Reference`


def summarize_block(
    start: int, stop: int, leaves: list[Array], failures: dict[int, str], group_count: int
) -> BlockResult:
    """Compute the moments of `leaves`, each [replicate, ...], without the failed replicates."""
    is_valid = np.ones(stop - start, bool)
    is_valid[np.array(list(failures), int) - start] = False
    groups = [
        slice((group - start) % group_count, None, group_count) for group in range(group_count)
    ]
    means, squared_deviations, extremes = [], [], []
    for leaf in leaves:
        parts = [np.asarray(leaf[g][is_valid[g]] if failures else leaf[g], float) for g in groups]
        centers = [part.sum(0) / max(len(part), 1) for part in parts]
        means.append(np.stack(centers))
        squared_deviations.append(
            np.stack([((part - c) ** 2).sum(0) for part, c in zip(parts, centers, strict=True)])
        )
        ranges = [(part.min(0, initial=np.inf), part.max(0, initial=-np.inf)) for part in parts]
        extremes.append(np.array(ranges))
    counts = np.array([is_valid[group].sum() for group in groups])
    return BlockResult(start, stop, 0, failures, counts, means, squared_deviations, [], extremes)


def pool_moments(blocks: Sequence[BlockResult]) -> tuple[list[Array], list[Array]]:
    """Return each leaf's mean and standard error over all blocks, with shape [group, ...]."""
    counts = np.stack([block.counts for block in blocks])
    means, standard_errors = [], []
    for index in range(len(blocks[0].means)):
        block_means = np.stack([block.means[index] for block in blocks])
        weights = counts.reshape(counts.shape + (1,) * (block_means.ndim - 2))
        count = weights.sum(0)
        mean = (weights * block_means).sum(0) / count
        within = sum(block.squared_deviations[index] for block in blocks)
        between = (weights * (block_means - mean) ** 2).sum(0)
        means.append(mean)
        standard_errors.append(np.sqrt((within + between) / (count - 1) / count))
    return means, standard_errors


def serialize_blocks(header: dict[str, Any], blocks: Sequence[BlockResult] = ()) -> bytes:
    """Return an .npz archive of the blocks' arrays, and of `header` and the rest as JSON."""
    records, arrays = [], []
    for block in blocks:
        lists: list[Any] = [[block.counts], *block[_SCALAR_FIELD_COUNT + 1 :]]
        failures, lengths = list(block.failures.items()), [len(part) for part in lists]
        records.append([block.start, block.stop, block.rerun_count, failures, lengths])
        arrays += [array for part in lists for array in part]
    text = np.frombuffer(json.dumps({**header, "blocks": records}).encode(), np.uint8)
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, header=text)
    return buffer.getvalue()


def deserialize_blocks(content: bytes) -> tuple[dict[str, Any], list[BlockResult]]:
    """Invert `serialize_blocks`. Format 1 lacks the last two lists of each block."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        header = json.loads(archive["header"].tobytes())
        arrays = iter([archive[f"arr_{index}"] for index in range(len(archive.files) - 1)])
    blocks = []
    for start, stop, rerun_count, failures, lengths in header.pop("blocks"):
        (counts,), *lists = ([next(arrays) for _ in range(length)] for length in lengths)
        blocks.append(BlockResult(start, stop, rerun_count, dict(failures), counts, *lists))
    return header, blocks
