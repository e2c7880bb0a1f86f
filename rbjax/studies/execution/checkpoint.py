"""A directory of finished blocks, from which a study resumes. docs/studies.md has the format."""

import errno
import hashlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rbjax.errors import CheckpointError
from rbjax.studies.execution.blocks import BlockResult, deserialize_blocks, serialize_blocks

FORMAT_VERSION = 2
REMEDY = "It has not been modified. Use another directory, or remove this one to start again."
_MAGIC = b"rbjax-study"
_FSYNC_UNSUPPORTED = {
    errno.EINVAL,
    errno.ENOTSUP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
}


class Checkpoint(NamedTuple):
    """The contents of a checkpoint directory."""

    versions: set[int]  # of its files
    descriptions: list[Any]  # the distinct ones among its files; digests in format 1
    blocks: list[BlockResult]  # consecutive, from replicate 0


def as_directory(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"A checkpoint must be the path of a directory, not {path!r}.")
    return Path(path)


def read_checkpoint(directory: Path) -> Checkpoint:
    """Read every file, in any format version. A directory that does not exist is empty."""
    checkpoint = Checkpoint(set(), [], [])
    for path in sorted(directory.glob("*.part")):
        version, description, blocks = _read_file(path)
        checkpoint.versions.add(version)
        if description not in checkpoint.descriptions:
            checkpoint.descriptions.append(description)
        for block in blocks:
            next_index = checkpoint.blocks[-1].stop if checkpoint.blocks else 0
            if block.start > next_index:
                raise CheckpointError(
                    f"The checkpoint {directory} is damaged: replicates {next_index} to "
                    f"{block.start - 1} are missing. {REMEDY}"
                )
            # Two runs of one study in one directory write the same blocks.
            if block.start == next_index:
                checkpoint.blocks.append(block)
    return checkpoint


def _read_file(path: Path) -> tuple[int, Any, list[BlockResult]]:
    try:
        first_line, _, body = path.read_bytes().partition(b"\n")
    except OSError as error:
        raise CheckpointError(f"The checkpoint file {path} cannot be read: {error}") from error
    magic, field, *_ = *first_line.split(b" "), b""
    version = int(field) if magic == _MAGIC and field.isdigit() else 0
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this rbjax reads versions 1 to "
            f"{FORMAT_VERSION}. It has not been modified. Upgrade rbjax."
        )
    if first_line != _format_first_line(version, body):
        raise CheckpointError(f"The checkpoint file {path} is damaged. {REMEDY}")
    header, blocks = deserialize_blocks(body)
    return version, header["study"], blocks


def _format_first_line(version: int, body: bytes) -> bytes:
    return b"%s %d %s" % (_MAGIC, version, hashlib.sha256(body).hexdigest().encode())


def write_blocks(directory: Path, description: Any, blocks: Sequence[BlockResult]) -> None:
    """Write one file atomically. With no blocks, it reserves the directory for this study."""
    name = f"{blocks[0].start:012d}-{blocks[-1].stop:012d}" if blocks else "0"
    body = serialize_blocks({"study": description}, blocks)
    temporary_path = directory / f".{uuid.uuid4().hex}.tmp"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(_format_first_line(FORMAT_VERSION, body) + b"\n" + body)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(directory / f"{name}.part")
        finally:
            temporary_path.unlink(missing_ok=True)
        _sync_directory(directory)
    except OSError as error:
        raise CheckpointError(
            f"The checkpoint {directory} cannot be written: {error}. Its saved blocks are intact, "
            "so correct the cause and run the same study again to resume."
        ) from error


def _sync_directory(directory: Path) -> None:
    """Make the rename durable, so that a power failure cannot lose a file but keep a later one.

    Windows and some network file systems do not support this for a directory.
    """
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED:
            raise
