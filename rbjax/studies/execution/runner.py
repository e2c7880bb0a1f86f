"""The loop over replicates: in blocks, shared among processes, and saved periodically.

Blocks are the same for any chunk size and any number of devices or processes, and are pooled in
order. So neither those nor an interruption change the result.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from rbjax import errors
from rbjax.studies.execution.blocks import BlockResult, deserialize_blocks, serialize_blocks
from rbjax.studies.execution.checkpoint import (
    FORMAT_VERSION,
    REMEDY,
    as_directory,
    read_checkpoint,
    write_blocks,
)
from rbjax.studies.execution.identity import Reference, find_description_difference
from rbjax.studies.execution.job import Job

_PROCESS_CHECK_COUNT = 256  # replicates that every process computes, to compare their studies
_MAX_LATER_REFERENCE_COUNT = 512  # replicates recomputed from the blocks after the first
_PROGRESS_DELAY_SECONDS = 2


class RunOptions(NamedTuple):
    checkpoint: str | os.PathLike | None = None
    save_every: float = 10.0
    progress: bool | None = None


def run_job(job: Job, options: RunOptions) -> list[BlockResult]:
    """Return all blocks of `job`: those in the checkpoint, and the rest newly computed."""
    rank = jax.process_index()
    directory = None if options.checkpoint is None else as_directory(options.checkpoint)
    if jax.process_count() > 1:
        _check_processes_agree(job)
    blocks = _gather_blocks(lambda: _resume(job, directory) if directory and not rank else [])
    saved_count, last_save_time = len(blocks), time.monotonic()

    def get_finished_count() -> int:
        return blocks[-1].stop if blocks else 0

    def save_blocks() -> list[BlockResult]:
        nonlocal saved_count, last_save_time
        if directory and not rank and len(blocks) > saved_count:
            write_blocks(directory, job.description, blocks[saved_count:])
        saved_count, last_save_time = len(blocks), time.monotonic()
        return []

    def compute_next_block() -> list[BlockResult]:
        if time.monotonic() - last_save_time >= options.save_every:
            save_blocks()
        start = get_finished_count() + rank * job.block_size
        stop = min(start + job.block_size, job.replicate_count)
        return [job.compute_block(start, stop, directory is not None)] if start < stop else []

    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    shows_progress = is_interactive if options.progress is None else options.progress
    with tqdm(
        total=job.replicate_count,
        initial=get_finished_count(),
        unit=" replicates",
        unit_scale=True,
        disable=bool(rank) or not shows_progress,
        delay=0 if options.progress else _PROGRESS_DELAY_SECONDS,
    ) as bar:
        try:
            while get_finished_count() < job.replicate_count:
                blocks += _gather_blocks(compute_next_block)
                bar.update(get_finished_count() - bar.n)
        except KeyboardInterrupt:
            save_blocks()
            raise
    _gather_blocks(save_blocks)
    return blocks


def _resume(job: Job, directory: Path) -> list[BlockResult]:
    """Return the saved blocks, after checking that `job` reproduces their reference replicates."""
    versions, descriptions, blocks = read_checkpoint(directory)
    if versions - {FORMAT_VERSION}:
        raise errors.CheckpointError(
            f"The checkpoint {directory} has format version 1. Its replicates used other random "
            "streams, so it cannot be verified or continued. It has not been modified. Read it "
            f"with `rb.load({str(directory)!r})`, finish it with the rbjax that began it, or run "
            "this study in another directory."
        )
    differences = (find_description_difference(each, job.description) for each in descriptions)
    difference = next(filter(None, differences), None)
    if blocks and not difference:
        stored = Reference(*map(np.concatenate, zip(*(b.reference for b in blocks), strict=True)))
        first_count, count = len(blocks[0].reference[0]), len(stored.indices)
        stride = (count - first_count) // _MAX_LATER_REFERENCE_COUNT + 1
        rows = np.r_[:first_count, first_count:count:stride]
        difference = job.verify_reference(Reference(*(field[rows] for field in stored)))
    if difference:
        raise errors.CheckpointError(
            f"The checkpoint {directory} belongs to another study: {difference}. {REMEDY}"
        )
    if not blocks:
        write_blocks(directory, job.description, [])
    return blocks


def _check_processes_agree(job: Job) -> None:
    def compute_first_block() -> list[BlockResult]:
        return [job.compute_block(0, min(_PROCESS_CHECK_COUNT, job.replicate_count), True)]

    header, (block,) = _exchange_results(compute_first_block, {"study": job.description})[0]

    def compare_with_first_process() -> list[BlockResult]:
        difference = find_description_difference(header["study"], job.description)
        if difference := difference or job.verify_reference(Reference(*block.reference)):
            raise errors.InputError(
                f"The processes were given different studies: in process {jax.process_index()}, "
                f"{difference}. Run the same script in each, with the same key."
            )
        return []

    _gather_blocks(compare_with_first_process)


def _gather_blocks(compute: Callable[[], list[BlockResult]]) -> list[BlockResult]:
    """Return the blocks that `compute` gives in every process, in the order of the processes."""
    if jax.process_count() == 1:
        return compute()
    return [block for _, blocks in _exchange_results(compute, {}) for block in blocks]


def _exchange_results(
    compute: Callable[[], list[BlockResult]], header: dict[str, Any]
) -> list[tuple[dict[str, Any], list[BlockResult]]]:
    """Return each process's header and blocks. An error in one is raised in all, so none waits."""
    try:
        message = serialize_blocks(header, compute())
    except errors.Error as error:
        message = serialize_blocks({"error": type(error).__name__, "message": str(error)})
    results = [deserialize_blocks(each) for each in _all_gather_bytes(message)]
    for received_header, _ in results:
        if "error" in received_header:
            raise getattr(errors, received_header["error"])(received_header["message"])
    return results


def _all_gather_bytes(message: bytes) -> list[bytes]:
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    # Each size is compiled, so messages are padded to a power of two.
    padded = np.zeros(1 << max(int(lengths.max()).bit_length(), 12), np.uint8)
    padded[: len(message)] = np.frombuffer(message, np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
